"""The part of the outbox that users see: evaluations on their way to destinations, and traces.

A destination has one row for each evaluation. The row stays once it has ended, so sending again files nothing twice.
"""

from datetime import datetime
from uuid import UUID

from trialyard.domain.deliveries import FORWARDED, UNPINNED, Delivery, DeliveryState
from trialyard.domain.errors import ConflictError, NotFoundError
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.resources import Page
from trialyard.store.access.vault import Vault
from trialyard.store.outbox.destinations import Destinations, find_destination
from trialyard.store.outbox.leased_deliveries import LeasedDeliveries
from trialyard.store.outbox.pending import TRACE, TRACE_REPLAYED
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import LONG, Database, Record, Session, page

STATE = "coalesce(outcome, CASE WHEN failures > 0 THEN 'retrying' ELSE 'waiting' END)"
_SHOWN = f"(destination_id IS NOT NULL OR outbox.kind = '{TRACE}')"
_SELECT = f"""SELECT outbox.id, outbox.kind, name AS destination, subject AS evaluation_id, position, {STATE} AS state,
        greatest(tries, failures) AS tries, last_error, tried_at AS last_try_at, receipt, outbox.created_at,
        CASE WHEN outcome IS NULL AND enabled IS NOT FALSE THEN greatest(due_at, rests_until) END AS next_try_at
    FROM outbox LEFT JOIN destinations ON destinations.id = destination_id WHERE {_SHOWN}"""
# As conditions that an index can answer, since the rows that have been delivered pile up.
_IN_STATE = {
    DeliveryState.WAITING: "outcome IS NULL AND failures = 0",
    DeliveryState.RETRYING: "outcome IS NULL AND failures > 0",
    DeliveryState.FAILED: "outcome = 'failed'",
    DeliveryState.DELIVERED: "outcome = 'delivered'",
}
# One that is being sent is left to its sender.
_AFRESH = "outcome = NULL, failures = 0, due_at = CASE WHEN outbox.holder IS NULL THEN now() ELSE outbox.due_at END"


