"""Rows and sequences, out and in. By COPY's text format, which every version of Postgres reads, and with no pg_dump."""

from collections.abc import AsyncIterator, Callable, Iterable

import anyio
import asyncpg

from trialyard.formats.backup import TABLES, BackupReader, BackupTable, BackupWriter
from trialyard.store.postgres.database import DbSession
from trialyard.store.postgres.schema import IN_SCHEMA, RESTORING, columns_by_table

# They describe the database that they are in, and the migrations of a restore write them anew.
BOOKKEEPING = ("alembic_version", "revisions")
_EXACT = "SET DateStyle = ISO; SET IntervalStyle = postgres; SET extra_float_digits = 3; SET row_security = off"


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


async def sequences(session: DbSession) -> dict[str, int | None]:
    rows = await session.fetch("SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = current_schema()")
    return {row.sequencename: row.last_value for row in rows}


async def dump(session: DbSession, backup: BackupWriter) -> dict[str, BackupTable]:
    await session.connection.execute(_EXACT)
    tables = {}
    for name, columns in (await columns_by_table(session)).items():
        if name not in BOOKKEEPING:
            with backup.entry(TABLES + name) as write:
                tables[name] = BackupTable(columns=columns, rows=await _copy_out(session, name, columns, write))
    return tables


async def _copy_out(session: DbSession, table: str, columns: list[str], write: Callable[[bytes], None]) -> int:
    async def take(data: bytes) -> None:
        write(data)

    return _count(await session.connection.copy_from_table(table, columns=columns, output=take))


async def load(session: DbSession, backup: BackupReader) -> list[str]:
    """Load rows into the tables of the backup's revision. Returns those of its tables that are not Trialyard's."""
    manifest, connection = backup.manifest, session.connection
    own = {name: columns for name, columns in (await columns_by_table(session)).items() if name not in BOOKKEEPING}
    own.pop(RESTORING, None)
    for name, columns in own.items():
        if name not in manifest.tables or sorted(manifest.tables[name].columns) != sorted(columns):
            raise backup.refusal(f"its table {name} is not that of schema {manifest.revision}")
    # Setting foreign keys aside takes only ownership. Disabling their triggers would take a superuser.
    foreign_keys = await session.fetch(
        f"""SELECT conrelid::regclass::text AS owner, quote_ident(conname) AS name, pg_get_constraintdef(oid) AS rule
            FROM pg_constraint WHERE contype = 'f' AND connamespace = {IN_SCHEMA}"""
    )
    await connection.execute(f"{_EXACT}; BEGIN")
    try:
        for key in foreign_keys:
            await connection.execute(f"ALTER TABLE {key.owner} DROP CONSTRAINT {key.name}")
        for name in own:
            table = manifest.tables[name]
            await connection.execute(f"TRUNCATE {quoted(name)}")
            copied = await connection.copy_to_table(name, columns=table.columns, source=_rows(backup, name))
            if _count(copied) != table.rows:
                raise backup.refusal(f"it is damaged: the table {name} has {_count(copied)} of {table.rows} rows")
        for key in foreign_keys:
            await connection.execute(f"ALTER TABLE {key.owner} ADD CONSTRAINT {key.name} {key.rule}")
        for name in (await sequences(session)).keys() & manifest.sequences.keys():
            set_value = "SELECT setval(CAST(CAST(:name AS text) AS regclass), :value)"
            await session.fetch(set_value, name=quoted(name), value=manifest.sequences[name])
    except (asyncpg.DataError, asyncpg.IntegrityConstraintViolationError) as error:
        raise backup.refusal(f"Postgres refuses its rows: {error.args[0]}") from None
    await connection.execute(f"COMMIT; ANALYZE {', '.join(map(quoted, own))}")
    return sorted(manifest.tables.keys() - own.keys())


async def _rows(backup: BackupReader, table: str) -> AsyncIterator[bytes]:
    for chunk in backup.chunks(TABLES + table):
        yield chunk
        await anyio.lowlevel.checkpoint()


async def drop(session: DbSession, names: Iterable[str]) -> None:
    if listed := ", ".join(map(quoted, names)):
        await session.connection.execute(f"DROP TABLE IF EXISTS {listed} CASCADE")


def _count(status: str) -> int:
    return int(status.removeprefix("COPY "))
