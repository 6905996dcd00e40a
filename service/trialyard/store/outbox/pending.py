"""Deliveries that wait to leave. One is removed only when its receiver has acknowledged it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from uuid import UUID

from trialyard.store.postgres.database import Database

# Its subject is an evaluation, and its position a sample's.
TRACE = "trace"
TRACE_REPLAYED = "trace_replayed"
"""A topic of the doorbell."""

# One whose hold has run out, and that another has taken since, is left to the other.
_STILL_HELD = "outbox.id = ANY (CAST(:ids AS bigint[])) AND holder = ANY (CAST(:holders AS uuid[]))"


@dataclass(frozen=True)
class PendingTrace:
    id: int
    holder: UUID
    subject: UUID
    position: int | None
    progress: int
    """How many of its parts have been acknowledged."""
    failures: int


class Outbox:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def take(self, kind: str, limit: int, hold: float, only: UUID | None) -> list[PendingTrace]:
        """Others leave these alone for `hold` seconds, so no transaction stays open while they are sent.

        `only` is a job or a subject.
        """
        rows = await self._database.all(
            """UPDATE outbox SET holder = gen_random_uuid(), due_at = now() + make_interval(secs => :hold)
               WHERE id = ANY (ARRAY(
                   SELECT id FROM outbox
                   WHERE kind = :kind AND due_at <= now() AND coalesce(:only, subject) IN (subject, job_id)
                   ORDER BY due_at LIMIT :limit FOR UPDATE SKIP LOCKED))
               RETURNING id, holder, subject, position, coalesce(progress::text::integer, 0) AS progress, failures""",
            kind=kind,
            limit=limit,
            hold=hold,
            only=only,
        )
        return [PendingTrace(**dict(row)) for row in rows]

    async def renew(self, deliveries: Sequence[PendingTrace], hold: float) -> None:
        await self._update(deliveries, "due_at = now() + make_interval(secs => :hold)", hold=hold)

    async def release(self, deliveries: Sequence[PendingTrace]) -> None:
        await self._update(deliveries, "holder = NULL, due_at = now()")

    async def advance(self, progress: Mapping[PendingTrace, int]) -> None:
        """Whoever holds them by now: what has been acknowledged stays so."""
        await self._database.all(
            """UPDATE outbox SET progress = to_json(greatest(given.progress, outbox.progress::text::integer))
               FROM unnest(CAST(:ids AS bigint[]), CAST(:progress AS integer[])) AS given (id, progress)
               WHERE outbox.id = given.id""",
            ids=[each.id for each in progress],
            progress=list(progress.values()),
        )

    async def acknowledge(self, deliveries: Sequence[PendingTrace]) -> None:
        await self._database.all(
            "DELETE FROM outbox WHERE id = ANY (CAST(:ids AS bigint[]))", ids=[each.id for each in deliveries]
        )

    async def postpone(self, deliveries: Sequence[PendingTrace], delay: float, error: str) -> None:
        changes = """holder = NULL, due_at = now() + make_interval(secs => :delay), failures = failures + 1,
                     tried_at = now(), last_error = :error"""
        await self._update(deliveries, changes, delay=delay, error=error)

    async def waiting(self, kind: str, only: UUID) -> int:
        (row,) = await self._database.all(
            "SELECT count(*) AS n FROM outbox WHERE kind = :kind AND :only IN (subject, job_id)", kind=kind, only=only
        )
        return int(row.n)

    async def _update(self, deliveries: Sequence[PendingTrace], changes: str, **parameters: object) -> None:
        await self._database.all(
            f"UPDATE outbox SET {changes} WHERE {_STILL_HELD}",
            ids=[each.id for each in deliveries],
            holders=[each.holder for each in deliveries],
            **parameters,
        )