class Deliveries:
    def __init__(self, database: Database, vault: Vault) -> None:
        self._database = database
        self.destinations = Destinations(database, vault)
        self.leases = LeasedDeliveries(database)

    async def get(self, delivery_id: int) -> Delivery:
        async with self._database.session() as session:
            return await _get(session, delivery_id)

    async def page(
        self,
        before: int | None,
        limit: int,
        *,
        state: DeliveryState | None = None,
        kind: str | None = None,
        destination: str | None = None,
        evaluation_id: UUID | None = None,
    ) -> Page[Delivery]:
        """Newest first."""
        conditions = {
            "outbox.id < CAST(:before AS bigint)": before is not None,
            _IN_STATE[state] if state else "": state,
            "outbox.kind = :kind": kind,
            "destination_id = :destination": destination,
            "subject = :evaluation": evaluation_id,
        }
        where = "".join(f" AND {condition}" for condition, wanted in conditions.items() if wanted)
        async with self._database.session() as session:
            rows = await session.all(
                f"{_SELECT}{where} ORDER BY outbox.id DESC LIMIT :limit",
                before=before,
                kind=kind,
                destination=(await find_destination(session, destination)).id if destination else None,
                evaluation=evaluation_id,
                limit=limit + 1,
            )
        return page([Delivery(**dict(row)) for row in rows], [row.id for row in rows], limit)

    async def send(self, name: str, evaluation_id: UUID) -> Delivery:
        """Whatever the destination's filters say. If it has been sent there before, this is a replay."""
        async with self._database.transaction() as session:
            destination = await _wake(session, name)
            evaluation = await session.first(
                "SELECT finished_at, version_id FROM evaluations WHERE id = :id FOR KEY SHARE", id=evaluation_id
            )
            if evaluation is None:
                raise NotFoundError(f"There is no evaluation {evaluation_id}")
            if evaluation.finished_at is None:
                raise ConflictError("The evaluation is still running; only a final one can be sent")
            if destination.kind == "gateway" and evaluation.version_id is None:
                raise ConflictError(UNPINNED)
            row = await session.one(
                f"""INSERT INTO outbox (kind, destination_id, subject) VALUES (:kind, :destination, :evaluation)
                    ON CONFLICT (destination_id, subject) WHERE destination_id IS NOT NULL DO UPDATE SET {_AFRESH}
                    RETURNING id""",
                kind=destination.kind,
                destination=destination.id,
                evaluation=evaluation_id,
            )
            return await _get(session, row.id)

    async def replay(self, delivery_id: int) -> Delivery:
        async with self._database.transaction() as session:
            if name := (await _get(session, delivery_id)).destination:
                await _wake(session, name)
            await session.all(f"UPDATE outbox SET {_AFRESH} WHERE id = :id", id=delivery_id)
            await session.notify(notifier.DELIVER if name else TRACE_REPLAYED)
            return await _get(session, delivery_id)

    async def replay_failed(self, name: str) -> int:
        async with self._database.transaction() as session:
            destination = await _wake(session, name)
            rows = await session.all(
                f"UPDATE outbox SET {_AFRESH} WHERE destination_id = :id AND outcome = 'failed' RETURNING id",
                id=destination.id,
            )
            return len(rows)

    async def discard(self, delivery_id: int) -> None:
        if not await self._database.all(f"DELETE FROM outbox WHERE id = :id AND {_SHOWN} RETURNING id", id=delivery_id):
            raise NotFoundError(f"There is no delivery {delivery_id}")

    async def undelivered(self, only: UUID) -> list[Delivery]:
        """Of one evaluation, or to one destination. Traces are left out."""
        rows = await self._database.all(
            f"""{_SELECT} AND destination_id IS NOT NULL AND :only IN (subject, destination_id)
                AND outcome IS DISTINCT FROM 'delivered' ORDER BY outbox.id""",
            only=only,
        )
        return [Delivery(**dict(row)) for row in rows]

    async def times_of(self, evaluation: Evaluation) -> tuple[datetime, datetime]:
        """When its trials began and ended, which for an import is long before it was filed."""
        async with self._database.session(LONG) as session:
            row = await session.one(
                """SELECT min((info ->> 'started_at')::timestamptz) AS first,
                          max((info ->> 'finished_at')::timestamptz) AS last
                   FROM samples WHERE evaluation_id = :id""",
                id=evaluation.id,
            )
        last = row.last or evaluation.finished_at or evaluation.created_at
        return min(row.first or evaluation.created_at, last), last


async def announce(session: Session, evaluation_id: UUID) -> None:
    """In the transaction that makes an evaluation final. The lock keeps a deleted destination from undoing it.

    What a Trialyard has forwarded is not forwarded again, so no circle of daemons can loop.
    """
    if await session.all(
        """INSERT INTO outbox (kind, destination_id, subject)
           SELECT kind, destinations.id, evaluations.id FROM destinations, evaluations
           WHERE evaluations.id = :id AND enabled AND state = ANY (states)
               AND (benchmarks IS NULL OR benchmark = ANY (benchmarks COLLATE "C"))
               AND NOT (kind = 'gateway' AND EXISTS (
                   SELECT FROM gateway_parts WHERE evaluation_id = :id AND starts_with(idempotency_key, :forwarded)))
           FOR KEY SHARE OF destinations RETURNING id""",
        id=evaluation_id,
        forwarded=FORWARDED,
    ):
        await session.notify(notifier.DELIVER)


async def _get(session: Session, delivery_id: int) -> Delivery:
    row = await session.first(f"{_SELECT} AND outbox.id = :id", id=delivery_id)
    if row is None:
        raise NotFoundError(f"There is no delivery {delivery_id}")
    return Delivery(**dict(row))


async def _wake(session: Session, name: str) -> Record:
    """An admin's word ends the rest that a destination has asked for."""
    destination = await find_destination(session, name, "FOR NO KEY UPDATE")
    if not destination.enabled:
        raise ConflictError(f"The destination {name!r} is disabled; enable it first")
    await session.all("UPDATE destinations SET rests_until = now() WHERE id = :id", id=destination.id)
    await session.notify(notifier.DELIVER)
    return destination
