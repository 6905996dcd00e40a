"""Destinations and deliveries. No route contacts a destination, or returns the whole of its URL."""

from typing import Annotated
from uuid import UUID

from fastapi import Path, Query
from pydantic import BaseModel, ConfigDict, Field

from trialyard.api.context import Ctx, Cursor, Limit, guarded_router, require_scope
from trialyard.domain.destinations import (
    DESTINATION_NAME,
    Delivery,
    DeliveryKind,
    DeliveryState,
    Destination,
    DestinationChange,
    DestinationWithSecret,
    NewDestination,
    Replayed,
    Rotation,
    new_secret,
)
from trialyard.domain.resources import Page, Scope

router = guarded_router("deliveries")

_ADMIN = [require_scope(Scope.ADMIN)]
_Name = Annotated[str, Path(pattern=DESTINATION_NAME)]
_AnyName = Annotated[str | None, Query(pattern=DESTINATION_NAME)]
_Id = Annotated[int, Path(ge=0, lt=2**63)]


class NewDelivery(BaseModel):
    """A request to send one evaluation to one destination."""

    model_config = ConfigDict(extra="forbid")

    destination: str = Field(pattern=DESTINATION_NAME)
    evaluation_id: UUID


@router.post("/destinations", status_code=201, dependencies=_ADMIN)
async def add_destination(body: NewDestination, context: Ctx) -> DestinationWithSecret:
    """Register a destination. It gets the evaluations that become final from now on."""
    made = new_secret() if body.kind == "webhook" and body.secret is None else None
    destination = await context.store.deliveries.destinations.add(body, body.secret or made or "")
    return DestinationWithSecret(**dict(destination), secret=made)


@router.get("/destinations", dependencies=_ADMIN)
async def list_destinations(context: Ctx, limit: Limit = 100, cursor: _AnyName = None) -> Page[Destination]:
    return await context.store.deliveries.destinations.page(cursor or "", limit)


@router.get("/destinations/{name}", dependencies=_ADMIN)
async def get_destination(name: _Name, context: Ctx) -> Destination:
    return await context.store.deliveries.destinations.get(name)


@router.patch("/destinations/{name}", dependencies=_ADMIN)
async def change_destination(name: _Name, body: DestinationChange, context: Ctx) -> Destination:
    """Change a destination. While it is disabled it gets no new deliveries, and those that it has wait."""
    return await context.store.deliveries.destinations.change(name, body)


@router.delete("/destinations/{name}", status_code=204, dependencies=_ADMIN)
async def delete_destination(name: _Name, context: Ctx) -> None:
    """Delete a destination and its deliveries."""
    await context.store.deliveries.destinations.delete(name)


@router.post("/destinations/{name}/rotate", dependencies=_ADMIN)
async def rotate_secret(name: _Name, context: Ctx, body: Rotation | None = None) -> DestinationWithSecret:
    """Give a webhook a new signing secret."""
    rotation = body or Rotation()
    secret = rotation.secret or new_secret()
    destination = await context.store.deliveries.destinations.rotate(name, secret, rotation.overlap_sec)
    return DestinationWithSecret(**dict(destination), secret=None if rotation.secret else secret)


@router.post("/destinations/{name}/replay", dependencies=_ADMIN)
async def replay_failed(name: _Name, context: Ctx) -> Replayed:
    """Try all of a destination's `failed` deliveries again."""
    return Replayed(replayed=await context.store.deliveries.replay_failed(name))


@router.get("/deliveries")
async def list_deliveries(
    context: Ctx,
    state: DeliveryState | None = None,
    kind: DeliveryKind | None = None,
    destination: _AnyName = None,
    evaluation_id: UUID | None = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[Delivery]:
    """List deliveries, newest first. A trace is listed only until the collector has it."""
    return await context.store.deliveries.page(
        cursor, limit, state=state, kind=kind, destination=destination, evaluation_id=evaluation_id
    )


@router.post("/deliveries", status_code=202, dependencies=_ADMIN)
async def send_evaluation(body: NewDelivery, context: Ctx) -> Delivery:
    """Send a final evaluation, whatever the destination's filters say. Sending it again replays the delivery."""
    return await context.store.deliveries.send(body.destination, body.evaluation_id)


@router.get("/deliveries/{delivery_id}")
async def get_delivery(delivery_id: _Id, context: Ctx) -> Delivery:
    return await context.store.deliveries.get(delivery_id)


@router.post("/deliveries/{delivery_id}/replay", dependencies=_ADMIN)
async def replay_delivery(delivery_id: _Id, context: Ctx) -> Delivery:
    """Try a delivery again now. It continues from where it stopped."""
    return await context.store.deliveries.replay(delivery_id)


@router.delete("/deliveries/{delivery_id}", status_code=204, dependencies=_ADMIN)
async def discard_delivery(delivery_id: _Id, context: Ctx) -> None:
    await context.store.deliveries.discard(delivery_id)
