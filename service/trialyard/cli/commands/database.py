"""`trialyard migrate`, `trialyard backup` and `trialyard restore`."""

from pathlib import Path
from typing import Annotated

import anyio
from typer import Argument, Option

from trialyard.cli.process import GATE_FAILED, with_settings
from trialyard.cli.terminal import eprint, printable
from trialyard.domain.values import now, plural
from trialyard.formats.backup import BLOBS, Manifest, read_backup
from trialyard.settings import MIB, Settings
from trialyard.shipped import known_revisions
from trialyard.store.postgres import schema
from trialyard.store.store import open_database


@with_settings
async def migrate(
    settings: Settings,
    wait_sec: Annotated[int, Option(min=0, help="Keep trying for a lock for this many seconds.")] = 600,
) -> None:
    """Create or upgrade the database's tables."""
    async with open_database(settings) as database:
        before = await schema.migrate(database, wait_sec)
    latest = known_revisions()[-1]
    if before and before > latest:
        print(f"The database has the newer schema {before}, which this Trialyard ({latest}) can use")
    else:
        print(f"The database {'is already at' if before == latest else 'is now at'} schema {latest}")


@with_settings
async def backup(
    settings: Settings, path: Annotated[str, Argument(help="A new file, or a folder to put it in.")]
) -> int:
    """Write the database, blobs, keys and settings to one file. Daemons can keep running meanwhile."""
    from trialyard.store.backups.saving import save

    file = Path(path)
    if path.endswith("/") or await anyio.Path(file).is_dir():
        file /= f"trialyard-{now():%Y%m%dT%H%M%SZ}.zip"
    manifest = await save(settings, file, _warn)
    code = _report_gaps(manifest)
    eprint(f"Saved {_contents(manifest)}. The file is not encrypted and can hold keys, so keep it private:")
    print(printable(str(file)))
    return code


@with_settings
async def restore(
    settings: Settings,
    path: Annotated[Path, Argument(help="A file that `trialyard backup` wrote.")],
    take_over: Annotated[
        bool,
        Option("--take-over", help="Keep the original's sandboxes and destinations. It must have stopped for good."),
    ] = False,
    paused: Annotated[bool, Option("--paused", help="Pause unfinished jobs, and disable destinations.")] = False,
    check: Annotated[bool, Option("--check", help="Only verify the file.")] = False,
) -> int:
    """Restore a backup into a new home, or into an empty database_url and blob_url."""
    from trialyard.store.backups.restoring import Restore, verify

    with read_backup(path) as backup:
        if check:
            await verify(backup)
            code = _report_gaps(backup.manifest)
            eprint(f"{path} is {'undamaged, but has gaps' if code else 'whole'}: {_contents(backup.manifest)}")
            return code
        after = await Restore(backup, settings, _warn, take_over, paused).run()
    role = "in place of the original" if take_over else "as an installation of its own"
    eprint(f"Restored {_contents(backup.manifest)}, {role}")
    events = "Held back" if after.deliveries_held else "To be sent, perhaps a second time"
    notes = {
        "Ended, at no cost to max_attempts": (after.attempts_ended, "running attempt"),
        "Left for a worker on the same engine to adopt": (after.attempts_to_adopt, "running attempt"),
        "Paused" if paused else "To go on under `trialyard serve`": (after.open_jobs, "unfinished job"),
        "Disabled until `trialyard destinations enable`": (after.destinations_disabled, "destination"),
        events: (after.deliveries, "waiting event"),
    }
    for what, (count, noun) in notes.items():
        if count:
            eprint(f"{what}: {plural(count, noun)}")
    if take_over:
        eprint("Do not run the original again: the two would remove each other's sandboxes")
    return _report_gaps(backup.manifest)


def _report_gaps(manifest: Manifest) -> int:
    """Warn of what a backup lacks, and return an exit code by which a script can tell."""
    for gap in manifest.lacks:
        _warn(f"the backup lacks {gap}")
    return GATE_FAILED if manifest.lacks else 0


def _warn(message: str) -> None:
    eprint(f"warning: {message}")


def _contents(manifest: Manifest) -> str:
    rows = plural(sum(table.rows for table in manifest.tables.values()), "row")
    size = sum(entry.size for entry in manifest.entries.values()) / MIB
    when = f"{manifest.taken_at.astimezone():%Y-%m-%d %H:%M:%S}"
    return f"{rows} and {plural(len(manifest.under(BLOBS)), 'blob')} ({size:,.1f} MiB) of {when}"
