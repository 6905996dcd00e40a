"""Makes a restored database forget what was true only of the processes that used the original."""

from dataclasses import dataclass
from datetime import datetime

from trialyard.domain.attempts.record import AttemptRecord
from trialyard.store.postgres.database import Session
from trialyard.store.queue.finishing import finish_attempt
from trialyard.store.queue.leases import Lease


@dataclass(frozen=True)
class PostRestore:
    attempts_ended: int
    attempts_to_adopt: int
    open_jobs: int
    destinations_disabled: int
    deliveries: int
    deliveries_held: bool


async def settle(session: Session, taken_at: datetime, *, take_over: bool, paused: bool) -> PostRestore:
    """With an id of its own, a copy's workers can neither adopt nor sweep the original's sandboxes."""
    await session.connection.execute(
        """BEGIN; DELETE FROM workers; DELETE FROM sessions;
           UPDATE outbox SET holder = NULL, due_at = now() WHERE holder IS NOT NULL"""
    )
    if not take_over:
        await session.all("UPDATE installation SET id = DEFAULT")
    # A worker went on with these after the snapshot, so their sandboxes are no longer what their records say.
    stale = await session.all(
        """SELECT id, job_id, trial_id, epoch, number, allowance_usd IS NOT NULL AS allowed, record::text, log_size
           FROM attempts WHERE finished_at IS NULL
               AND (NOT :take_over OR lease_ended_by IS NULL AND lease_expires_at > :taken_at)""",
        take_over=take_over,
        taken_at=taken_at,
    )
    for row in stale:
        record = AttemptRecord.model_validate_json(row.record)
        record.abandon("the installation was restored from a backup that was made while this attempt ran", row.log_size)
        await session.all("UPDATE trials SET free_attempts = free_attempts + 1 WHERE id = :id", id=row.trial_id)
        lease = Lease(row.job_id, row.trial_id, row.id, row.epoch, row.number, row.allowed)
        await finish_attempt(session, lease, record, 0, log_in_blob=False)
    if paused:
        await session.all("UPDATE jobs SET state = 'paused' WHERE finished_at IS NULL")
    # A copy would send the original's events again, and file its own results under the original's evaluation ids.
    hold = paused or not take_over
    disabled = await session.all(
        """UPDATE destinations SET enabled = false, disabled_reason = 'restored from a backup', updated_at = now()
           WHERE enabled AND :hold RETURNING id""",
        hold=hold,
    )
    left = await session.one(
        """SELECT (SELECT count(*) FROM attempts WHERE finished_at IS NULL) AS attempts,
                  (SELECT count(*) FROM jobs WHERE finished_at IS NULL) AS jobs,
                  (SELECT count(*) FROM outbox WHERE destination_id IS NOT NULL AND outcome IS NULL) AS deliveries"""
    )
    await session.connection.execute("COMMIT")
    return PostRestore(len(stale), left.attempts, left.jobs, len(disabled), left.deliveries, hold)
