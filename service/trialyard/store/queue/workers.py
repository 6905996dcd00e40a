"""What workers say about themselves. Leases, not this table, decide who holds an attempt."""

from dataclasses import dataclass
from uuid import UUID

from trialyard.domain.attempts.record import Engine
from trialyard.domain.errors import NotFoundError
from trialyard.domain.jobs.sizes import Size
from trialyard.domain.resources import Page, QueueDepth, Worker
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import Database, as_json, page

_SELECT = """SELECT id, name, problem, slots, engine, capacity, only_job, started_at, seen_at, running, waiting, CASE
        WHEN lost_at < now() THEN 'lost'
        WHEN draining THEN CASE WHEN running > 0 THEN 'draining' ELSE 'drained' END
        WHEN problem IS NOT NULL THEN 'unhealthy'
        ELSE 'active' END AS state
    FROM workers, LATERAL (
        SELECT count(*) AS running FROM attempts WHERE worker_id = workers.id AND finished_at IS NULL) AS held"""
_ON_ENGINE = "SELECT id FROM workers WHERE lost_at >= now() AND engine ->> 'id' = :engine"


@dataclass(frozen=True)
class Heartbeat:
    id: UUID
    name: str
    slots: int
    engine: Engine | None
    capacity: Size | None
    problem: str | None
    only_job: UUID | None
    lease_seconds: float
    secret_key_ids: list[str]
    host_agents: list[str]
    waiting: int = 0


class Workers:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def report(self, beat: Heartbeat) -> None:
        await self._database.all(
            """INSERT INTO workers (id, name, slots, engine, capacity, problem, only_job, secret_key_ids,
                                    host_agents, waiting, lost_at)
               VALUES (:id, :name, :slots, CAST(:engine AS json), CAST(:capacity AS json), :problem, :only_job,
                       :keys, :host_agents, :waiting, now() + make_interval(secs => :lease))
               ON CONFLICT (id) DO UPDATE SET engine = excluded.engine, capacity = excluded.capacity,
                   problem = excluded.problem, secret_key_ids = excluded.secret_key_ids,
                   waiting = excluded.waiting, seen_at = now(), lost_at = excluded.lost_at""",
            id=beat.id,
            name=beat.name,
            slots=beat.slots,
            engine=as_json(beat.engine),
            capacity=as_json(beat.capacity),
            problem=beat.problem,
            only_job=beat.only_job,
            keys=beat.secret_key_ids,
            host_agents=beat.host_agents,
            waiting=beat.waiting,
            lease=beat.lease_seconds,
        )

    async def queue_depth(self) -> QueueDepth:
        (row,) = await self._database.all(
            """SELECT count(*) AS jobs, coalesce(sum(running), 0) AS running,
                      coalesce(sum(queued) FILTER (WHERE state <> 'paused'), 0) AS queued,
                      coalesce(sum(queued) FILTER (WHERE state = 'paused'), 0) AS paused
               FROM jobs WHERE finished_at IS NULL"""
        )
        return QueueDepth(**dict(row))

    async def page(self, after: UUID | None, limit: int) -> Page[Worker]:
        rows = await self._database.all(
            f"{_SELECT} WHERE id > :after ORDER BY id LIMIT :limit", after=after or UUID(int=0), limit=limit + 1
        )
        return page([Worker(**dict(row)) for row in rows], [row.id for row in rows], limit)

    async def set_draining(self, worker_id: UUID, *, draining: bool) -> Worker:
        async with self._database.transaction() as session:
            await session.all("UPDATE workers SET draining = :value WHERE id = :id", id=worker_id, value=draining)
            await session.notify(notifier.WORK)
            row = await session.first(f"{_SELECT} WHERE id = :id", id=worker_id)
        if row is None:
            raise NotFoundError(f"There is no worker {worker_id}")
        return Worker(**dict(row))

    async def is_senior(self, worker_id: UUID, engine_id: str) -> bool:
        """Whether it is the one worker of its engine that does what two must not do at once."""
        row = await self._database.first(f"{_ON_ENGINE} ORDER BY started_at, id LIMIT 1", engine=engine_id)
        return row is not None and row.id == worker_id

    async def leave(self, worker_id: UUID, engine_id: str) -> bool:
        """Whether it was the last of its engine. Of several that leave together, only one is."""
        async with self._database.transaction() as session:
            await session.all("SELECT pg_advisory_xact_lock(hashtextextended(:engine, 0))", engine=engine_id)
            await session.all("DELETE FROM workers WHERE id = :id", id=worker_id)
            return not await session.all(_ON_ENGINE, engine=engine_id)

    async def forget_lost(self) -> None:
        await self._database.all("DELETE FROM workers WHERE lost_at < now() - interval '1 hour'")
