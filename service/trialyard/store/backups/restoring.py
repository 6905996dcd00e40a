"""Restores a backup into whatever database, blob store and home the settings name, if they are empty.

A marker table is there from the first write to the last, and no other command accepts a database that has it. A
restore that fails takes back what it wrote; one that is killed can be run again.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio

from trialyard.domain.errors import ConflictError, SetupError, TrialyardError
from trialyard.formats.backup import BLOBS, BackupReader
from trialyard.settings import Settings
from trialyard.shipped import known_revisions, known_tables
from trialyard.store.backups import home_files, tables
from trialyard.store.backups.post_restore import PostRestore, settle
from trialyard.store.blobs import Blobs
from trialyard.store.home import MOVED_FILE, write_private
from trialyard.store.postgres.database import LONG, Database, Session
from trialyard.store.postgres.embedded.cluster import cluster_is_in_use, discard_cluster, has_cluster
from trialyard.store.postgres.locks import maintenance
from trialyard.store.postgres.schema import RESTORING, columns_by_table
from trialyard.store.postgres.upgrade import upgrade
from trialyard.store.store import open_database

_LOCK_SECONDS = 10
_UPLOADS = 8
_UPLOAD_SECONDS = 3600
_MOVED = b"This home's database has moved to an outside Postgres. While this file is here, no embedded one is opened.\n"


async def verify(backup: BackupReader) -> None:
    """Reads all of it."""
    manifest, own = backup.manifest, known_revisions()[-1]
    if manifest.revision not in known_revisions():
        raise backup.refusal(
            f"Trialyard {manifest.release} wrote it at schema {manifest.revision}, which is newer than this "
            f"Trialyard ({own}). Upgrade Trialyard."
        )
    home_files.unpack(backup)
    for name in manifest.entries:
        for _ in backup.chunks(name):
            await anyio.lowlevel.checkpoint()


@dataclass
class Restore:
    backup: BackupReader
    settings: Settings
    warn: Callable[[str], None]
    take_over: bool
    paused: bool
    _keep_cluster: bool = False
    _blobs_written: list[str] = field(default_factory=list)
    _files_written: list[Path] = field(default_factory=list)

    async def run(self) -> PostRestore:
        await verify(self.backup)
        home, had_cluster = self.settings.home, has_cluster(self.settings)
        had_home = home.exists()
        if self.take_over and self.settings.database_url and await cluster_is_in_use(self.settings):
            raise ConflictError(
                f"A Trialyard process still uses the database in {home}, so what it does would be lost. Stop it, "
                "make a new backup, and restore that."
            )
        try:
            async with open_database(self.settings) as database, maintenance(database, _LOCK_SECONDS) as lock:
                return await self._under_lock(database, lock)
        except BaseException as error:
            with anyio.CancelScope(shield=True), suppress(OSError):
                if not (had_cluster or self._keep_cluster or self.settings.database_url):
                    await discard_cluster(self.settings)
                if not had_home:
                    _remove_empty(home)
            if isinstance(error, OSError):
                raise SetupError(f"Cannot restore into {home}: {error}") from None
            raise

    async def _under_lock(self, database: Database, lock: Session) -> PostRestore:
        resumed = await self._require_no_tables(lock)
        files = home_files.place(home_files.unpack(self.backup), self.settings, self.warn, take_over=self.take_over)
        moved = self.settings.home / MOVED_FILE
        if self.take_over and self.settings.database_url and has_cluster(self.settings) and not moved.exists():
            files[moved] = _MOVED
        blobs = Blobs(self.settings)
        wanted = await self._blobs_to_write(blobs, resumed=resumed)
        if not resumed:
            begun = f"SELECT '{self.backup.manifest.id}'::uuid AS id, {self.take_over} AS take_over"
            await lock.connection.execute(f"CREATE TABLE {RESTORING} AS {begun}")
        try:
            changes = await self._fill_database(database)
            target = Blobs(self.settings, patient=True)
            async with anyio.create_task_group() as group:
                for _ in range(_UPLOADS):
                    group.start_soon(self._write_blobs, target, wanted)
            for path, content in files.items():
                self._files_written.append(path)
                write_private(path, content, replace=False)
        except BaseException:
            with anyio.move_on_after(LONG, shield=True):
                await self._take_back(lock, blobs, keep_marker=resumed)
            raise
        with anyio.CancelScope(shield=True):
            await tables.drop(lock, [RESTORING])
        return changes

    async def _require_no_tables(self, session: Session) -> bool:
        """Whether an earlier restore of this backup was cut short."""
        manifest, found = self.backup.manifest, set(await columns_by_table(session))
        self._keep_cluster = bool(found)
        where = "The database" if self.settings.database_url else f"The database in {self.settings.home}"
        if resumed := RESTORING in found:
            begun = await session.one(f"SELECT id, take_over FROM {RESTORING}")
            if begun.id != manifest.id:
                raise ConflictError(f"{where} holds a part of another backup. Restore that one, or start afresh.")
            # The blobs that are there may be the original's, which a copy must not share.
            if begun.take_over and not self.take_over:
                raise ConflictError(f"{where} holds a restore that began with --take-over. Add that, or start afresh.")
            # It may have got as far as migrating the backup, which adds tables.
            await tables.drop(session, {*manifest.tables, *known_tables(), *tables.BOOKKEEPING} - {RESTORING})
            found = set(await columns_by_table(session)) - {RESTORING}
        if found:
            what = "an installation" if "installation" in found else f"the table {min(found)}"
            raise ConflictError(
                f"{where} holds {what}, and a restore overwrites nothing. It needs a new home, or an empty database "
                "that `trialyard migrate` has not been run on."
            )
        return resumed

    async def _blobs_to_write(self, blobs: Blobs, *, resumed: bool) -> Iterator[str]:
        """Two installations that shared a store would delete each other's blobs."""
        wanted, held = self.backup.manifest.under(BLOBS).keys(), (await blobs.sizes()).keys()
        is_originals = not held.isdisjoint(wanted)
        if held and not (resumed and held <= wanted) and not (self.take_over and is_originals):
            hint = "; to go on with the original's blobs, add --take-over" if is_originals else ""
            raise ConflictError(f"The blob store {blobs.location} is not empty: it has {min(held)}{hint}")
        return iter(sorted(wanted - held))

    async def _fill_database(self, database: Database) -> PostRestore:
        manifest = self.backup.manifest
        await upgrade(database, None, manifest.revision, LONG)
        async with database.own_session() as session:
            for name in await tables.load(session, self.backup):
                self.warn(f"the table {name} is not Trialyard's, and is not restored")
        await upgrade(database, manifest.revision, known_revisions()[-1], LONG)
        async with database.own_session() as session:
            return await settle(session, manifest.taken_at, take_over=self.take_over, paused=self.paused)

    async def _write_blobs(self, blobs: Blobs, keys: Iterator[str]) -> None:
        for key in keys:
            await anyio.lowlevel.checkpoint()
            self._blobs_written.append(key)
            # A write that was abandoned could land after it has been taken back.
            with anyio.move_on_after(_UPLOAD_SECONDS, shield=True) as writing, self.backup.open(BLOBS + key) as content:
                await blobs.put(key, content)
            if writing.cancelled_caught:
                raise SetupError(f"The blob store did not take {key} in an hour")

    async def _take_back(self, lock: Session, blobs: Blobs, *, keep_marker: bool) -> None:
        """The marker goes last, and stays for as long as anything else does."""
        for path in self._files_written:
            with suppress(OSError):
                path.unlink()
        await tables.drop(lock, (await columns_by_table(lock)).keys() - {RESTORING})
        with suppress(TrialyardError):
            for key in (await blobs.sizes()).keys() & self._blobs_written:
                await blobs.delete(key)
        if blobs.folder:
            for top in {key.partition("/")[0] for key in self._blobs_written}:
                _remove_empty(blobs.folder / top)
        with suppress(TrialyardError):
            if not keep_marker and (await blobs.sizes()).keys().isdisjoint(self._blobs_written):
                return await tables.drop(lock, [RESTORING])
        self._keep_cluster = True
        self.warn(f"{blobs.location} may hold a part of the backup; running this restore again completes it")
        return None


def _remove_empty(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):
            Path(folder).rmdir()
