"""A delivery while a sender holds it. Every write is fenced by the hold, as an attempt's is by its lease."""

from collections.abc import Collection
from dataclasses import dataclass
from uuid import UUID

from pydantic import JsonValue

from trialyard.domain.deliveries import DeliveryState, Receipt
from trialyard.store.postgres.database import Database, as_json

_TRIED = "holder = NULL, tries = tries + 1, tried_at = now(), last_error = :error"
_DUE = "due_at = now() + make_interval(secs => :seconds)"


class DeliveryLeaseLostError(Exception):
    """The delivery has been discarded, or another sender has it."""


@dataclass
class LeasedDelivery:
    id: int
    holder: UUID
    destination_id: UUID
    evaluation_id: UUID
    progress: JsonValue
    failures: int
    """Since it last got any further."""


class LeasedDeliveries:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def take(self, hold: float, busy: Collection[UUID], only: UUID | None) -> list[LeasedDelivery]:
        """One for each destination that is not `busy`. `only` is an evaluation or a destination."""
        rows = await self._database.all(
            f"""UPDATE outbox SET holder = gen_random_uuid(), {_DUE} WHERE id = ANY (ARRAY(
                    SELECT due.id FROM destinations, LATERAL (
                        SELECT id FROM outbox
                        WHERE destination_id = destinations.id AND outcome IS NULL AND due_at <= now()
                            AND coalesce(:only, subject) IN (subject, destination_id)
                        ORDER BY due_at, id LIMIT 1 FOR UPDATE SKIP LOCKED) AS due
                    WHERE enabled AND rests_until <= now() AND destinations.id <> ALL (CAST(:busy AS uuid[]))))
                RETURNING id, holder, destination_id, subject AS evaluation_id, progress, failures""",
            seconds=hold,
            busy=list(busy),
            only=only,
        )
        return [LeasedDelivery(**dict(row)) for row in rows]

    async def any_untried(self, only: UUID) -> bool:
        """Whether one that has not failed yet is being sent, or can be."""
        return bool(
            await self._database.all(
                """SELECT outbox.id FROM outbox JOIN destinations ON destinations.id = destination_id
                   WHERE :only IN (subject, destination_id) AND outcome IS NULL AND failures = 0
                       AND (holder IS NOT NULL OR enabled AND rests_until <= now()) LIMIT 1""",
                only=only,
            )
        )

    async def renew(self, leased: LeasedDelivery, hold: float) -> None:
        await self._update(leased, _DUE, seconds=hold)

    async def release(self, leased: LeasedDelivery) -> None:
        await self._update(leased, "holder = NULL, due_at = now()")

    async def advance(self, leased: LeasedDelivery, progress: object, receipt: Receipt | None) -> None:
        """Backing off starts anew, or a long evaluation would use up its tries on a host that fails now and then."""
        changes = "progress = CAST(:progress AS json), receipt = CAST(:receipt AS json), failures = 0"
        await self._update(leased, changes, progress=as_json(progress), receipt=as_json(receipt))
        leased.failures = 0

    async def postpone(self, leased: LeasedDelivery, delay: float, error: str) -> None:
        await self._update(leased, f"{_TRIED}, {_DUE}, failures = failures + 1", seconds=delay, error=error)

    async def end(self, leased: LeasedDelivery, error: str | None) -> None:
        outcome = DeliveryState.DELIVERED if error is None else DeliveryState.FAILED
        await self._update(leased, f"{_TRIED}, outcome = :outcome", outcome=outcome, error=error)

    async def _update(self, leased: LeasedDelivery, changes: str, **parameters: object) -> None:
        if not await self._database.all(
            f"UPDATE outbox SET {changes} WHERE id = :id AND holder = :holder RETURNING id",
            id=leased.id,
            holder=leased.holder,
            **parameters,
        ):
            raise DeliveryLeaseLostError
