"""Pages that end early when their rows are large, as an agent or a client can make them."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from trialyard.domain.resources import Page
from trialyard.store.postgres.database import Record, page

T = TypeVar("T")

# Both are as Postgres stores rows, which is compressed.
_USUAL_ROW_BYTES = 4096
_MAX_EXCESS_BYTES = 1024 * 1024


def excess(size: str) -> str:
    """SQL for the column `excess`: the bytes by which a row of this size is larger than usual."""
    return f"greatest({size} - {_USUAL_ROW_BYTES}, 0) AS excess"


def fitting(rows: str) -> str:
    """SQL for as many of `rows` as fit in a page, and one more. They have the columns `position` and `excess`."""
    return f"""SELECT * FROM (
            SELECT *, sum(excess) OVER (ORDER BY position ROWS BETWEEN UNBOUNDED PRECEDING AND 2 PRECEDING) AS taken
            FROM ({rows}) AS candidates) AS summed
        WHERE coalesce(taken, 0) < {_MAX_EXCESS_BYTES} ORDER BY position"""


def fitted_page(rows: Sequence[Record], limit: int, read: Callable[[Record], T]) -> Page[T]:
    """From a query made with `fitting` that asked for one row more than `limit`."""
    if sum(row.excess for row in rows[:-1]) >= _MAX_EXCESS_BYTES:
        limit = len(rows) - 1
    return page([read(row) for row in rows], [row.position for row in rows], limit)
