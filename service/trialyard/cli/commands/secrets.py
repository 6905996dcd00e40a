"""`trialyard secrets`."""

import getpass
import sys
from typing import Annotated

import typer
from typer import Argument, Option

from trialyard.cli.connection import CommandClient, with_client
from trialyard.cli.flags import Json
from trialyard.cli.terminal import eprint, format_time, print_json, print_table
from trialyard.domain.text import decode_chunks

app = typer.Typer()

_Name = Annotated[str, Argument(help="The secret's name.")]


@app.command("set")
def set_secret(
    name: _Name,
    exposable: Annotated[bool, Option("--exposable", help="Let any job put it into a sandbox.")] = False,
) -> None:
    """Store a secret. Its value is read from the terminal or stdin, since others can read a command line."""
    if sys.stdin.isatty():
        _store(name, getpass.getpass("Value: "), exposable=exposable)
        return
    try:
        value = "".join(decode_chunks([sys.stdin.buffer.read()]))
    except UnicodeDecodeError:
        raise typer.BadParameter("the value must be text in UTF-8") from None
    _store(name, value.rstrip("\r\n"), exposable=exposable)


@with_client
async def _store(client: CommandClient, name: str, value: str, *, exposable: bool) -> None:
    secret = await client.put_secret(name, value, exposable=exposable)
    eprint(f"The secret {secret.name} is stored")


@app.command("list")
@with_client
async def list_secrets(client: CommandClient, as_json: Json = False) -> None:
    """List the secrets, without their values."""
    secrets = [secret async for secret in client.secrets()]
    if as_json:
        print_json(secrets)
        return
    rows = [(each.name, "yes" if each.exposable else "no", format_time(each.updated_at)) for each in secrets]
    print_table(("Secret", "Exposable", "Updated"), rows)


@app.command()
@with_client
async def delete(client: CommandClient, name: _Name) -> None:
    """Delete a secret. Jobs that have already been accepted keep their copy."""
    await client.delete_secret(name)
    eprint(f"The secret {name} is deleted")
