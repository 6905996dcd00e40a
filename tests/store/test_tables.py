"""The declared tables against those that the migrations make."""

import asyncpg
import pytest
from sqlalchemy import MetaData, NullPool, UniqueConstraint
from sqlalchemy.dialects import postgresql
from sqlalchemy.ext.asyncio import create_async_engine

from trialyard.store.tables import TableRow


def facts(metadata):
    for name, table in metadata.tables.items():
        for column in table.columns:
            yield name, "column", column.name, type_of(column), column.nullable
        yield name, "primary key", frozenset(table.primary_key.columns.keys())
        for unique in table.constraints:
            if isinstance(unique, UniqueConstraint):
                yield name, "unique", frozenset(unique.columns.keys())
        for key in table.foreign_key_constraints:
            yield name, "foreign key", frozenset((each.parent.name, each.target_fullname) for each in key.elements)


def type_of(column):
    return column.type.compile(postgresql.dialect()).partition(" COLLATE")[0]


async def differences(url):
    engine = create_async_engine(
        "postgresql+asyncpg://", async_creator=lambda: asyncpg.connect(url), poolclass=NullPool
    )
    async with engine.connect() as connection:
        await connection.run_sync((migrated := MetaData()).reflect, only=lambda name, _: name != "alembic_version")
    return set(facts(migrated)) ^ set(facts(TableRow.metadata))


async def test_the_declared_tables_are_those_that_the_migrations_make(site):
    assert await differences(site.database_url) == set()


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        ("ADD COLUMN owner_name text", "column"),
        ("DROP COLUMN digest", "column"),
        ("ALTER digest TYPE bytea USING digest::bytea", "column"),
        ("ALTER digest DROP NOT NULL", "column"),
        ("DROP CONSTRAINT job_images_pkey", "primary key"),
        ("ADD UNIQUE (digest)", "unique"),
        ("DROP CONSTRAINT job_images_job_id_fkey", "foreign key"),
    ],
)
async def test_a_migration_that_is_not_declared_is_noticed(site, change, kind):
    site.sql(f"ALTER TABLE job_images {change}")
    assert {fact[:2] for fact in await differences(site.database_url)} == {("job_images", kind)}
