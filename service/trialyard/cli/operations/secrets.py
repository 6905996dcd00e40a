"""`trialyard secrets`."""

import getpass
import sys

from trialyard.cli.client import connect
from trialyard.cli.terminal import print_table, tell
from trialyard.domain.resources import Page, Secret
from trialyard.settings import Settings


def read_value() -> str:
    """Never from a flag: a command line can be read by everyone on the machine."""
    if sys.stdin.isatty():
        return getpass.getpass("Value: ")
    return sys.stdin.buffer.read().decode("utf-8-sig", errors="surrogateescape").rstrip("\r\n")


async def set_secret(settings: Settings, name: str, value: str, *, exposable: bool) -> None:
    async with connect(settings) as client:
        secret = await client.put_secret(name, value, exposable=exposable)
    tell(f"The secret {secret.name} is stored")


async def list_secrets(settings: Settings, *, as_json: bool) -> None:
    async with connect(settings) as client:
        secrets = [secret async for secret in client.secrets()]
    if as_json:
        print(Page[Secret](items=secrets, next=None).model_dump_json(indent=2))
        return
    rows = [(s.name, "yes" if s.exposable else "no", f"{s.updated_at.astimezone():%Y-%m-%d %H:%M}") for s in secrets]
    print_table(("Secret", "Exposable", "Updated"), rows)


async def delete_secret(settings: Settings, name: str) -> None:
    async with connect(settings) as client:
        await client.delete_secret(name)
    tell(f"The secret {name} is deleted")
