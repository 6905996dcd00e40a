"""Reads a run's grid and its failures.

These use no joins: Postgres takes a new job to have one trial, and would join 100,000 by loops.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from uuid import UUID

from trialyard.domain.errors import NotFoundError
from trialyard.domain.evaluations.overviews import Cell, Example, Failure, Grid, GridRow, Shown
from trialyard.domain.resources import Page
from trialyard.store.postgres.database import LONG, Database, Record, Session, page

_EXAMPLES = 8
_CONDITIONS = {
    Shown.ALL: "true",
    Shown.CORRECT: "reward >= 1",
    Shown.INCORRECT: "reward < 1",
    Shown.UNGRADED: "state = 'ungraded'",
    Shown.RUNNING: "state = 'running'",
}
_CAUSE = """CASE WHEN state = 'cancelled' THEN 'cancelled'
    WHEN fault_kind = 'unknown' AND timed_out THEN 'timed_out'
    WHEN fault_kind IS NOT NULL THEN 'fault'
    WHEN timed_out THEN CASE WHEN (info ->> 'spend_limit_reached')::boolean THEN 'spend_limit' ELSE 'timed_out' END
    WHEN out_of_memory THEN 'out_of_memory' WHEN reward > 0 THEN 'partial' ELSE 'incorrect' END"""


@dataclass(frozen=True)
class Window:
    """Which part of a grid."""

    shown: Shown
    search: str
    start: int
    limit: int
    rollouts: range


class Overviews:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def grid(self, evaluation_id: UUID, window: Window) -> Grid:
        async with self._database.session(LONG) as session:
            run = await _find(session, evaluation_id)
            tasks, rollouts, cells = await (_of_job if run.job_id else _of_samples)(session, run, window)
        rows: defaultdict[str, list[Cell]] = defaultdict(list)
        for cell in cells:
            rows[cell.task].append(Cell(**dict(cell)))
        end = window.start + window.limit
        items = [GridRow(task=task, cells=found) for task, found in rows.items()]
        return Grid(items=items, next=str(end) if end < tasks else None, tasks=tasks, rollouts=rollouts)

    async def failures(self, evaluation_id: UUID, start: int, limit: int) -> Page[Failure]:
        async with self._database.session(LONG) as session:
            await _find(session, evaluation_id)
            groups = await session.all(
                f"""SELECT cause, state, count(*) AS count, count(DISTINCT task) AS tasks,
                           (array_agg(position ORDER BY position))[1 : {_EXAMPLES}] AS positions
                    FROM (SELECT position, task COLLATE "C", state, {_CAUSE} AS cause, fault_kind, fault_gist
                          FROM samples WHERE evaluation_id = :id AND (reward >= 1) IS NOT TRUE) AS failed
                    GROUP BY cause, state, fault_kind, fault_gist
                    ORDER BY state <> 'ungraded', state = 'cancelled', count(*) DESC, min(position)
                    OFFSET :start LIMIT :limit""",
                id=evaluation_id,
                start=start,
                limit=limit + 1,
            )
            rows = await session.all(
                """SELECT position, task, rollout, info -> 'fault' AS fault FROM samples
                   WHERE evaluation_id = :id AND position = ANY (CAST(:positions AS integer[]))""",
                id=evaluation_id,
                positions=[position for group in groups for position in group.positions],
            )
        at = {row.position: dict(row) for row in rows}
        items = [
            Failure(**dict(group), fault=examples[0]["fault"], examples=[Example(**each) for each in examples])
            for group in groups
            if (examples := [at[position] for position in group.positions if position in at])
        ]
        return page(items, range(start + 1, start + limit + 1), limit)


async def _find(session: Session, evaluation_id: UUID) -> Record:
    run = await session.first(
        """SELECT id, (pin #>> '{tasks,count}')::integer AS tasks, (pin ->> 'rollouts')::integer AS rollouts,
                  (SELECT id FROM jobs WHERE evaluation_id = :id) AS job_id
           FROM evaluations WHERE id = :id""",
        id=evaluation_id,
    )
    if run is None:
        raise NotFoundError(f"There is no evaluation {evaluation_id}")
    return run


async def _of_job(session: Session, run: Record, window: Window) -> tuple[int, int, Sequence[Record]]:
    """A trial's position is its rollout times the number of tasks, plus its task's place."""
    tasks = run.tasks
    places: Sequence[int] = range(tasks)[window.start : window.start + window.limit]
    if window.search or window.shown is not Shown.ALL:
        found = await session.all(
            f"""SELECT place, count(*) OVER () AS tasks FROM (
                    SELECT DISTINCT position % :tasks AS place, task_id FROM trials
                    WHERE job_id = :job AND {_CONDITIONS[window.shown]}) AS shown
                WHERE :search = '' OR (SELECT strpos(lower(name), lower(:search)) > 0 FROM tasks WHERE id = task_id)
                ORDER BY place OFFSET :start LIMIT :limit""",
            job=run.job_id,
            tasks=run.tasks,
            search=window.search,
            start=window.start,
            limit=window.limit,
        )
        tasks, places = found[0].tasks if found else 0, [row.place for row in found]
    rollouts = range(run.rollouts)[window.rollouts.start : window.rollouts.stop]
    cells = await session.all(
        """SELECT (SELECT name FROM tasks WHERE id = task_id) AS task, position, rollout, id AS trial_id, state, reward,
                  fault ->> 'kind' AS fault_kind, (SELECT timed_out FROM samples
                      WHERE evaluation_id = :id AND position = trial.position) IS TRUE AS timed_out
           FROM unnest(CAST(:positions AS integer[])) WITH ORDINALITY AS wanted (at, turn),
               LATERAL (SELECT * FROM trials WHERE job_id = :job AND position = at LIMIT 1) AS trial
           ORDER BY turn""",
        id=run.id,
        job=run.job_id,
        positions=[rollout * run.tasks + place for place in places for rollout in rollouts],
    )
    return tasks, run.rollouts, cells


async def _of_samples(session: Session, run: Record, window: Window) -> tuple[int, int, Sequence[Record]]:
    found = await session.all(
        f"""SELECT task, count(*) OVER () AS tasks, max(last) OVER () + 1 AS rollouts FROM (
                SELECT task COLLATE "C", max(rollout) AS last FROM samples WHERE evaluation_id = :id
                GROUP BY 1 HAVING bool_or({_CONDITIONS[window.shown]})) AS shown
            WHERE strpos(lower(task), lower(:search)) > 0 ORDER BY task OFFSET :start LIMIT :limit""",
        id=run.id,
        search=window.search,
        start=window.start,
        limit=window.limit,
    )
    cells = await session.all(
        """SELECT task, position, rollout, NULL AS trial_id, state, reward, fault_kind, timed_out IS TRUE AS timed_out
           FROM samples WHERE evaluation_id = :id AND rollout >= :first AND rollout < :stop
               AND task COLLATE "C" BETWEEN :lowest AND :highest AND task = ANY (CAST(:tasks AS text[]))
           ORDER BY task COLLATE "C", rollout""",
        id=run.id,
        first=window.rollouts.start,
        stop=window.rollouts.stop,
        lowest=found[0].task if found else "",
        highest=found[-1].task if found else "",
        tasks=[row.task for row in found],
    )
    return (found[0].tasks, found[0].rollouts, cells) if found else (0, 0, [])
