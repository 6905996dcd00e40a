"""Writes a backup of an installation that may be running.

A blob is stored before any row points to it, and none is deleted while the maintenance lock is held. So the blobs
that are listed after the snapshot include all that the snapshot needs.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import anyio

from trialyard import __version__
from trialyard.domain.errors import InvalidError, NotFoundError, SetupError
from trialyard.formats.backup import BLOBS, HOME, BackupWriter, Manifest, Summary, is_safe, write_backup
from trialyard.settings import Settings
from trialyard.store.access import rekeying
from trialyard.store.access.vault import Vault
from trialyard.store.backups import home_files, missing_blobs, tables
from trialyard.store.blobs import Blobs
from trialyard.store.home import sync
from trialyard.store.postgres import notifier, schema
from trialyard.store.postgres.database import LONG, Session
from trialyard.store.postgres.locks import maintenance
from trialyard.store.store import open_database, require_installation

_AHEAD = 16


async def save(settings: Settings, path: Path, warn: Callable[[str], None]) -> Manifest:
    """It does not migrate, so a new release can back a home up before it touches it."""
    require_installation(settings)
    blobs = Blobs(settings)
    if blobs.folder and blobs.folder in (await anyio.Path(path).resolve()).parents:
        raise InvalidError(f"{path} is inside the blob store, so each backup would hold the ones before it")
    async with open_database(settings) as database:
        with write_backup(path) as backup:
            async with maintenance(database, LONG, shared=True) as session:
                manifest = await _write(backup, session, blobs, settings, warn)
        with suppress(OSError):
            sync(path.parent)
        async with database.session() as session:
            await session.notify(notifier.REMOVE)
    return manifest


async def _write(
    backup: BackupWriter, session: Session, blobs: Blobs, settings: Settings, warn: Callable[[str], None]
) -> Manifest:
    if (revision := await schema.usable_revision(session)) is None:
        raise SetupError("The database has no Trialyard tables, so there is nothing to back up")
    vault = Vault(settings)
    # On both sides of the snapshot, because a rotation may come between.
    earlier_keys = vault.existing_keys
    await session.connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY")
    taken_at = (await session.one("SELECT now()")).now
    keys = list({key.id: key for key in (*vault.existing_keys, *earlier_keys)}.values())
    sizes = await blobs.sizes()
    lacks = await rekeying.unreadable(session, keys) + await missing_blobs.missing_blobs(session, sizes, blobs.location)

    for name, content in home_files.gather(settings, keys, warn).items():
        with backup.entry(HOME + name) as write:
            write(content)
    summary = Summary(
        id=uuid4(),
        release=__version__,
        revision=revision,
        taken_at=taken_at,
        tables=await tables.dump(session, backup),
        sequences={name: last for name, last in (await tables.sequences(session)).items() if last is not None},
        lacks=lacks,
    )
    # An open snapshot keeps Postgres from vacuuming the queue, and the blobs can take hours.
    await session.connection.execute("COMMIT")

    for key in [key for key in sizes if not is_safe(key)]:
        warn(f"{key!r} in the blob store is not Trialyard's, and is left out")
        del sizes[key]
    listed, source = sorted(sizes.items()), Blobs(settings, patient=True)
    for start in range(0, len(listed), _AHEAD):
        await _copy(backup, {key: source.read(key, 0, size) for key, size in listed[start : start + _AHEAD]})
    # Fails if the connection has been lost, and with it the lock.
    await session.all("SELECT")
    return backup.finish(summary)


async def _copy(backup: BackupWriter, readers: dict[str, AsyncIterator[bytes]]) -> None:
    """Their first chunks are fetched at once, which is all of most. One that has gone was nobody's."""
    firsts: dict[str, bytes] = {}

    async def begin(key: str) -> None:
        with suppress(NotFoundError):
            firsts[key] = await anext(readers[key], b"")

    async with anyio.create_task_group() as group:
        for key in readers:
            group.start_soon(begin, key)
    for key in sorted(firsts):
        with suppress(NotFoundError), backup.entry(BLOBS + key) as write:
            write(firsts[key])
            async for chunk in readers[key]:
                write(chunk)
