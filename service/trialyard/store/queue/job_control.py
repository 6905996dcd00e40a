"""Changes to a job that has been accepted. Each is safe to repeat."""

from uuid import UUID, uuid4

from trialyard.domain.errors import ConflictError, NotFoundError
from trialyard.domain.jobs.request import JobChange
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import LONG, Database
from trialyard.store.queue.jobs import note_growth


class JobControl:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def cancel(self, job_id: UUID) -> None:
        """Workers stop the running trials, and a harvester ends the queued ones in batches."""
        await self._update(
            "cancel_reason = 'requested' WHERE id = :id AND queued + running > 0 AND NOT cancel_requested",
            [notifier.CANCEL, notifier.HARVEST],
            id=job_id,
        )

    async def cancel_overdue(self, only_job: UUID | None) -> None:
        await self._update(
            """cancel_reason = 'deadline' WHERE finished_at IS NULL AND deadline_at <= now()
                   AND queued + running > 0 AND NOT cancel_requested AND id = coalesce(:only_job, id)""",
            [notifier.CANCEL, notifier.HARVEST],
            only_job=only_job,
        )

    async def pause(self, job_id: UUID) -> None:
        """Running trials go on: freezing an agent would cost it its budget."""
        await self._update("state = 'paused' WHERE id = :id AND finished_at IS NULL", [], id=job_id)

    async def resume(self, job_id: UUID) -> None:
        await self._update(
            "state = CASE WHEN started_at IS NULL THEN 'queued' ELSE 'running' END WHERE id = :id AND state = 'paused'",
            [notifier.WORK],
            id=job_id,
        )

    async def change(self, job_id: UUID, change: JobChange) -> None:
        if given := change.model_dump(exclude_unset=True):
            assignments = ", ".join(f"{column} = :{column}" for column in JobChange.model_fields if column in given)
            await self._update(f"{assignments} WHERE id = :id", [notifier.WORK], id=job_id, **given)

    async def _update(self, clauses: str, topics: list[str], **parameters: object) -> None:
        async with self._database.session() as session:
            if await session.all(f"UPDATE jobs SET {clauses} RETURNING id", **parameters) and topics:
                await session.notify(*topics)

    async def retry(self, job_id: UUID, secrets: bytes | None, traceparent: str | None = None) -> tuple[UUID, bool]:
        """The job that keeps this one's graded trials and runs the rest, and whether it is new."""
        async with self._database.transaction(LONG) as session:
            job = await session.first("SELECT finished_at, total FROM jobs WHERE id = :id FOR UPDATE", id=job_id)
            if job is None:
                raise NotFoundError(f"There is no job {job_id}")
            if job.finished_at is None:
                raise ConflictError("The job has not ended; wait for it, or cancel it first")
            if earlier := await session.first("SELECT id FROM jobs WHERE retry_of = :id", id=job_id):
                return earlier.id, False
            new_id = uuid4()
            await session.all(
                """WITH evaluation AS (
                       INSERT INTO evaluations (id, name, benchmark, version_id, pin, traceparent)
                       SELECT gen_random_uuid(), name, benchmark, version_id, pin, :traceparent FROM evaluations
                       WHERE id = (SELECT evaluation_id FROM jobs WHERE id = :old) RETURNING id)
                   INSERT INTO jobs (id, retry_of, evaluation_id, name, priority, concurrency, max_attempts, secrets,
                                     secret_names, warnings, sizes, deadline_at, total, queued, graded,
                                     setup, host_agent, max_cost_usd, max_trial_cost_usd, scored, correct, reward_sum)
                   SELECT :new, jobs.id, evaluation.id, name, priority, concurrency, max_attempts, :secrets,
                          secret_names, warnings, sizes, now() + (deadline_at - created_at),
                          total, total - graded, graded, setup, host_agent, max_cost_usd, max_trial_cost_usd,
                          scored, correct, reward_sum
                   FROM jobs, evaluation WHERE jobs.id = :old""",
                secrets=secrets,
                traceparent=traceparent,
                old=job_id,
                new=new_id,
            )
            await session.all(
                """WITH again AS (
                       INSERT INTO trials (job_id, position, task_id, rollout, cpus, memory_mb)
                       SELECT :new, position, task_id, rollout, cpus, memory_mb
                       FROM trials WHERE job_id = :old AND state <> 'graded'),
                   kept AS (
                       INSERT INTO trials (job_id, position, task_id, rollout, cpus, memory_mb,
                                           kept_from, state, reward, rewards, fault, finished_at)
                       SELECT :new, position, task_id, rollout, cpus, memory_mb,
                              coalesce(kept_from, id), state, reward, rewards, fault, finished_at
                       FROM trials WHERE job_id = :old AND state = 'graded')
                   INSERT INTO samples (evaluation_id, position, task, rollout, state, reward, rewards, info)
                   SELECT (SELECT evaluation_id FROM jobs WHERE id = :new), position, task, rollout, state, reward,
                          rewards, info
                   FROM samples WHERE evaluation_id = (SELECT evaluation_id FROM jobs WHERE id = :old)
                       AND state = 'graded'""",
                old=job_id,
                new=new_id,
            )
            await session.all("UPDATE jobs SET harvested = graded WHERE id = :new", new=new_id)
            await note_growth(session, job.total)
            await session.notify(notifier.WORK, notifier.HARVEST)
            return new_id, True
