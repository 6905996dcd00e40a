"""`trialyard deliveries`."""

from collections.abc import Mapping
from uuid import UUID

from trialyard.cli.client import Client, connect
from trialyard.cli.operations.destinations import path_of
from trialyard.cli.terminal import print_table, tell
from trialyard.domain.deliveries import Delivery, Replayed
from trialyard.domain.destinations import Destination
from trialyard.domain.resources import Page
from trialyard.domain.values import plural
from trialyard.settings import Settings


async def list_newest(settings: Settings, query: Mapping[str, object], *, as_json: bool) -> None:
    params = {name: str(value) for name, value in query.items() if value is not None}
    async with connect(settings) as client:
        page = await client.call(Page[Delivery], "GET", "deliveries", params=params)
    if as_json:
        print(page.model_dump_json(indent=2))
        return
    rows = [
        (
            each.id,
            each.destination or f"({each.kind} {each.position})",
            each.evaluation_id,
            each.state,
            each.tries,
            f"{each.next_try_at.astimezone():%Y-%m-%d %H:%M:%S}" if each.next_try_at else "",
            each.last_error or "",
        )
        for each in page.items
    ]
    headings = ("Delivery", "Destination", "Evaluation", "State", "Tries", "Next try", "Last error")
    print_table(headings, rows, numbers=("Delivery", "Tries"))
    if page.next:
        tell("There are older ones; raise --limit, or filter")


async def send(settings: Settings, evaluation_id: UUID, destination: str) -> None:
    body = {"destination": destination, "evaluation_id": str(evaluation_id)}
    async with connect(settings) as client:
        await _see_off(client, await client.call(Delivery, "POST", "deliveries", json=body))


async def replay(settings: Settings, delivery_id: int) -> None:
    async with connect(settings) as client:
        await _see_off(client, await client.call(Delivery, "POST", f"deliveries/{delivery_id}/replay"))


async def _see_off(client: Client, delivery: Delivery) -> None:
    tell(f"Delivery {delivery.id} is on its way")
    if client.daemon:
        await client.daemon.deliver(delivery.evaluation_id)


async def replay_failed(settings: Settings, name: str) -> None:
    async with connect(settings) as client:
        answer = await client.call(Replayed, "POST", f"{path_of(name)}/replay")
        tell(f"{plural(answer.replayed, 'evaluation')} that had failed will be sent to {name} again")
        if client.daemon:
            await client.daemon.deliver((await client.call(Destination, "GET", path_of(name))).id)


async def discard(settings: Settings, delivery_id: int) -> None:
    async with connect(settings) as client, client.request("DELETE", f"deliveries/{delivery_id}"):
        tell(f"Delivery {delivery_id} is discarded")
