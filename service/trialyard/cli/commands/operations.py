"""The flags of the commands that look after an installation: agents, secrets, workers and keys."""

from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import typer
from typer import Argument, Option

from trialyard.cli.commands.flags import (
    Json,
)

agents = typer.Typer(no_args_is_help=True, help="List agents, and fetch their files for a machine with no registry.")
secrets = typer.Typer(no_args_is_help=True, help="Store, list and delete secrets.")
workers = typer.Typer(no_args_is_help=True, help="List and drain workers.")
keys = typer.Typer(no_args_is_help=True, help="Make, list, rotate and revoke API keys.")

_DAY = 24 * 3600
_WorkerId = Annotated[UUID, Argument(metavar="WORKER_ID")]


@agents.command("list")
def list_agents(as_json: Json = False) -> None:
    """List the agents. With --json, their options too."""
    from trialyard.cli import process
    from trialyard.cli.operations import agents

    process.run(lambda settings, _: agents.list_agents(settings, as_json=as_json))


@agents.command("fetch")
def fetch_agent(
    name: str,
    output: Annotated[Path, Option("--output", "-o", help="The folder to name in the agent_files setting.")],
    version: Annotated[str | None, Option(help="Or latest.  [default: the profile's]")] = None,
    machine: Annotated[Literal["x86_64", "aarch64"], Option(help="The engine's processor.")] = "x86_64",
    musl: Annotated[bool, Option("--musl", help="For task images on Alpine.")] = False,
    python: Annotated[str | None, Option(metavar="X.Y", help="The proxy_image's Python.  [default: 3.13]")] = None,
) -> None:
    """Download an agent's files."""
    from trialyard.cli import process
    from trialyard.cli.operations import agents
    from trialyard.sandbox.protocol import Platform
    from trialyard.settings import PROXY_PYTHON

    platform = Platform(machine, musl, python or PROXY_PYTHON)
    process.run(lambda settings, _: agents.fetch_agent(settings, name, version, platform, output))


@secrets.command("set")
def set_secret(
    name: str,
    exposable: Annotated[bool, Option("--exposable", help="Let any job put it into a sandbox.")] = False,
) -> None:
    """Store a secret. Its value is read from the terminal or from stdin."""
    from trialyard.cli import process
    from trialyard.cli.operations import secrets

    value = secrets.read_value()
    process.run(lambda settings, _: secrets.set_secret(settings, name, value, exposable=exposable))


@secrets.command("list")
def list_secrets(as_json: Json = False) -> None:
    """List secrets, without their values."""
    from trialyard.cli import process
    from trialyard.cli.operations import secrets

    process.run(lambda settings, _: secrets.list_secrets(settings, as_json=as_json))


@secrets.command("delete")
def delete_secret(name: str) -> None:
    """Delete a secret. Jobs that have been accepted keep their copy."""
    from trialyard.cli import process
    from trialyard.cli.operations import secrets

    process.run(lambda settings, _: secrets.delete_secret(settings, name))


@workers.command("list")
def list_workers(as_json: Json = False) -> None:
    """List workers, with why any of them claims nothing."""
    from trialyard.cli import process
    from trialyard.cli.operations import workers

    process.run(lambda settings, _: workers.list_workers(settings, as_json=as_json))


@workers.command("drain")
def drain_worker(worker_id: _WorkerId) -> None:
    """Let a worker finish what it runs, and give it nothing new."""
    from trialyard.cli import process
    from trialyard.cli.operations import workers

    process.run(lambda settings, _: workers.control_worker(settings, worker_id, "drain"))


@workers.command("resume")
def resume_worker(worker_id: _WorkerId) -> None:
    """Give a drained worker trials again."""
    from trialyard.cli import process
    from trialyard.cli.operations import workers

    process.run(lambda settings, _: workers.control_worker(settings, worker_id, "resume"))


@keys.command("create")
def create_key(
    name: Annotated[str, Argument(help="Who or what will use it.")],
    scope: Annotated[Literal["read", "submit", "admin"], Option(help="Each includes the ones before.")] = "submit",
) -> None:
    """Make a key and print it. It cannot be shown again."""
    from trialyard.cli import admin, process

    process.run(lambda settings, _: admin.create_key(settings, name, scope))


@keys.command("link")
def print_link(
    scope: Annotated[Literal["read", "submit", "admin"], Option(help="Of the session that it opens.")] = "admin",
) -> None:
    """Print a link that signs one browser in to the dashboard, within 30 minutes."""
    from trialyard.cli import admin, process

    process.run(lambda settings, _: admin.print_link(settings, scope))


@keys.command("list")
def list_keys(as_json: Json = False) -> None:
    """List keys, without their values."""
    from trialyard.cli import admin, process

    process.run(lambda settings, _: admin.list_keys(settings, as_json=as_json))


@keys.command("rotate")
def rotate_key(
    key_id: Annotated[UUID, Argument(metavar="KEY_ID")],
    overlap_sec: Annotated[int, Option(min=0, max=366 * _DAY, help="How long the old one works too.")] = _DAY,
) -> None:
    """Replace a key with a new one of the same name and scope, and print it."""
    from trialyard.cli import admin, process

    process.run(lambda settings, _: admin.rotate_key(settings, key_id, overlap_sec))


@keys.command("revoke")
def revoke_key(key_id: Annotated[UUID, Argument(metavar="KEY_ID")]) -> None:
    """Revoke a key, at once."""
    from trialyard.cli import admin, process

    process.run(lambda settings, _: admin.revoke_key(settings, key_id))
