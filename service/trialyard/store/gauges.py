"""Figures about the whole installation, for monitoring."""

from dataclasses import dataclass

from trialyard.store.outbox.deliveries import STATE
from trialyard.store.postgres.database import Database
from trialyard.store.queue.scheduler import JOBS_AWAITING_WORKERS


@dataclass(frozen=True)
class DestinationGauges:
    name: str
    enabled: bool
    deliveries: dict[str, int]
    longest_wait: float


@dataclass(frozen=True)
class Gauges:
    jobs: dict[str, int]
    trials: dict[str, int]
    outbox: dict[str, int]
    failing_deliveries: int
    expired_leases: int
    workers_claiming: int
    workers_lost: int
    workers_unhealthy: int
    waiting_attempts: int
    startable_jobs: int
    last_start: float
    destinations: list[DestinationGauges]


async def read_gauges(database: Database) -> Gauges:
    (row,) = await database.all(
        f"""SELECT
               (SELECT coalesce(json_object_agg(state, n), '{{}}')
                FROM (SELECT state, count(*) AS n FROM jobs GROUP BY state) AS states) AS jobs,
               (SELECT row_to_json(sums) FROM (
                    SELECT coalesce(sum(queued), 0) AS queued, coalesce(sum(running), 0) AS running,
                           coalesce(sum(graded), 0) AS graded, coalesce(sum(ungraded), 0) AS ungraded,
                           coalesce(sum(cancelled), 0) AS cancelled FROM jobs) AS sums) AS trials,
               (SELECT coalesce(json_object_agg(kind, n), '{{}}')
                FROM (SELECT kind, count(*) AS n FROM outbox WHERE outcome IS NULL GROUP BY kind) AS kinds) AS outbox,
               (SELECT count(*) FROM outbox WHERE outcome IS NULL AND failures > 0) AS failing_deliveries,
               (SELECT count(*) FROM attempts WHERE finished_at IS NULL AND lease_expires_at < now())
                   AS expired_leases,
               (SELECT count(*) FROM workers WHERE lost_at >= now() AND problem IS NULL AND NOT draining)
                   AS workers_claiming,
               (SELECT count(*) FROM workers WHERE lost_at < now()) AS workers_lost,
               (SELECT count(*) FROM workers WHERE lost_at >= now() AND problem IS NOT NULL AND NOT draining)
                   AS workers_unhealthy,
               (SELECT coalesce(sum(waiting), 0) FROM workers WHERE lost_at >= now()) AS waiting_attempts,
               ({JOBS_AWAITING_WORKERS}) AS startable_jobs,
               (SELECT coalesce(date_part('epoch', max(last_claim_at)), 0) FROM jobs) AS last_start"""
    )
    destinations = await database.all(
        f"""SELECT name, enabled, held.* FROM destinations, LATERAL (
                SELECT coalesce(json_object_agg(state, n), '{{}}') AS deliveries,
                       coalesce(date_part('epoch', now() - min(since)), 0) AS longest_wait
                FROM (SELECT {STATE} AS state, count(*) AS n, min(created_at) FILTER (WHERE outcome IS NULL) AS since
                      FROM outbox WHERE destination_id = destinations.id GROUP BY 1) AS states) AS held"""
    )
    return Gauges(**dict(row), destinations=[DestinationGauges(**dict(each)) for each in destinations])
