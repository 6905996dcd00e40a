"""Adds up an evaluation's samples by task, and by its tasks' metadata."""

from fractions import Fraction
from uuid import UUID

from trialyard.domain.errors import Finding, InvalidError, NotFoundError, suggest
from trialyard.domain.evaluations.breakdowns import (
    MAX_USEFUL_KEYS,
    MAX_USEFUL_VALUES,
    MAX_VALUE_LENGTH,
    Group,
    TaskScore,
)
from trialyard.domain.resources import Page
from trialyard.domain.statistics.intervals import Scale, Sums, interval
from trialyard.store.evaluations.metrics import REWARD_COLUMNS, SUMS_COLUMNS, TALLY_COLUMNS, to_sums, to_tallies
from trialyard.store.postgres.database import Record, Session, page

# A value is a scalar as text, or each scalar of a list. Tables have none.
_LABELS = f"""
    SELECT DISTINCT name, key COLLATE "C" AS key, left(item #>> '{{}}', {MAX_VALUE_LENGTH}) COLLATE "C" AS value
    FROM tasks, json_each(spec -> 'metadata') AS entry, json_array_elements(
        CASE json_typeof(entry.value) WHEN 'array' THEN entry.value ELSE json_build_array(entry.value) END) AS item
    WHERE version_id = :version AND json_typeof(item) IN ('string', 'number', 'boolean')"""
_USEFUL_KEYS = f"""
    SELECT key FROM (SELECT key, count(*) AS tasks FROM labels GROUP BY key, value) AS shared
    WHERE key NOT ILIKE 'author%' GROUP BY key
    HAVING count(*) <= {MAX_USEFUL_VALUES} AND max(tasks) > 1 AND min(tasks) < (SELECT count(*) FROM by_task)
    ORDER BY count(*), key LIMIT {MAX_USEFUL_KEYS}"""


async def pinned_version(session: Session, evaluation_id: UUID) -> UUID | None:
    row = await session.first("SELECT version_id FROM evaluations WHERE id = :id", id=evaluation_id)
    if row is None:
        raise NotFoundError(f"There is no evaluation {evaluation_id}")
    version: UUID | None = row.version_id
    return version


def with_digests(by_task: str) -> str:
    """Adds `digest` to rows that have `task` and `task_digest`. A sample that names none is of the pinned version."""
    pinned = "SELECT digest FROM tasks WHERE version_id = :version AND name = task"
    return f"SELECT *, coalesce(task_digest, ({pinned})) AS digest FROM ({by_task}) AS by_task"


async def by_task(session: Session, evaluation_id: UUID, after: int | None, limit: int) -> Page[TaskScore]:
    """By name. The cursor is the position of one of the last task's samples, as a name can be too long for a URL."""
    wanted = """SELECT DISTINCT task COLLATE "C" FROM samples WHERE evaluation_id = :id
                AND (CAST(:after AS bigint) IS NULL OR task COLLATE "C" > (
                    SELECT task FROM samples WHERE evaluation_id = :id AND position = :after))
                ORDER BY 1 LIMIT :limit"""
    grouped = f"""SELECT task COLLATE "C" AS task, min(position) AS position, min(task_digest) AS task_digest,
                         {REWARD_COLUMNS}, {TALLY_COLUMNS}
                  FROM samples WHERE evaluation_id = :id AND task COLLATE "C" IN ({wanted}) GROUP BY 1"""
    rows = await session.all(
        f"{with_digests(grouped)} ORDER BY task",
        id=evaluation_id,
        version=await pinned_version(session, evaluation_id),
        after=after,
        limit=limit + 1,
    )
    items = [
        TaskScore(
            **{name: getattr(row, name) for name in ("task", "digest", "n", "graded", "correct")},
            **to_tallies(row),
            avg_reward=Sums.of_task(row.graded, Fraction(row.s)).mean,
        )
        for row in rows
    ]
    return page(items, [row.position for row in rows], limit)


async def by_metadata(session: Session, evaluation_id: UUID, key: str | None, start: int, limit: int) -> list[Record]:
    """One more row than `limit`, for `to_groups`."""
    version = await pinned_version(session, evaluation_id)
    if key is not None:
        await _require_key(session, version, key)
    rows = await session.all(
        f"""WITH by_task AS MATERIALIZED (
                SELECT task COLLATE "C" AS name, {REWARD_COLUMNS} FROM samples WHERE evaluation_id = :id GROUP BY 1),
            labels AS MATERIALIZED (
                SELECT * FROM ({_LABELS}) AS every
                WHERE key = coalesce(:key, key) AND name IN (SELECT name FROM by_task)),
            keys AS ({_USEFUL_KEYS if key is None else 'SELECT CAST(:key AS text) COLLATE "C" AS key'})
            SELECT key, value, {SUMS_COLUMNS}, (SELECT min(lowest) FROM by_task) AS lowest,
                   (SELECT max(highest) FROM by_task) AS highest
            FROM (by_task CROSS JOIN keys) LEFT JOIN labels USING (name, key)
            GROUP BY key, value ORDER BY key, value OFFSET :start LIMIT :limit""",
        id=evaluation_id,
        version=version,
        key=key,
        start=start,
        limit=limit + 1,
    )
    return list(rows)


def to_groups(rows: list[Record], start: int, limit: int) -> Page[Group]:
    groups = [
        Group(
            **dict(row),
            avg_reward=to_sums(row).mean,
            interval=interval(to_sums(row), Scale.of([row.lowest, row.highest])),
        )
        for row in rows
    ]
    return page(groups, range(start + 1, start + limit + 1), limit)


async def _require_key(session: Session, version: UUID | None, key: str) -> None:
    rows = await session.all(
        """SELECT DISTINCT key, key = :key AS wanted FROM tasks, json_object_keys(spec -> 'metadata') AS key
           WHERE version_id = :version ORDER BY wanted DESC LIMIT 2000""",
        version=version,
        key=key,
    )
    if rows and rows[0].wanted:
        return
    why = f"no task has {key!r} in its metadata{suggest(key, [row.key for row in rows])}"
    unpinned = "the evaluation is not pinned to a version, so its tasks have no metadata"
    raise InvalidError("The request is not valid", [Finding(field="by", message=why if version else unpinned)])
