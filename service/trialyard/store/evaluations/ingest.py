"""How an evaluation gets its samples and becomes final, whether a job, an import or a Gateway client files it.

These run inside the caller's transaction.
"""

from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass
from typing import IO
from uuid import UUID

from sqlalchemy import Integer, Text, Uuid, bindparam, exists, func, select, update
from sqlalchemy.dialects.postgresql import array, insert

from trialyard.domain.errors import Finding
from trialyard.domain.evaluations.episodes import Imported
from trialyard.domain.evaluations.evaluation import EvaluationState, Origin, Sample
from trialyard.domain.jobs.pins import EvaluationPin
from trialyard.formats.imports.task_names import VersionTask
from trialyard.store.benchmarks.versions import lock_version, select_task_names
from trialyard.store.blobs import Blobs, import_key
from trialyard.store.evaluations.metrics import measure
from trialyard.store.outbox.deliveries import announce
from trialyard.store.outbox.pending import TRACE
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import LONG, Database, DbSession, as_json
from trialyard.store.postgres.sql import array_of, insert_from, json_rows, json_text
from trialyard.store.tables import EvaluationRow, OutboxRow, SampleRow, TaskRow, VersionRow

Batch = tuple[Sequence[Sample], Sequence[Imported]]

_RESULT = (SampleRow.state, SampleRow.reward, SampleRow.rewards, SampleRow.info, SampleRow.imported)
_GIVEN = json_rows(SampleRow.position, SampleRow.task, SampleRow.rollout, *_RESULT)
_ADD_SAMPLES = insert_from(SampleRow, _GIVEN, evaluation_id=bindparam("evaluation", type_=Uuid))


@dataclass(frozen=True)
class NewEvaluation:
    """An evaluation to open for an import or a Gateway client."""

    id: UUID
    origin: Origin
    pin: EvaluationPin
    name: str | None = None
    key: str | None = None
    """At most one evaluation is ever opened under it. It starts with the origin."""
    traceparent: str | None = None
    warnings: Sequence[Finding] = ()


async def open_evaluation(session: DbSession, new: NewEvaluation) -> UUID:
    """Insert an evaluation and return its id, or return the id of the one that has its key already."""
    benchmark = new.pin.benchmark
    if benchmark.version_id:
        await lock_version(session, benchmark.version_id)
    adding = insert(EvaluationRow).values(id=new.id, name=new.name, origin=new.origin, filing_key=new.key, pin=new.pin)
    adding = adding.values(benchmark=benchmark.name, version_id=benchmark.version_id)
    adding = adding.values(traceparent=new.traceparent, warnings=new.warnings)
    adding = adding.on_conflict_do_update(index_elements=[EvaluationRow.filing_key], set_={"filing_key": new.key})
    return (await session.one(adding.returning(EvaluationRow.id)))[0]


async def add_samples(
    session: DbSession, evaluation_id: UUID, samples: Sequence[Sample], imported: Sequence[Imported] = ()
) -> None:
    """Insert samples. `imported` is empty, or has an entry for each."""
    rows = [
        {**dict(sample), "state": sample.info.state, "imported": imported[index] if imported else None}
        for index, sample in enumerate(samples)
    ]
    await session.fetch(_ADD_SAMPLES, rows=as_json(rows), evaluation=evaluation_id)


async def queue_traces(session: DbSession, evaluation_id: UUID, positions: Sequence[int], job_id: UUID | None) -> None:
    each = select(func.unnest(array_of(positions, Integer)).label("position"))
    await session.execute(insert_from(OutboxRow, each, kind=TRACE, job_id=job_id, subject=evaluation_id))
    await session.notify(notifier.DELIVER)


async def finalize(
    session: DbSession,
    evaluation_id: UUID,
    state: EvaluationState,
    error: str | None = None,
    *,
    reported_avg_reward: float | None = None,
) -> None:
    """End a running evaluation that the caller has locked. A failure with no `error` gets its commonest fault."""
    if state is EvaluationState.FAILED and error is None:
        commonest = func.mode().within_group(json_text(SampleRow.info, "fault", "message"))
        message = await session.scalar(select(commonest).where(SampleRow.evaluation_id == evaluation_id))
        error = "Nothing was graded" + (f": {message}" if message else "")
    metrics = (await measure(session, evaluation_id)).model_copy(update={"reported_avg_reward": reported_avg_reward})
    ending = update(EvaluationRow).values(state=state, metrics=metrics, error=error, finished_at=func.now())
    await session.execute(ending.where(EvaluationRow.id == evaluation_id))
    await announce(session, evaluation_id)


class Imports:
    """Matches imported results to a version, and stores them as an evaluation."""

    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    async def version_with(self, benchmark: str, checksums: Collection[str]) -> UUID | None:
        """Find a version that has just these tasks, else the first that had them all, so that the answer stays."""
        held = select(func.unnest(array([TaskRow.harbor_checksum, func.substr(TaskRow.digest, 8)])))
        held = held.where(TaskRow.version_id == VersionRow.id).correlate(VersionRow)
        lacking = select(func.unnest(array_of(checksums, Text))).except_(held)
        query = select(VersionRow.id).where(VersionRow.benchmark == benchmark, ~exists(lacking))
        has_others = VersionRow.task_count != len(checksums)
        return await self._database.scalar(query.order_by(has_others, VersionRow.number).limit(1))

    async def tasks(self, version_id: UUID) -> list[VersionTask]:
        query = select_task_names(version_id).add_columns(TaskRow.harbor_checksum)
        return await self._database.models(VersionTask, query)

    async def file(
        self,
        new: NewEvaluation,
        batches: AsyncIterator[Batch],
        files: IO[bytes],
        state: EvaluationState,
        *,
        reported_avg_reward: float | None,
        trace: bool,
    ) -> UUID:
        """Store an import and return its evaluation's id, which is not `new.id` if it was imported before."""
        if new.key and (known := await self._database.scalar(select(EvaluationRow.id).filter_by(filing_key=new.key))):
            return known
        await self._blobs.put(import_key(new.id), files)
        async with self._database.transaction(LONG) as session:
            if (filed := await open_evaluation(session, new)) == new.id:
                async for samples, imported in batches:
                    await add_samples(session, new.id, samples, imported)
                    if trace and (ran := [sample.position for sample in samples if sample.info.trace_id]):
                        await queue_traces(session, new.id, ran, None)
                await finalize(session, new.id, state, reported_avg_reward=reported_avg_reward)
        if filed != new.id:
            await self._blobs.delete(import_key(new.id))
        return filed
