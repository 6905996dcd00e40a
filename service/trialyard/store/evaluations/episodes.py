"""Reads samples together with their trials, or with what was imported of them."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from uuid import UUID

from trialyard.domain.attempts.record import StoredFile
from trialyard.domain.errors import GoneError, NotFoundError
from trialyard.domain.evaluations.episodes import Episode, Imported
from trialyard.domain.evaluations.evaluation import Sample
from trialyard.store.blobs import Blobs, import_key
from trialyard.store.postgres.database import Database
from trialyard.store.queue.outputs import Outputs
from trialyard.store.queue.trials import read_trials

# An export holds one batch for as long as its reader takes.
_BATCH = 25


@dataclass(frozen=True)
class EpisodeFile:
    stored: StoredFile
    chunks: Callable[[], AsyncIterator[bytes]]


class Episodes:
    def __init__(self, database: Database, blobs: Blobs, outputs: Outputs) -> None:
        self._database = database
        self._blobs = blobs
        self._outputs = outputs

    async def at(self, evaluation_id: UUID, positions: Sequence[int]) -> list[Episode]:
        """Those that exist, in the order of their positions."""
        where = "samples.position = ANY (CAST(:positions AS bigint[]))"
        return await self._read(evaluation_id, where, len(positions), positions=list(positions))

    async def after(self, evaluation_id: UUID, position: int, limit: int) -> list[Episode]:
        return await self._read(evaluation_id, "samples.position > :after", limit, after=position)

    async def all(self, evaluation_id: UUID) -> AsyncIterator[Episode]:
        position = -1
        while batch := await self.after(evaluation_id, position, _BATCH):
            for episode in batch:
                yield episode
            position = batch[-1].sample.position

    async def files(self, episode: Episode, attempt: int | None = None) -> dict[str, EpisodeFile]:
        """By path, of that attempt or of the last. None are left once they have expired."""
        if episode.imported:
            key = import_key(episode.evaluation_id)
            return {
                file.path: EpisodeFile(file, partial(self._blobs.read, key, file.offset, file.size))
                for file in episode.imported.files
            }
        if not (episode.trial and episode.trial.attempts):
            return {}
        try:
            _, attempts = await self._outputs.of_trial(episode.trial.id)
        except (GoneError, NotFoundError):
            return {}
        chosen = attempts[(attempt or 0) - 1]
        return {
            file.path: EpisodeFile(file, partial(self._outputs.read_file, chosen, file))
            for file in await self._outputs.files(chosen)
        }

    async def have_expired(self, episode: Episode) -> bool:
        """Whether its files have."""
        return episode.trial is not None and bool(
            await self._database.all(
                "SELECT jobs.id FROM attempts JOIN jobs ON jobs.id = job_id WHERE trial_id = :id AND files_expired",
                id=episode.trial.kept_from or episode.trial.id,
            )
        )

    async def _read(self, evaluation_id: UUID, where: str, limit: int, **parameters: object) -> list[Episode]:
        async with self._database.session() as session:
            rows = await session.all(
                f"""SELECT position, task, rollout, reward, rewards, info, imported,
                        (SELECT trials.id FROM jobs JOIN trials ON job_id = jobs.id
                         WHERE jobs.evaluation_id = :id AND trials.position = samples.position) AS trial_id
                    FROM samples WHERE evaluation_id = :id AND {where} ORDER BY position LIMIT :limit""",
                id=evaluation_id,
                limit=limit,
                **parameters,
            )
            ids = [row.trial_id for row in rows if row.trial_id]
            trials = dict(await read_trials(session, ids)) if ids else {}
        return [
            Episode(
                evaluation_id,
                Sample(**dict(row)),
                trials.get(row.position),
                Imported(**row.imported) if row.imported else None,
            )
            for row in rows
        ]
