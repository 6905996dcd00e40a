"""Ends the attempts of workers that have stayed away, so that their trials can run elsewhere."""

from uuid import UUID

from trialyard.domain.attempts.record import AttemptRecord
from trialyard.store.postgres.database import Database
from trialyard.store.queue.finishing import finish_attempt
from trialyard.store.queue.leases import Lease

_BATCH = 100
# No worker could renew while Postgres was down, so the window starts again when it is back.
_ABANDONED = """finished_at IS NULL
    AND greatest(lease_expires_at, pg_postmaster_start_time()) < now() - make_interval(secs => :window)"""


async def fail_over(database: Database, window: float, retry_delay: float, only_job: UUID | None) -> list[Lease]:
    """One bounded pass. Returns the leases that it took away."""
    candidates = await database.all(
        f"""SELECT id, job_id FROM attempts WHERE {_ABANDONED} AND job_id = coalesce(:only_job, job_id)
            LIMIT {_BATCH}""",
        window=window,
        only_job=only_job,
    )
    taken = []
    for candidate in candidates:
        async with database.transaction() as session:
            await session.all("SELECT FROM jobs WHERE id = :job FOR NO KEY UPDATE", job=candidate.job_id)
            row = await session.first(
                f"""SELECT trial_id, epoch, number, allowance_usd IS NOT NULL AS allowed, worker, record::text, log_size
                    FROM attempts WHERE id = :id AND {_ABANDONED} FOR NO KEY UPDATE""",
                id=candidate.id,
                window=window,
            )
            if row is not None:
                lease = Lease(candidate.job_id, row.trial_id, candidate.id, row.epoch, row.number, row.allowed)
                record = AttemptRecord.model_validate_json(row.record)
                record.abandon(f"the worker {row.worker} stopped renewing its lease", row.log_size)
                await finish_attempt(session, lease, record, retry_delay, log_in_blob=False)
                taken.append(lease)
    return taken
