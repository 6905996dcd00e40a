"""The transitions of a claimed attempt: renew, save, finish, release, adopt.

Each write names the lease's epoch, so a worker that has lost its lease can change nothing. Locks are
taken in the order job, trial, attempt.
"""

from collections.abc import Collection
from typing import Literal
from uuid import UUID

from trialyard.domain.attempts.record import AttemptRecord
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import Database
from trialyard.store.queue import spending
from trialyard.store.queue.finishing import finish_attempt, spends
from trialyard.store.queue.leases import (
    FENCE,
    NEW_LEASE,
    STILL_RUNS,
    Claim,
    Claimant,
    Lease,
    LeaseLostError,
    select_claims,
    to_claims,
)

_PROGRESS = "json_array_length(record -> 'steps') + log_size"


class Queue:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def renew(self, claimant: Claimant, leases: Collection[Lease]) -> dict[UUID, bool]:
        """The attempts that are still held, each with whether its job is being cancelled."""
        rows = await self._database.all(
            f"""UPDATE attempts SET lease_expires_at = {NEW_LEASE}
                FROM unnest(CAST(:ids AS uuid[]), CAST(:epochs AS integer[])) AS held (id, epoch), jobs
                WHERE attempts.id = held.id AND attempts.epoch = held.epoch AND {STILL_RUNS}
                    AND jobs.id = attempts.job_id
                RETURNING attempts.id, jobs.cancel_requested""",
            lease=claimant.lease_seconds,
            ids=[lease.attempt_id for lease in leases],
            epochs=[lease.epoch for lease in leases],
        )
        return {row.id: row.cancel_requested for row in rows}

    async def release(self, worker_id: UUID, by: Literal["exit", "crash"]) -> None:
        """For a worker that is known to be gone: the next one on its engine may adopt at once."""
        async with self._database.transaction() as session:
            await session.all(
                """WITH forgotten AS (DELETE FROM workers WHERE id = :worker)
                   UPDATE attempts SET lease_expires_at = least(lease_expires_at, now()), lease_ended_by = :by
                   WHERE worker_id = :worker AND finished_at IS NULL AND lease_ended_by IS NULL""",
                worker=worker_id,
                by=by,
            )
            await session.notify(notifier.WORK)

    async def adopt(self, claimant: Claimant, held: Collection[UUID], *, expired_too: bool) -> list[Claim]:
        """Take over released attempts on this engine. They run already, so they need no slot."""
        # No worker could renew while Postgres was down, so each gets a whole lease once it is back.
        adopted = await self._database.all(
            f"""WITH adopted AS (
                    UPDATE attempts SET epoch = epoch + 1, worker_id = :worker, worker = :name,
                        lease_began_at = now(), lease_expires_at = {NEW_LEASE}, lease_ended_by = NULL, saves = 0,
                        progress_at_adoption = {_PROGRESS},
                        crashes_without_progress = CASE
                            WHEN lease_ended_by = 'exit' THEN crashes_without_progress
                            WHEN progress_at_adoption = {_PROGRESS}
                                AND lease_expires_at < lease_began_at + 3 * make_interval(secs => :lease)
                                THEN crashes_without_progress + 1
                            ELSE 1 END
                    WHERE id = ANY (ARRAY(
                        SELECT id FROM attempts
                        WHERE finished_at IS NULL AND engine_id = :engine AND job_id = coalesce(:only_job, job_id)
                            AND id <> ALL (CAST(:held AS uuid[]))
                            AND (SELECT secret_key_id IS NULL OR ARRAY[secret_key_id, token_key_id] <@ :keys
                                 FROM jobs WHERE id = job_id)
                            AND (lease_ended_by IS NOT NULL OR :expired_too AND now() >= greatest(
                                lease_expires_at, pg_postmaster_start_time() + make_interval(secs => :lease)))
                        FOR NO KEY UPDATE SKIP LOCKED))
                    RETURNING *)
                {select_claims("adopted")}""",
            worker=claimant.id,
            name=claimant.name,
            lease=claimant.lease_seconds,
            engine=claimant.engine.id,
            held=list(held),
            keys=claimant.secret_key_ids,
            only_job=claimant.only_job,
            expired_too=expired_too,
        )
        return to_claims(adopted)

    async def save(self, lease: Lease, number: int, record_json: str | None, log_offset: int, log: bytes) -> None:
        """Safe to repeat when the answer was lost, even with more of the log.

        `number` counts up, so that a save whose connection was cut cannot land after a later one.
        """
        saved = await self._database.first(
            f"""WITH held AS (
                    UPDATE attempts SET record = coalesce(CAST(:record AS json), record), saves = :number,
                        log_size = CAST(:start AS bigint) + length(CAST(:data AS bytea))
                    WHERE {FENCE} AND saves <= :number RETURNING id),
                chunk AS (
                    INSERT INTO log_chunks (attempt_id, start, data)
                    SELECT id, :start, :data FROM held WHERE length(CAST(:data AS bytea)) > 0
                    ON CONFLICT (attempt_id, start) DO UPDATE SET data = excluded.data)
                SELECT id FROM held""",
            attempt=lease.attempt_id,
            epoch=lease.epoch,
            record=record_json,
            number=number,
            start=log_offset,
            data=log,
        )
        if saved is None:
            raise LeaseLostError

    async def top_up(self, lease: Lease, spent: float) -> float | None:
        """The attempt's allowance, raised above `spent` if the job has money left. Safe to repeat."""
        async with self._database.transaction() as session:
            job = await session.first(
                "SELECT id, max_cost_usd, committed_usd FROM jobs WHERE id = :job FOR NO KEY UPDATE", job=lease.job_id
            )
            attempt = await session.first(
                f"SELECT id, allowance_usd FROM attempts WHERE {FENCE} FOR NO KEY UPDATE",
                attempt=lease.attempt_id,
                epoch=lease.epoch,
            )
            if job is None or attempt is None:
                raise LeaseLostError
            return await spending.top_up(session, job, attempt, spent)

    async def finish(self, lease: Lease, record: AttemptRecord, retry_delay: float, *, log_in_blob: bool) -> None:
        async with (self._database.transaction if spends(lease, record) else self._database.session)() as session:
            await finish_attempt(session, lease, record, retry_delay, log_in_blob=log_in_blob)

    async def still_running(self, attempt_ids: Collection[UUID]) -> set[UUID]:
        rows = await self._database.all(
            f"SELECT id FROM attempts WHERE id = ANY (CAST(:ids AS uuid[])) AND {STILL_RUNS}",
            ids=list(attempt_ids),
        )
        return {row.id for row in rows}
