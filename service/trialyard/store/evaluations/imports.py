"""Files an import: all of it, or nothing."""

from collections.abc import AsyncIterator, Collection, Sequence
from typing import IO
from uuid import UUID

from trialyard.domain.evaluations.episodes import Imported
from trialyard.domain.evaluations.evaluation import EvaluationState, Sample
from trialyard.formats.imports.task_names import VersionTask
from trialyard.store.blobs import Blobs, import_key
from trialyard.store.evaluations.ingest import NewEvaluation, add_samples, finalize, open_evaluation, queue_traces
from trialyard.store.postgres.database import LONG, Database

Batch = tuple[Sequence[Sample], Sequence[Imported]]


class Imports:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    async def version_with(self, benchmark: str, checksums: Collection[str]) -> UUID | None:
        """One that has all these tasks and no others, else the first that had them, so that the answer stays."""
        row = await self._database.first(
            """SELECT id FROM versions WHERE benchmark = :benchmark AND NOT EXISTS (
                   SELECT unnest(CAST(:checksums AS text[]))
                   EXCEPT SELECT unnest(ARRAY[harbor_checksum, substr(digest, 8)])
                          FROM tasks WHERE version_id = versions.id)
               ORDER BY task_count <> :count, number LIMIT 1""",
            benchmark=benchmark,
            checksums=list(checksums),
            count=len(checksums),
        )
        return row.id if row else None

    async def tasks(self, version_id: UUID) -> list[VersionTask]:
        rows = await self._database.all(
            """SELECT name, spec ->> 'declared_name' AS declared_name, digest, harbor_checksum
               FROM tasks WHERE version_id = :version""",
            version=version_id,
        )
        return [VersionTask(**dict(row)) for row in rows]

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
        """The evaluation's id, which is not `new.id` if this had been imported before."""
        if known := await self._database.first("SELECT id FROM evaluations WHERE filing_key = :key", key=new.key):
            return UUID(str(known.id))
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
