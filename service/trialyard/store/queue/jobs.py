"""Accepts and reads jobs.

A job's row holds its counts, so reading them never counts trials. Whatever changes a trial's state
locks the job's row first, which also makes the job's concurrency limit exact.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from uuid import UUID, uuid4

from trialyard.domain.errors import ConflictError, Finding, NotFoundError
from trialyard.domain.jobs.pins import JobSecrets, Pin, Setup
from trialyard.domain.jobs.request import JobRequest, JobState
from trialyard.domain.jobs.sizes import Size, largest
from trialyard.domain.resources import Counts, Job, JobScore, Page
from trialyard.domain.statistics.intervals import finite
from trialyard.store.access.vault import Vault
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import LONG, Database, Record, Session, as_json, page
from trialyard.store.queue.spending import CAN_AFFORD_ONE
from trialyard.store.queue.waiting import WORKERS_FOR_JOB, why_waiting

_WORTH_ANALYZING = 1000
_SELECT = f"""SELECT jobs.id, jobs.seq, jobs.name, jobs.state, evaluation_id, pin, secret_names, priority, concurrency,
        max_attempts, cancel_requested, jobs.warnings, total, queued, running, graded, ungraded, cancelled,
        jobs.created_at, started_at, jobs.finished_at, request_digest, request_secrets, deadline_at, cancel_reason,
        retry_of, files_expired, sizes, max_cost_usd, CASE WHEN NOT unpriced THEN priced_usd END AS cost_usd,
        host_agent, scored, correct, reward_sum, throttle, {CAN_AFFORD_ONE} AS can_afford_one,
        {WORKERS_FOR_JOB} AS workers
    FROM jobs JOIN evaluations ON evaluations.id = evaluation_id"""


@dataclass(frozen=True)
class NewJob:
    request: JobRequest
    pin: Pin
    setup: Setup
    secrets: JobSecrets
    sizes: Mapping[int, Size]
    """Of each selected task by its id, in the order in which they run."""
    warnings: Sequence[Finding]
    traceparent: str | None = None


class _KeyTakenError(Exception):
    """Rolls back a job that lost the race for its idempotency key."""


async def note_growth(session: Session, trials: int) -> None:
    """Plans that were made for a small table would read all of it, until autovacuum next comes by."""
    if trials >= _WORTH_ANALYZING:
        known = await session.one("SELECT reltuples FROM pg_class WHERE oid = 'trials'::regclass")
        if trials > known.reltuples:
            await session.all("ANALYZE (SKIP_LOCKED) trials (id, job_id, position, state, not_before, cpus, memory_mb)")


def _digest(request: JobRequest) -> str:
    """Defaults are left out, so that a field added by a later release changes no digest."""
    plain = request.model_dump(mode="json", exclude={"env", "secrets"}, exclude_defaults=True)
    return _sha256([plain, request.plain_env])


def _secrets_digest(request: JobRequest) -> dict[str, str]:
    """Stored encrypted: a plain one could be guessed against, and a keyed one could not be moved to a new key."""
    return {"sha256": _sha256(request.all_secrets)} if request.all_secrets else {}


def _sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class Jobs:
    def __init__(self, database: Database, vault: Vault) -> None:
        self._database = database
        self._vault = vault

    async def repeat_of(self, idempotency_key: str, request: JobRequest) -> Job | None:
        row = await self._database.first(f"{_SELECT} WHERE idempotency_key = :key", key=idempotency_key)
        if row is not None and (
            row.request_digest != _digest(request)
            or self._vault.decrypt(row.request_secrets) != _secrets_digest(request)
        ):
            raise ConflictError(f"This Idempotency-Key was used for job {row.id}, with a different request")
        return await self._job(row) if row else None

    async def create(self, new: NewJob, idempotency_key: str | None) -> Job:
        try:
            return await self._insert(new, idempotency_key)
        except _KeyTakenError:
            if idempotency_key and (job := await self.repeat_of(idempotency_key, new.request)):
                return job
            raise ConflictError("The job with this Idempotency-Key has just been deleted") from None

    async def _insert(self, new: NewJob, idempotency_key: str | None) -> Job:
        request, job_id = new.request, uuid4()
        secrets = self._vault.encrypt(new.secrets.to_stored())
        digest = _digest(request) if idempotency_key else None
        request_secrets = self._vault.encrypt(_secrets_digest(request)) if idempotency_key else None
        sizes = new.sizes.values()
        async with self._database.transaction(LONG) as session:
            version = new.pin.benchmark.version_id
            if not await session.all("SELECT id FROM versions WHERE id = :id FOR KEY SHARE", id=version):
                raise ConflictError("The version has just been deleted")
            inserted = await session.first(
                """WITH evaluation AS (
                       INSERT INTO evaluations (id, name, benchmark, version_id, pin, traceparent)
                       VALUES (gen_random_uuid(), :name, :benchmark, :version, CAST(:pin AS json), :traceparent)
                       RETURNING id)
                   INSERT INTO jobs (id, name, evaluation_id, priority, concurrency, max_attempts, secrets,
                                     secret_names, warnings, idempotency_key, request_digest, total, queued,
                                     sizes, deadline_at, request_secrets, setup, host_agent, max_cost_usd,
                                     max_trial_cost_usd)
                   SELECT :id, :name, evaluation.id, :priority, :concurrency, :max_attempts, :secrets,
                          :secret_names, CAST(:warnings AS json), :key, :digest, :total, :total,
                          CAST(:sizes AS json), now() + make_interval(secs => :deadline), :request_secrets,
                          CAST(:setup AS json), :host_agent, :max_cost, :max_trial_cost
                   FROM evaluation
                   ON CONFLICT (idempotency_key) DO NOTHING RETURNING id""",
                benchmark=new.pin.benchmark.name,
                version=version,
                traceparent=new.traceparent,
                pin=as_json(new.pin),
                id=job_id,
                name=request.name,
                priority=request.priority,
                concurrency=request.concurrency,
                max_attempts=request.max_attempts,
                secrets=secrets,
                request_secrets=request_secrets,
                secret_names=sorted(new.secrets.variables),
                warnings=as_json(new.warnings),
                key=idempotency_key,
                digest=digest,
                total=len(sizes) * request.rollouts,
                sizes=as_json(largest(set(sizes))),
                deadline=request.deadline_sec,
                setup=as_json(new.setup),
                host_agent=new.pin.agent.name if new.setup.profile.on_host else None,
                max_cost=new.setup.max_cost_usd,
                max_trial_cost=new.pin.overrides.max_trial_cost_usd,
            )
            if inserted is None:
                raise _KeyTakenError
            # Rollout by rollout, so that a job that is stopped early has covered every task.
            await session.all(
                """INSERT INTO trials (job_id, position, task_id, rollout, cpus, memory_mb)
                   SELECT :job, rollout * CAST(:count AS integer) + place - 1, task_id, rollout, cpus, memory_mb
                   FROM generate_series(0, CAST(:rollouts AS integer) - 1) AS rollout,
                        unnest(CAST(:tasks AS bigint[]), CAST(:cpus AS float8[]), CAST(:memory AS integer[]))
                            WITH ORDINALITY AS task (task_id, cpus, memory_mb, place)""",
                job=job_id,
                count=len(sizes),
                rollouts=request.rollouts,
                tasks=list(new.sizes),
                cpus=[size.cpus for size in sizes],
                memory=[size.memory_mb for size in sizes],
            )
            await note_growth(session, len(sizes) * request.rollouts)
            await session.notify(notifier.WORK)
            row = await session.one(f"{_SELECT} WHERE jobs.id = :id", id=job_id)
        return await self._job(row)

    async def get(self, job_id: UUID) -> Job:
        row = await self._database.first(f"{_SELECT} WHERE jobs.id = :id", id=job_id)
        if row is None:
            raise NotFoundError(f"There is no job {job_id}")
        return await self._job(row)

    async def setup_of(self, job_id: UUID) -> tuple[Setup, bytes | None]:
        """With its encrypted secrets."""
        row = await self._database.first("SELECT setup::text, secrets FROM jobs WHERE id = :id", id=job_id)
        if row is None:
            raise NotFoundError(f"There is no job {job_id}")
        return Setup.model_validate_json(row.setup), row.secrets

    async def page(
        self,
        state: JobState | None,
        before: int | None,
        limit: int,
        *,
        benchmark: str | None = None,
        agent: str | None = None,
        search: str | None = None,
    ) -> Page[Job]:
        """Newest first."""
        rows = await self._database.all(
            f"""{_SELECT} WHERE jobs.seq < coalesce(CAST(:before AS bigint), 9223372036854775807)
                    AND jobs.state = coalesce(:state, jobs.state) AND benchmark = coalesce(:benchmark, benchmark)
                    AND (CAST(:agent AS text) IS NULL OR pin #>> '{{agent,name}}' = :agent)
                    AND (CAST(:search AS text) IS NULL OR strpos(lower(concat_ws(' ', jobs.name, jobs.id,
                        concat_ws('/', pin #>> '{{model,provider}}', pin #>> '{{model,name}}'))), lower(:search)) > 0)
                ORDER BY jobs.seq DESC LIMIT :limit""",
            state=state,
            benchmark=benchmark,
            agent=agent,
            search=search,
            before=before,
            limit=limit + 1,
        )
        return page([await self._job(row) for row in rows], [row.seq for row in rows], limit)

    async def _job(self, row: Record) -> Job:
        fields = dict(row)
        mean = finite(Fraction(row.reward_sum) / row.scored) if row.scored else None
        score = JobScore(graded=row.scored, correct=row.correct, avg_reward=mean)
        return Job(**fields, counts=Counts(**fields), score=score, waiting=await why_waiting(self._database, row))
