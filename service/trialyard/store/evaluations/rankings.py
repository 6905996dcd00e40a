"""Reads what breakdowns, comparisons and leaderboards need."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from uuid import UUID

import anyio

from trialyard.domain.evaluations.breakdowns import Group, TaskScore
from trialyard.domain.evaluations.comparison import (
    MAX_POSITIONS,
    Comparison,
    Positions,
    TaskResult,
    compare,
    with_positions,
)
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.evaluations.leaderboard import Candidate, Leaderboard, RankingRules, rank
from trialyard.domain.resources import Page
from trialyard.store.evaluations import breakdowns
from trialyard.store.evaluations.metrics import REWARD_COLUMNS
from trialyard.store.postgres.database import LONG, Database, Record, Session


class Rankings:
    def __init__(self, database: Database) -> None:
        self._database = database

    @asynccontextmanager
    async def _joining(self) -> AsyncIterator[Session]:
        """Until the table is next analyzed, Postgres takes a new evaluation to have one sample, and joins by loops."""
        async with self._database.transaction(LONG) as session:
            await session.all("SET LOCAL enable_nestloop = off")
            yield session

    async def tasks(self, evaluation_id: UUID, after: int | None, limit: int) -> Page[TaskScore]:
        async with self._joining() as session:
            return await breakdowns.by_task(session, evaluation_id, after, limit)

    async def groups(self, evaluation_id: UUID, key: str | None, start: int, limit: int) -> Page[Group]:
        async with self._joining() as session:
            rows = await breakdowns.by_metadata(session, evaluation_id, key, start, limit)
        return await anyio.to_thread.run_sync(breakdowns.to_groups, rows, start, limit)

    async def compare(self, a: Evaluation, b: Evaluation, limit: int) -> Comparison:
        async with self._database.session(LONG) as session:
            of_a, of_b = await _task_rows(session, a), await _task_rows(session, b)
        found = await anyio.to_thread.run_sync(lambda: compare(a, b, _results(of_a), _results(of_b), limit))
        rose = [item.task for item in found.fixed.items + found.improved.items]
        fell = [item.task for item in found.broken.items + found.worsened.items]
        async with self._joining() as session:
            in_a = await _positions(session, a.id, best_of=fell, worst_of=rose)
            in_b = await _positions(session, b.id, best_of=rose, worst_of=fell)
        return with_positions(found, in_a, in_b)

    async def leaderboard(self, rules: RankingRules, start: int, limit: int) -> Leaderboard:
        """From stored metrics alone: no sample is read."""
        async with self._database.session(LONG) as session:
            rows = await session.all(
                """WITH RECURSIVE retries (job_id, later_id) AS (
                       SELECT retry_of, jobs.id FROM jobs JOIN evaluations ON evaluations.id = evaluation_id
                       WHERE version_id = :version AND retry_of IS NOT NULL AND jobs.state = 'completed'
                       UNION ALL
                       SELECT retry_of, later_id FROM retries JOIN jobs ON jobs.id = job_id
                       WHERE retry_of IS NOT NULL AND state <> 'completed')
                   SELECT json_build_object(
                       'evaluation_id', evaluations.id, 'job_id', jobs.id, 'name', evaluations.name, 'origin', origin,
                       'state', evaluations.state, 'created_at', evaluations.created_at, 'pin', pin, 'metrics', metrics,
                       'role', jobs.setup #>> '{profile,role}', 'superseded_by', later.evaluation_id)::text AS run
                   FROM evaluations LEFT JOIN jobs ON jobs.evaluation_id = evaluations.id
                   LEFT JOIN retries ON job_id = jobs.id LEFT JOIN jobs AS later ON later.id = later_id
                   WHERE version_id = :version ORDER BY evaluations.seq DESC""",
                version=rules.version.id,
            )
        runs = (Candidate.model_validate_json(row.run) for row in rows)
        return await anyio.to_thread.run_sync(rank, rules, runs, start, limit)


async def _task_rows(session: Session, evaluation: Evaluation) -> Sequence[Record]:
    grouped = f"""SELECT task COLLATE "C" AS task, min(task_digest COLLATE "C") AS task_digest, {REWARD_COLUMNS}
                  FROM samples WHERE evaluation_id = :id GROUP BY 1"""
    # The mean comes as text, since Postgres refuses to round a tiny one to 0.
    return await session.all(
        f"""SELECT task, digest, graded, correct, (s / nullif(graded, 0))::text AS mean, lowest, highest
            FROM ({breakdowns.with_digests(grouped)}) AS tasks""",
        id=evaluation.id,
        version=evaluation.pin.benchmark.version_id,
    )


def _results(rows: Sequence[Record]) -> dict[str, TaskResult]:
    # Between the extremes, which makes the mean of equal rewards exact and keeps the largest finite.
    return {
        task: TaskResult(digest, graded, correct, mean and min(max(float(mean), low), high), low, high)
        for task, digest, graded, correct, mean, low, high in map(tuple, rows)
    }


async def _positions(session: Session, evaluation_id: UUID, best_of: list[str], worst_of: list[str]) -> Positions:
    rows = await session.all(
        f"""SELECT task, (array_agg(position ORDER BY reward * sign, position))[1:{MAX_POSITIONS}] AS positions
            FROM samples JOIN (SELECT unnest(CAST(:best_of AS text[])) AS task, -1 AS sign
                               UNION ALL SELECT unnest(CAST(:worst_of AS text[])), 1) AS wanted USING (task)
            WHERE evaluation_id = :id AND reward IS NOT NULL GROUP BY task""",
        id=evaluation_id,
        best_of=best_of,
        worst_of=worst_of,
    )
    return {row.task: row.positions for row in rows}
