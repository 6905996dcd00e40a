"""The flags of the commands that back an installation up, restore it and change its secret key."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

secret_key = typer.Typer(no_args_is_help=True, help="Change the key that encrypts secrets.")


def backup(path: Annotated[str, Argument(help="A new file, or a folder to make one in.")]) -> None:
    """Write the database, blobs, keys and settings to one file. Daemons can run meanwhile."""
    from trialyard.cli import process
    from trialyard.cli.operations import backups

    process.run(lambda settings, _: backups.back_up(settings, path))


def restore(
    path: Annotated[Path, Argument(help="What `trialyard backup` wrote.")],
    take_over: Annotated[
        bool, Option("--take-over", help="The original has stopped for good: keep its sandboxes and destinations.")
    ] = False,
    paused: Annotated[bool, Option("--paused", help="Pause unfinished jobs and disable destinations.")] = False,
    check: Annotated[bool, Option("--check", help="Only verify the file.")] = False,
) -> None:
    """Restore a backup into a new home, or into an empty database_url and blob_url."""
    from trialyard.cli import process
    from trialyard.cli.operations import backups

    process.run(lambda settings, _: backups.restore(settings, path, check=check, take_over=take_over, paused=paused))


@secret_key.command("status")
def show_keys() -> None:
    """List the keys by id, with what needs each."""
    from trialyard.cli import process
    from trialyard.cli.operations import secret_key

    process.run(lambda settings, _: secret_key.show(settings))


@secret_key.command("rotate")
def rotate_key() -> None:
    """Put a new key in the home's secret.key, and encrypt everything under it."""
    from trialyard.cli import process
    from trialyard.cli.operations import secret_key

    process.run(lambda settings, _: secret_key.rotate(settings))


@secret_key.command("reencrypt")
def reencrypt() -> None:
    """Encrypt everything under the current key."""
    from trialyard.cli import process
    from trialyard.cli.operations import secret_key

    process.run(lambda settings, _: secret_key.reencrypt(settings))


@secret_key.command("retire")
def retire_keys() -> None:
    """Check that nothing needs an older key, and remove those from the home's secret.key."""
    from trialyard.cli import process
    from trialyard.cli.operations import secret_key

    process.run(lambda settings, _: secret_key.retire(settings))
