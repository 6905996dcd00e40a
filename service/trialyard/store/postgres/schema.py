"""Checks and upgrades the database's schema, under a lock that a killed process cannot leave behind."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from uuid import UUID

import structlog
from sqlalchemy import Select, column, func, select, text
from tenacity import AsyncRetrying, RetryError, retry_if_not_result, stop_after_delay, wait_fixed

from trialyard.domain.errors import ConflictError, SetupError, UnavailableError
from trialyard.shipped import known_revisions
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import LONG, Database, DbSession
from trialyard.store.postgres.sql import as_text
from trialyard.store.tables import InstallationRow, RevisionRow

# A table that is there from the start of a restore to its end.
RESTORING = "unfinished_restore"
IN_SCHEMA = "(SELECT oid FROM pg_namespace WHERE nspname = current_schema())"
_WATCH_SECONDS = 60
# Alone by a migration or a restore; shared by backups, which also stops blobs from being deleted.
_MAINTENANCE = 0x7472_6961_6C79
_POLL = wait_fixed(0.1)

logger = structlog.get_logger()


@asynccontextmanager
async def maintenance(database: Database, timeout: float, *, shared: bool = False) -> AsyncIterator[DbSession]:
    """Hold the maintenance lock on a connection of its own. Raises ConflictError if it stays taken for `timeout`."""
    # By polling: a statement that waited for the lock would deadlock with an index that is built concurrently.
    statement = f"SELECT pg_try_advisory_lock{'_shared' * shared}({_MAINTENANCE})"
    poll = AsyncRetrying(retry=retry_if_not_result(bool), stop=stop_after_delay(timeout), wait=_POLL)
    async with database.own_session() as session:

        async def take() -> bool:
            return bool(await session.connection.fetchval(statement))

        if not await take():
            logger.warning("maintenance.waiting", reason="a migration, backup or restore is running")
            try:
                await poll(take)
            except RetryError:
                raise ConflictError(f"A migration, backup or restore is still running after {timeout:g} s") from None
        yield session


async def is_under_maintenance(database: Database) -> bool:
    return bool(
        await database.fetch(
            f"""SELECT FROM pg_locks JOIN pg_database ON pg_database.oid = database
                WHERE locktype = 'advisory' AND datname = current_database()
                    AND (classid::bigint << 32 | objid::bigint) = {_MAINTENANCE}"""
        )
    )


async def has_table(session: DbSession, name: str) -> bool:
    return await session.scalar(select(as_text(func.to_regclass(name)))) is not None


async def stored_revision(session: DbSession) -> str | None:
    stored: Select[str] = select(column("version_num")).select_from(text("alembic_version"))
    return await session.scalar(stored) if await has_table(session, "alembic_version") else None


async def usable_revision(session: DbSession) -> str | None:
    """Return the database's revision. Raises if it is a newer one that this release cannot use."""
    if await has_table(session, RESTORING):
        raise SetupError("A restore into this database has not finished. If it was cut short, run it again.")
    found, own = await stored_revision(session), known_revisions()[-1]
    if found is None or found in known_revisions():
        return found
    oldest = select(func.max(RevisionRow.usable_from)).having(func.bool_or(RevisionRow.revision == found))
    usable_from = await session.scalar(oldest) if await has_table(session, "revisions") else None
    if not usable_from or usable_from > own:
        raise SetupError(
            f"The database has schema {found}, which is newer than this Trialyard ({own}) can use. Upgrade Trialyard."
        )
    return found


async def current_revision(database: Database) -> str | None:
    async with database.session() as session:
        return await usable_revision(session)


def _is_behind(revision: str | None) -> bool:
    return revision is None or revision < known_revisions()[-1]


async def require_current(database: Database) -> None:
    if _is_behind(found := await current_revision(database)):
        has = f"schema {found}" if found else "no Trialyard tables"
        raise SetupError(f"The database has {has}. Run `trialyard migrate` first.")


async def watch(database: Database, notifications: notifier.Notifier) -> None:
    """Raises once a running process can no longer use the database."""
    with notifications.listen(notifier.SCHEMA) as changed:
        while True:
            await changed.wait(_WATCH_SECONDS)
            try:
                await current_revision(database)
            except UnavailableError:
                continue


async def migrate(database: Database, timeout: float = LONG) -> str | None:
    """Bring the schema up to date, and return the revision before. Safe to run from several processes at once."""
    if not _is_behind(found := await current_revision(database)):
        return found
    # Imported late: Alembic takes longer to load than most commands to run.
    from trialyard.store.postgres.upgrade import upgrade

    async with maintenance(database, timeout) as session:
        if _is_behind(found := await usable_revision(session)):
            await upgrade(database, found, known_revisions()[-1], timeout)
    return found


async def installation_id(database: Database) -> UUID:
    return (await database.one(select(InstallationRow.id)))[0]


async def server_version(database: Database) -> str:
    return str(await database.scalar(select(func.current_setting("server_version")))).split()[0]


async def columns_by_table(session: DbSession) -> dict[str, list[str]]:
    """Return the columns that the database has, without generated ones and the tables of extensions."""
    rows = await session.fetch(
        f"""SELECT relname::text AS name, ARRAY(
                SELECT attname::text FROM pg_attribute
                WHERE attrelid = pg_class.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                ORDER BY attnum) AS columns
            FROM pg_class WHERE relkind = 'r' AND relnamespace = {IN_SCHEMA}
                AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = pg_class.oid AND deptype = 'e')
            ORDER BY relname"""
    )
    return {row.name: row.columns for row in rows}
