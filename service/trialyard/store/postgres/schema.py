"""Checks and upgrades the database's schema."""

from uuid import UUID

from trialyard.domain.errors import SetupError, UnavailableError
from trialyard.shipped import known_revisions
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import LONG, Database, Session
from trialyard.store.postgres.locks import maintenance

# A table that is there from the start of a restore to its end.
RESTORING = "unfinished_restore"
IN_SCHEMA = "(SELECT oid FROM pg_namespace WHERE nspname = current_schema())"
_WATCH_SECONDS = 60


async def has_table(session: Session, name: str) -> bool:
    return bool((await session.one("SELECT to_regclass(:name) IS NOT NULL AS found", name=name)).found)


async def stored_revision(session: Session) -> str | None:
    row = await has_table(session, "alembic_version") and await session.first("SELECT version_num FROM alembic_version")
    return str(row.version_num) if row else None


async def usable_revision(session: Session) -> str | None:
    """Raises unless it is one of this release's, or a newer one that says that this release can use it."""
    if await has_table(session, RESTORING):
        raise SetupError("A restore into this database has not finished. If it was cut short, run it again.")
    found, own = await stored_revision(session), known_revisions()[-1]
    if found is None or found in known_revisions():
        return found
    marker = await has_table(session, "revisions") and await session.first(
        "SELECT max(usable_from) AS oldest FROM revisions HAVING bool_or(revision = :found)", found=found
    )
    if not marker or marker.oldest > own:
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


async def migrate(database: Database, patience: float = LONG) -> str | None:
    """Returns the revision that it started from. Safe to run from several processes at once."""
    if not _is_behind(found := await current_revision(database)):
        return found
    # Imported late: Alembic and SQLAlchemy take longer to load than most commands to run.
    from trialyard.store.postgres.upgrade import upgrade

    async with maintenance(database, patience) as session:
        if _is_behind(found := await usable_revision(session)):
            await upgrade(database, found, known_revisions()[-1], patience)
    return found


async def installation_id(database: Database) -> UUID:
    async with database.session() as session:
        installation: UUID = (await session.one("SELECT id FROM installation")).id
    return installation


async def server_version(database: Database) -> str:
    (row,) = await database.all("SHOW server_version")
    return str(row.server_version).split()[0]


async def columns_by_table(session: Session) -> dict[str, list[str]]:
    """But for generated columns, and for the tables of extensions."""
    rows = await session.all(
        f"""SELECT relname::text AS name, ARRAY(
                SELECT attname::text FROM pg_attribute
                WHERE attrelid = pg_class.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
                ORDER BY attnum) AS columns
            FROM pg_class WHERE relkind = 'r' AND relnamespace = {IN_SCHEMA}
                AND NOT EXISTS (SELECT FROM pg_depend WHERE objid = pg_class.oid AND deptype = 'e')
            ORDER BY relname"""
    )
    return {row.name: row.columns for row in rows}
