"""Runs the migrations, beside processes that go on working. The caller holds the maintenance lock."""

import asyncio

import anyio
import asyncpg
import structlog
from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, NullPool, func, select
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.exc import DBAPIError
from sqlalchemy.ext.asyncio import create_async_engine
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_delay

from trialyard.domain.attempts.policy import backoff
from trialyard.domain.errors import SetupError
from trialyard.domain.values import plural
from trialyard.shipped import known_revisions, shipped
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import APPLICATION, BROKEN_CONNECTION, CHANNEL, Database
from trialyard.store.tables import RevisionRow


class _LockTimeoutError(Exception):
    """A migration did not get a lock in time, and was rolled back. The message says who holds it."""


# Everyone who wants a table queues behind a migration that waits for it. It is also less than Postgres takes
# to look for a deadlock, so the migration is the one that gives way.
_LOCK_TIMEOUT = "250ms"
_LOCK_NOT_GRANTED = ("55P03", "40P01")
_FIRST_PAUSE = 0.5
_DOUBLINGS = 4
_TRY_SECONDS = 3600

logger = structlog.get_logger()


async def upgrade(database: Database, found: str | None, target: str, timeout: float) -> None:
    """Apply the migrations after `found` up to `target`. Each may try to get its locks for `timeout` seconds."""
    scripts = ScriptDirectory.from_config(_config())
    pending = {
        revision: str(getattr(scripts.get_revision(revision).module, "usable_from", revision))
        for revision in known_revisions()
        if (found or "") < revision <= target
    }
    if pending:
        await _refuse_to_break(database, max(pending.values()))
    retry = AsyncRetrying(
        retry=retry_if_exception_type(_LockTimeoutError),
        stop=stop_after_delay(timeout),
        wait=lambda tried: backoff(min(tried.attempt_number, _DOUBLINGS), _FIRST_PAUSE),
        before_sleep=lambda tried: logger.warning(
            "migration.gave_way", revision=tried.args[1], reason=str(tried.outcome and tried.outcome.exception())
        ),
        reraise=True,
    )
    for revision, usable_from in pending.items():
        try:
            await retry(_migrate_once, database, revision, usable_from)
        except _LockTimeoutError as blocker:
            raise SetupError(f"Migration {revision} did not get its locks in {timeout:g} s; {blocker}") from None


async def _refuse_to_break(database: Database, usable_from: str) -> None:
    older = await database.fetch(
        """SELECT coalesce(host(client_addr), 'this machine') AS place FROM pg_stat_activity
           WHERE datname = current_database() AND starts_with(application_name, :prefix)
               AND application_name COLLATE "C" < :prefix || :oldest""",
        prefix=APPLICATION,
        oldest=usable_from,
    )
    if older:
        places = ", ".join(sorted({row.place for row in older}))
        raise SetupError(
            f"Releases from before schema {usable_from} cannot use the new schema, and have "
            f"{plural(len(older), 'connection')} open from {places}. Stop those processes, then migrate."
        )


async def _oldest_holder(database: Database) -> str:
    rows = await database.fetch(
        """SELECT pid, application_name, date_part('epoch', now() - xact_start) AS age FROM pg_stat_activity
           WHERE datname = current_database() AND pid <> pg_backend_pid()
               AND pid IN (SELECT pid FROM pg_locks WHERE locktype = 'relation' AND granted)
           ORDER BY xact_start NULLS FIRST LIMIT 1"""
    )
    if not rows:
        return "the tables are busy"
    (row,) = rows
    age = "" if row.age is None else f", open for {row.age:.0f} s"
    return f"the oldest transaction is that of Postgres process {row.pid} ({row.application_name or 'unnamed'}){age}"


async def _migrate_once(database: Database, revision: str, usable_from: str) -> None:
    # SQLAlchemy cannot clean up under anyio's repeated cancellation.
    with anyio.CancelScope(shield=True):
        driver = await database.connect()

        async def connected() -> object:
            return driver

        engine = create_async_engine("postgresql+asyncpg://", async_creator=connected, poolclass=NullPool)
        cut = asyncio.get_running_loop().call_later(_TRY_SECONDS, driver.terminate)
        try:
            await driver.execute(f"SET lock_timeout = '{_LOCK_TIMEOUT}'; SET statement_timeout = 0")
            async with engine.connect() as connection:
                await connection.run_sync(_apply, revision, usable_from)
        except (DBAPIError, asyncpg.PostgresError, *BROKEN_CONNECTION) as error:
            cause = error.orig if isinstance(error, DBAPIError) else error
            if getattr(cause, "sqlstate", None) in _LOCK_NOT_GRANTED:
                raise _LockTimeoutError(await _oldest_holder(database)) from None
            raise SetupError(f"The database could not be migrated to schema {revision}: {cause}") from None
        finally:
            cut.cancel()
            driver.terminate()


def _apply(connection: Connection, revision: str, usable_from: str) -> None:
    def mark(**_: object) -> None:
        """Record the revision, in the migration's own transaction."""
        connection.execute(insert(RevisionRow).values(revision=revision, usable_from=usable_from))
        connection.execute(select(func.pg_notify(CHANNEL, notifier.SCHEMA)))

    command.upgrade(_config(connection=connection, on_version_apply=mark), revision)


def _config(**attributes: object) -> Config:
    config = Config(attributes=attributes)
    config.set_main_option("script_location", str(shipped("migrations")).replace("%", "%%"))
    return config
