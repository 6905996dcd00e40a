"""Restores a backup into whatever database, blob store and home the settings name, if they are empty.

A marker table is there from the first write to the last, and no other command accepts a database that has it. A
restore that fails takes back what it wrote; one that is killed can be run again.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from uuid import uuid4

import anyio
from sqlalchemy import and_, delete, func, select, true, update

from trialyard.domain.errors import ConflictError, SetupError, TrialyardError
from trialyard.formats.backup import BLOBS, BackupReader
from trialyard.settings import Settings
from trialyard.shipped import known_revisions
from trialyard.store.backups import home_files, tables
from trialyard.store.blobs import Blobs
from trialyard.store.home import MOVED_FILE, write_private
from trialyard.store.postgres.database import LONG, Database, DbSession
from trialyard.store.postgres.embedded.cluster import cluster_is_in_use, discard_cluster, has_cluster
from trialyard.store.postgres.schema import RESTORING, columns_by_table, maintenance
from trialyard.store.postgres.sql import count_of
from trialyard.store.postgres.upgrade import upgrade
from trialyard.store.queue.attempts import abandon
from trialyard.store.store import open_database
from trialyard.store.tables import (
    AttemptRow,
    DestinationRow,
    InstallationRow,
    JobRow,
    OutboxRow,
    SessionRow,
    TableRow,
    TrialRow,
    WorkerRow,
)

_LOCK_SECONDS = 10
_UPLOADS = 8
_UPLOAD_SECONDS = 3600
_MOVED = b"This home's database has moved to an outside Postgres. While this file is here, no embedded one is opened.\n"


@dataclass(frozen=True)
class PostRestore:
    """What a restore changed about work that was under way, and what is left of it."""

    attempts_ended: int
    attempts_to_adopt: int
    open_jobs: int
    destinations_disabled: int
    deliveries: int
    deliveries_held: bool


async def _reset_live_state(session: DbSession, taken_at: datetime, *, take_over: bool, paused: bool) -> PostRestore:
    """Make a restored database forget what was true only of the processes that used the original."""
    await session.connection.execute("BEGIN")
    await session.execute(delete(WorkerRow))
    await session.execute(delete(SessionRow))
    await session.execute(update(OutboxRow).where(OutboxRow.holder.is_not(None)).values(holder=None, due_at=func.now()))
    if not take_over:
        # With an id of its own, a copy's workers can neither adopt nor sweep the original's sandboxes.
        await session.execute(update(InstallationRow).values(id=uuid4()))
    running, unfinished, now = AttemptRow.finished_at.is_(None), JobRow.finished_at.is_(None), func.now()
    # A worker went on with these after the snapshot, so their sandboxes are no longer what their records say.
    went_on = and_(AttemptRow.lease_ended_by.is_(None), AttemptRow.lease_expires_at > taken_at)
    stale = await session.scalars(select(AttemptRow).where(running, went_on if take_over else true()))
    reason = "the installation was restored from a backup that was made while this attempt ran"
    for attempt in stale:
        trial = update(TrialRow).where(TrialRow.id == attempt.trial_id)
        await session.execute(trial.values(free_attempts=TrialRow.free_attempts + 1))
        await abandon(session, attempt, reason, 0)
    if paused:
        await session.execute(update(JobRow).where(unfinished).values(state="paused"))
    # A copy would send the original's events again, and file its own results under the original's evaluation ids.
    hold = paused or not take_over
    disabling = update(DestinationRow).values(enabled=False, disabled_reason="restored from a backup")
    disabled = await session.count_changed(disabling.filter_by(enabled=True).values(updated_at=now)) if hold else 0
    waiting = count_of(OutboxRow, OutboxRow.destination_id.is_not(None), OutboxRow.outcome.is_(None))
    left = select(count_of(AttemptRow, running), count_of(JobRow, unfinished), waiting)
    attempts, jobs, deliveries = await session.one(left)
    await session.connection.execute("COMMIT")
    return PostRestore(len(stale), attempts, jobs, disabled, deliveries, hold)


async def verify(backup: BackupReader) -> None:
    """Read a whole backup, and raise if it is damaged or from a newer release."""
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
    """One run of a restore. It keeps track of what it has written, to undo it on a failure."""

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

    async def _under_lock(self, database: Database, lock: DbSession) -> PostRestore:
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
            target = Blobs(self.settings, retry_longer=True)
            async with anyio.create_task_group() as group:
                for _ in range(_UPLOADS):
                    group.start_soon(self._write_blobs, target, wanted)
            for path, content in files.items():
                self._files_written.append(path)
                write_private(path, content, replace=False)
        except BaseException:
            with anyio.move_on_after(LONG, shield=True):
                await self._undo(lock, blobs, keep_marker=resumed)
            raise
        with anyio.CancelScope(shield=True):
            await tables.drop(lock, [RESTORING])
        return changes

    async def _require_no_tables(self, session: DbSession) -> bool:
        """Raise unless the database is empty. Returns whether an earlier restore of this backup was cut short."""
        manifest, found = self.backup.manifest, set(await columns_by_table(session))
        self._keep_cluster = bool(found)
        where = "The database" if self.settings.database_url else f"The database in {self.settings.home}"
        if resumed := RESTORING in found:
            (begun,) = await session.fetch(f"SELECT id, take_over FROM {RESTORING}")
            if begun.id != manifest.id:
                raise ConflictError(f"{where} holds a part of another backup. Restore that one, or start afresh.")
            # The blobs that are there may be the original's, which a copy must not share.
            if begun.take_over and not self.take_over:
                raise ConflictError(f"{where} holds a restore that began with --take-over. Add that, or start afresh.")
            # It may have got as far as migrating the backup, which adds tables.
            await tables.drop(session, {*manifest.tables, *TableRow.metadata.tables, *tables.BOOKKEEPING} - {RESTORING})
            found = set(await columns_by_table(session)) - {RESTORING}
        if found:
            what = "an installation" if "installation" in found else f"the table {min(found)}"
            raise ConflictError(
                f"{where} holds {what}, and a restore overwrites nothing. It needs a new home, or an empty database "
                "that `trialyard migrate` has not been run on."
            )
        return resumed

    async def _blobs_to_write(self, blobs: Blobs, *, resumed: bool) -> Iterator[str]:
        """List the blobs to write. Raises if the store has others: two installations would delete each other's."""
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
            return await _reset_live_state(session, manifest.taken_at, take_over=self.take_over, paused=self.paused)

    async def _write_blobs(self, blobs: Blobs, keys: Iterator[str]) -> None:
        for key in keys:
            await anyio.lowlevel.checkpoint()
            self._blobs_written.append(key)
            # A write that was abandoned could land after it has been taken back.
            with anyio.move_on_after(_UPLOAD_SECONDS, shield=True) as writing, self.backup.open(BLOBS + key) as content:
                await blobs.put(key, content)
            if writing.cancelled_caught:
                raise SetupError(f"The blob store did not take {key} in an hour")

    async def _undo(self, lock: DbSession, blobs: Blobs, *, keep_marker: bool) -> None:
        """Remove what was written. The marker goes last, and stays for as long as anything else does."""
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
