"""`trialyard backup` and `trialyard restore`."""

from pathlib import Path

import anyio

from trialyard.cli.process import GATE_FAILED
from trialyard.cli.terminal import printable, tell
from trialyard.domain.values import now, plural
from trialyard.formats.backup import BLOBS, Manifest, read_backup
from trialyard.settings import MIB, Settings


async def back_up(settings: Settings, given: str) -> int:
    from trialyard.store.backups.saving import save

    path = Path(given)
    if given.endswith("/") or await anyio.Path(path).is_dir():
        path /= f"trialyard-{now():%Y%m%dT%H%M%SZ}.zip"
    manifest = await save(settings, path, _warn)
    code = _report_gaps(manifest)
    tell(f"Saved {_contents(manifest)}. The file is not encrypted and can hold keys, so keep it private:")
    print(printable(str(path)))
    return code


async def restore(settings: Settings, path: Path, *, check: bool, take_over: bool, paused: bool) -> int:
    from trialyard.store.backups.restoring import Restore, verify

    with read_backup(path) as backup:
        if check:
            await verify(backup)
            code = _report_gaps(backup.manifest)
            tell(f"{path} is {'undamaged, but has gaps' if code else 'whole'}: {_contents(backup.manifest)}")
            return code
        after = await Restore(backup, settings, _warn, take_over, paused).run()
    role = "in place of the original" if take_over else "as an installation of its own"
    tell(f"Restored {_contents(backup.manifest)}, {role}")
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
            tell(f"{what}: {plural(count, noun)}")
    if take_over:
        tell("Do not run the original again: the two would remove each other's sandboxes")
    return _report_gaps(backup.manifest)


def _report_gaps(manifest: Manifest) -> int:
    """A backup with gaps is better than none, but a script must be able to tell."""
    for gap in manifest.lacks:
        _warn(f"the backup lacks {gap}")
    return GATE_FAILED if manifest.lacks else 0


def _warn(message: str) -> None:
    tell(f"warning: {message}")


def _contents(manifest: Manifest) -> str:
    rows = plural(sum(table.rows for table in manifest.tables.values()), "row")
    size = sum(entry.size for entry in manifest.entries.values()) / MIB
    when = f"{manifest.taken_at.astimezone():%Y-%m-%d %H:%M:%S}"
    return f"{rows} and {plural(len(manifest.under(BLOBS)), 'blob')} ({size:,.1f} MiB) of {when}"
