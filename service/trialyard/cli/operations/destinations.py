"""`trialyard destinations`."""

import getpass
import sys
from collections.abc import Mapping
from urllib.parse import quote

from trialyard.cli.client import connect
from trialyard.cli.terminal import print_table, tell
from trialyard.domain.destinations import Destination, DestinationWithSecret
from trialyard.domain.resources import Page
from trialyard.settings import Settings


def read_fields(flags: Mapping[str, object], *, own_secret: bool = False) -> dict[str, object]:
    """The flags that were given, and what must stay off a command line: from stdin, a line each."""
    fields = {name: value for name, value in flags.items() if value is not None}
    unseen = [name for name in ("url", "spans_url") if fields.get(name) == "-"]
    unseen += ["secret_key"] * ("public_key" in fields) + ["secret"] * own_secret
    return fields | {name: _read_line(name) for name in unseen}


def _read_line(name: str) -> str:
    if sys.stdin.isatty():
        return getpass.getpass(f"{name}: ")
    return sys.stdin.buffer.readline().decode("utf-8-sig", errors="replace").strip()


def path_of(name: str) -> str:
    # The client would take a name of dots for a step up the path.
    return "destinations/" + quote(name, safe="").replace(".", "%2E")


async def add(settings: Settings, fields: dict[str, object], *, as_json: bool) -> None:
    async with connect(settings) as client:
        destination = await client.call(DestinationWithSecret, "POST", "destinations", json=fields)
    if as_json:
        print(destination.model_dump_json(indent=2))
    else:
        _show_secret(f"The destination {destination.name} is registered", destination)


async def rotate(settings: Settings, name: str, fields: dict[str, object]) -> None:
    async with connect(settings) as client:
        destination = await client.call(DestinationWithSecret, "POST", f"{path_of(name)}/rotate", json=fields)
    _show_secret(f"The destination {name} has a new secret", destination)


def _show_secret(news: str, destination: DestinationWithSecret) -> None:
    tell(news + (". Give the receiver this, which cannot be shown again:" if destination.secret else ""))
    if destination.secret:
        print(destination.secret)


async def list_all(settings: Settings, *, as_json: bool) -> None:
    async with connect(settings) as client:
        destinations = [each async for each in client.items(Page[Destination], "destinations")]
    if as_json:
        print(Page[Destination](items=destinations, next=None).model_dump_json(indent=2))
        return
    rows = [
        (each.name, each.kind, each.address, ", ".join(each.benchmarks or ["all"]), ", ".join(each.states), _use(each))
        for each in destinations
    ]
    print_table(("Destination", "Kind", "Address", "Benchmarks", "States", "Enabled"), rows)


def _use(destination: Destination) -> str:
    return "yes" if destination.enabled else ": ".join(filter(None, ["no", destination.disabled_reason]))


async def change(settings: Settings, name: str, fields: dict[str, object]) -> None:
    async with connect(settings) as client:
        destination = await client.call(Destination, "PATCH", path_of(name), json=fields)
    state = "enabled" if destination.enabled else "disabled"
    tell(f"The destination {name} is {state if 'enabled' in fields else 'changed'}")


async def delete(settings: Settings, name: str) -> None:
    async with connect(settings) as client, client.request("DELETE", path_of(name)):
        tell(f"The destination {name} is deleted")
