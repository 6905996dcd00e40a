"""Files samples, and makes an evaluation final when its job has nothing left to run."""

from collections import defaultdict
from collections.abc import Callable
from uuid import UUID

from trialyard.domain.attempts.record import StepName
from trialyard.domain.evaluations.evaluation import EvaluationState, Sample
from trialyard.domain.faults import Fault, FaultKind
from trialyard.domain.jobs.request import JobState
from trialyard.domain.jobs.sizes import Size
from trialyard.domain.resources import Trial
from trialyard.store.evaluations.ingest import add_samples, finalize, queue_traces
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import LONG, Database, as_json
from trialyard.store.queue.leases import QUEUE_ORDER
from trialyard.store.queue.trials import read_trials

SAMPLE_BATCH = 500


class Harvest:
    """Each method is one bounded pass, and safe to run from any number of processes."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def has_work(self, only_job: UUID | None) -> bool:
        """Whether a trial has ended with no sample yet, is to be cancelled, or was its job's last."""
        return bool(
            await self._database.all(
                """SELECT id FROM jobs WHERE finished_at IS NULL AND id = coalesce(:only_job, id) AND (
                       harvested < total - queued - running OR harvested = total OR cancel_requested AND queued > 0)
                   LIMIT 1""",
                only_job=only_job,
            )
        )

    async def cancel_queued(self, only_job: UUID | None) -> int:
        async with self._database.transaction() as session:
            # No faster than samples are filed, or other jobs' trials would wait in the outbox behind them all.
            job = await session.first(
                f"""SELECT id FROM jobs
                   WHERE finished_at IS NULL AND cancel_requested AND queued > 0 AND id = coalesce(:only_job, id)
                       AND total - queued - running - harvested < {SAMPLE_BATCH}
                   ORDER BY queued LIMIT 1 FOR NO KEY UPDATE""",
                only_job=only_job,
            )
            if job is None:
                return 0
            row = await session.one(
                f"""WITH ended AS (
                        UPDATE trials SET state = 'cancelled', finished_at = now() WHERE id = ANY (ARRAY(
                            SELECT id FROM trials WHERE job_id = :job AND state = 'queued'
                            {QUEUE_ORDER} LIMIT {SAMPLE_BATCH})) RETURNING id),
                    harvest AS (INSERT INTO outbox (kind, job_id, subject) SELECT 'harvest', :job, id FROM ended)
                    UPDATE jobs SET queued = queued - n, cancelled = cancelled + n
                    FROM (SELECT count(*) AS n FROM ended) AS total_ended WHERE id = :job RETURNING n""",
                job=job.id,
            )
            return int(row.n)

    async def end_oversized(self, job_id: UUID, capacity: Size) -> None:
        """For a job that has only one worker, and so nothing to wait for."""
        message = f"the task needs more than the {capacity} that cpu_overcommit and memory_overcommit allow here"
        async with self._database.transaction(LONG) as session:
            await session.all("SELECT FROM jobs WHERE id = :job FOR NO KEY UPDATE", job=job_id)
            await session.all(
                """WITH ended AS (
                       UPDATE trials SET state = 'ungraded', fault = CAST(:fault AS json), finished_at = now()
                       WHERE job_id = :job AND state = 'queued' AND (cpus > :cpus OR memory_mb > :memory_mb)
                       RETURNING id),
                   harvest AS (INSERT INTO outbox (kind, job_id, subject) SELECT 'harvest', :job, id FROM ended)
                   UPDATE jobs SET queued = queued - n, ungraded = ungraded + n
                   FROM (SELECT count(*) AS n FROM ended) AS total_ended WHERE id = :job""",
                job=job_id,
                fault=as_json(Fault(kind=FaultKind.INFRASTRUCTURE, step=StepName.PREPARE, message=message)),
                **dict(capacity),
            )

    async def file_samples(
        self, to_sample: Callable[[int, Trial], Sample], only_job: UUID | None, *, trace: bool
    ) -> int:
        """Taking a trial from the outbox and filing its sample are one transaction, so each happens once."""
        async with self._database.transaction() as session:
            taken = await session.all(
                f"""DELETE FROM outbox WHERE id = ANY (ARRAY(
                        SELECT id FROM outbox WHERE kind = 'harvest' AND job_id = coalesce(:only_job, job_id)
                        ORDER BY due_at LIMIT {SAMPLE_BATCH} FOR UPDATE SKIP LOCKED))
                    RETURNING subject""",
                only_job=only_job,
            )
            if not taken:
                return 0
            trials = await read_trials(session, [row.subject for row in taken])
            by_job: defaultdict[UUID, list[Sample]] = defaultdict(list)
            for position, trial in trials:
                by_job[trial.job_id].append(to_sample(position, trial))
            # In a fixed order, so that two harvesters cannot deadlock.
            for job_id, samples in sorted(by_job.items()):
                job = await session.one("SELECT evaluation_id FROM jobs WHERE id = :id", id=job_id)
                await add_samples(session, job.evaluation_id, samples)
                if trace and (tried := [sample.position for sample in samples if sample.info.attempts]):
                    await queue_traces(session, job.evaluation_id, tried, job_id)
                await session.all(
                    """UPDATE jobs SET harvested = harvested + :n, scored = scored + added.graded,
                           correct = jobs.correct + added.correct, reward_sum = reward_sum + added.sum
                       FROM (SELECT count(*) AS graded, count(*) FILTER (WHERE reward >= 1) AS correct,
                                    coalesce(sum(reward::text::numeric), 0) AS sum
                             FROM unnest(CAST(:rewards AS float8[])) AS reward) AS added
                       WHERE id = :id""",
                    id=job_id,
                    n=len(samples),
                    rewards=[sample.reward for sample in samples if sample.reward is not None],
                )
            return len(taken)

    async def finalize_one(self, only_job: UUID | None) -> tuple[UUID, JobState] | None:
        async with self._database.transaction(LONG) as session:
            job = await session.first(
                """SELECT id, evaluation_id, graded, cancel_reason FROM jobs
                   WHERE finished_at IS NULL AND harvested = total AND id = coalesce(:only_job, id)
                   LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED""",
                only_job=only_job,
            )
            if job is None:
                return None
            ran_out = JobState.COMPLETED if job.graded else JobState.FAILED
            refused_outright = job.cancel_reason in ("provider", "agent") and not job.graded
            state = JobState.CANCELLED if job.cancel_reason and not refused_outright else ran_out
            await finalize(session, job.evaluation_id, EvaluationState(state))
            await session.all(
                "UPDATE jobs SET state = :state, finished_at = now() WHERE id = :job", state=state, job=job.id
            )
            await session.notify(notifier.job_ended(job.id))
            return job.id, state
