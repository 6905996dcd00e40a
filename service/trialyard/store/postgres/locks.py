"""Locks that last for as long as a connection does, so a process that is killed leaves none behind."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
import structlog

from trialyard.domain.errors import ConflictError
from trialyard.store.postgres.database import Database, Session

# Alone by a migration or a restore; shared by backups, which also stops blobs from being deleted.
_MAINTENANCE = 0x7472_6961_6C79
_POLL_SECONDS = 0.1

logger = structlog.get_logger()


@asynccontextmanager
async def maintenance(database: Database, patience: float, *, shared: bool = False) -> AsyncIterator[Session]:
    """By polling: a statement that waited for the lock would deadlock with an index that is built concurrently."""
    take = f"SELECT pg_try_advisory_lock{'_shared' * shared}({_MAINTENANCE}) AS taken"
    async with database.own_session() as session:
        if not (await session.one(take)).taken:
            logger.warning("maintenance.waiting", reason="a migration, backup or restore is running")
            give_up = anyio.current_time() + patience
            while not (await session.one(take)).taken:
                if anyio.current_time() > give_up:
                    raise ConflictError(f"A migration, backup or restore is still running after {patience:g} s")
                await anyio.sleep(_POLL_SECONDS)
        yield session


async def is_under_maintenance(database: Database) -> bool:
    return bool(
        await database.all(
            f"""SELECT FROM pg_locks JOIN pg_database ON pg_database.oid = database
                WHERE locktype = 'advisory' AND datname = current_database()
                    AND (classid::bigint << 32 | objid::bigint) = {_MAINTENANCE}"""
        )
    )
