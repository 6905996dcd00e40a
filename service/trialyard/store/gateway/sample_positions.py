"""Gives filed samples their task, rollout index and position. The caller has locked the evaluation."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from uuid import UUID

from trialyard.domain.errors import TooLargeError
from trialyard.formats.gateway.samples import KnownTask, ReceivedSample, TaskNames
from trialyard.store.evaluations.ingest import add_samples
from trialyard.store.postgres.database import Session

MAX_SAMPLES = 100_000


class SamplePositions:
    """The positions and rollout indexes that are free."""

    def __init__(self, position: int, taken: defaultdict[str, set[int]]) -> None:
        self.positions = count(position)
        self._taken = taken
        self._candidates: defaultdict[str, Iterator[int]] = defaultdict(count)

    @classmethod
    async def of(cls, session: Session, evaluation_id: UUID, tasks: Collection[str]) -> "SamplePositions":
        rows = await session.all(
            """SELECT task, array_agg(rollout) AS rollouts FROM samples
               WHERE evaluation_id = :id AND task IN (SELECT unnest(CAST(:tasks AS text[]))) GROUP BY task""",
            id=evaluation_id,
            tasks=list(tasks),
        )
        last = await session.one("SELECT max(position) FROM samples WHERE evaluation_id = :id", id=evaluation_id)
        taken = defaultdict(set, {row.task: set(row.rollouts) for row in rows})
        return cls(0 if last[0] is None else last[0] + 1, taken)

    def rollout(self, task: str, wanted: int = 0) -> int:
        taken = self._taken[task]
        while wanted in taken:
            wanted = next(self._candidates[task])
        taken.add(wanted)
        return wanted


async def unseen(session: Session, evaluation_id: UUID, batch: Sequence[ReceivedSample]) -> list[ReceivedSample]:
    new = {filed.identity: filed for filed in batch}
    for row in await session.all(
        """SELECT DISTINCT identity FROM gateway_samples
           WHERE evaluation_id = :id AND identity = ANY (CAST(:new AS text[]))""",
        id=evaluation_id,
        new=list(new),
    ):
        del new[row.identity]
    return list(new.values())


async def share_known(session: Session, evaluation_id: UUID, part_id: str, batch: Sequence[ReceivedSample]) -> None:
    """Shards that harvest one folder send each other's trials. Such a trial counts once, and belongs to each."""
    await session.all(
        """INSERT INTO gateway_samples (evaluation_id, part_id, position, identity)
           SELECT evaluation_id, :part, position, identity FROM gateway_samples
           WHERE evaluation_id = :id AND identity = ANY (CAST(:sent AS text[])) ON CONFLICT DO NOTHING""",
        id=evaluation_id,
        part=part_id,
        sent=[filed.identity for filed in batch],
    )


async def known_tasks(session: Session, version_id: UUID) -> list[KnownTask]:
    rows = await session.all(
        "SELECT name, spec ->> 'declared_name' AS declared_name, digest FROM tasks WHERE version_id = :id",
        id=version_id,
    )
    return [KnownTask(**dict(row)) for row in rows]


async def place_samples(
    session: Session, evaluation_id: UUID, version_id: UUID, part_id: str, batch: Sequence[ReceivedSample]
) -> None:
    held = await session.one("SELECT count(*) AS n FROM samples WHERE evaluation_id = :id", id=evaluation_id)
    if held.n + len(batch) > MAX_SAMPLES:
        raise TooLargeError(f"A filed evaluation holds at most {MAX_SAMPLES:,} samples")
    names = TaskNames(await known_tasks(session, version_id))
    matched = [(filed.sample, names.find(filed.names)) for filed in batch]
    places = await SamplePositions.of(
        session, evaluation_id, {task.name if task else sample.task for sample, task in matched}
    )
    samples = []
    for sample, task in matched:
        name = task.name if task else sample.task
        info = sample.info.model_copy(update={"task_digest": task and task.digest})
        place = {"position": next(places.positions), "task": name, "rollout": places.rollout(name, sample.rollout)}
        samples.append(sample.model_copy(update={**place, "info": info}))
    await add_samples(session, evaluation_id, samples)
    await session.all(
        """INSERT INTO gateway_samples (evaluation_id, part_id, position, identity)
           SELECT :id, :part, * FROM unnest(CAST(:positions AS integer[]), CAST(:identities AS text[]))""",
        id=evaluation_id,
        part=part_id,
        positions=[sample.position for sample in samples],
        identities=[filed.identity for filed in batch],
    )
