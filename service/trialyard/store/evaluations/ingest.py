"""How an evaluation gets its samples and becomes final, whether a job, an import or a Gateway client files it.

These run inside the caller's transaction.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from uuid import UUID

from trialyard.domain.errors import ConflictError, Finding
from trialyard.domain.evaluations.episodes import Imported
from trialyard.domain.evaluations.evaluation import EvaluationState, Origin, Sample
from trialyard.domain.jobs.pins import EvaluationPin
from trialyard.store.evaluations.metrics import measure
from trialyard.store.outbox.deliveries import announce
from trialyard.store.outbox.pending import TRACE
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import Session, as_json


@dataclass(frozen=True)
class NewEvaluation:
    id: UUID
    origin: Origin
    pin: EvaluationPin
    name: str | None = None
    key: str | None = None
    """At most one evaluation is ever opened under it. It starts with the origin."""
    traceparent: str | None = None
    warnings: Sequence[Finding] = ()


async def open_evaluation(session: Session, new: NewEvaluation) -> UUID:
    """The id of the one that has the key, which is `new.id` unless there was one already."""
    version = new.pin.benchmark.version_id
    if version and not await session.all("SELECT id FROM versions WHERE id = :id FOR KEY SHARE", id=version):
        raise ConflictError("The version has just been deleted")
    row = await session.one(
        """INSERT INTO evaluations (id, name, origin, benchmark, version_id, pin, filing_key, traceparent, warnings)
           VALUES (:id, :name, :origin, :benchmark, :version, CAST(:pin AS json), :key, :traceparent,
                   CAST(:warnings AS json))
           ON CONFLICT (filing_key) DO UPDATE SET filing_key = excluded.filing_key RETURNING id""",
        id=new.id,
        name=new.name,
        origin=new.origin,
        benchmark=new.pin.benchmark.name,
        version=version,
        pin=as_json(new.pin),
        key=new.key,
        traceparent=new.traceparent,
        warnings=as_json(new.warnings),
    )
    return UUID(str(row.id))


async def add_samples(
    session: Session, evaluation_id: UUID, samples: Sequence[Sample], imported: Sequence[Imported] = ()
) -> None:
    """`imported` is empty, or has an entry for each sample."""
    rows = [
        {**dict(sample), "state": sample.info.state, "imported": imported[index] if imported else None}
        for index, sample in enumerate(samples)
    ]
    await session.all(
        """INSERT INTO samples (evaluation_id, position, task, rollout, state, reward, rewards, info, imported)
           SELECT :id, given.* FROM json_to_recordset(CAST(:rows AS json)) AS given (position integer, task text,
               rollout integer, state text, reward double precision, rewards json, info json, imported json)""",
        id=evaluation_id,
        rows=as_json(rows),
    )


async def queue_traces(session: Session, evaluation_id: UUID, positions: Sequence[int], job_id: UUID | None) -> None:
    await session.all(
        f"""INSERT INTO outbox (kind, job_id, subject, position)
            SELECT '{TRACE}', :job, :id, unnest(CAST(:positions AS integer[]))""",
        job=job_id,
        id=evaluation_id,
        positions=list(positions),
    )
    await session.notify(notifier.DELIVER)


async def finalize(
    session: Session,
    evaluation_id: UUID,
    state: EvaluationState,
    error: str | None = None,
    *,
    reported_avg_reward: float | None = None,
) -> None:
    """For one that is `running`, and that the caller has locked. A failure with no `error` gets its commonest fault."""
    if state is EvaluationState.FAILED and error is None:
        error = await _commonest_fault(session, evaluation_id)
    metrics = (await measure(session, evaluation_id)).model_copy(update={"reported_avg_reward": reported_avg_reward})
    await session.all(
        """UPDATE evaluations SET state = :state, metrics = CAST(:metrics AS json), error = :error, finished_at = now()
           WHERE id = :id""",
        id=evaluation_id,
        state=state,
        metrics=as_json(metrics),
        error=error,
    )
    await announce(session, evaluation_id)


async def _commonest_fault(session: Session, evaluation_id: UUID) -> str:
    row = await session.one(
        """SELECT mode() WITHIN GROUP (ORDER BY info -> 'fault' ->> 'message') AS message
           FROM samples WHERE evaluation_id = :id""",
        id=evaluation_id,
    )
    return "Nothing was graded" + (f": {row.message}" if row.message else "")
