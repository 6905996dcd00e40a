"""What the pool promises, for statements that go through the engine and for those that go to the driver."""

import asyncio

import anyio
import pytest
from sqlalchemy import func, select, text

from trialyard.domain.errors import UnavailableError
from trialyard.store.postgres.database import Database

OTHERS = "FROM pg_stat_activity WHERE datname = current_database() AND starts_with(application_name, 'trialyard/')"


@pytest.fixture
async def database(site):
    yield (database := Database(site.database_url))
    await database.aclose()


@pytest.fixture(params=["engine", "driver"])
def run(request):
    return lambda executor, sql: executor.execute(text(sql)) if request.param == "engine" else executor.fetch(sql)


async def test_a_statement_that_outlasts_its_budget_is_an_outage_and_the_pool_recovers(database, run):
    with pytest.raises(UnavailableError):
        async with database.transaction(0.2) as session:
            await run(session, "SELECT pg_sleep(60)")
    await run(database, "SELECT 1")


async def test_a_cancel_waits_for_the_transaction_to_commit(site, database, run):
    with anyio.CancelScope() as scope:
        async with database.transaction() as session:
            scope.cancel()
            await run(session, "INSERT INTO benchmarks (name) VALUES ('kept')")
    assert len(site.sql("SELECT FROM benchmarks")) == 1


async def test_a_transaction_whose_block_raises_leaves_nothing(site, database, run):
    async def insert_and_fail():
        async with database.transaction() as session:
            await run(session, "INSERT INTO benchmarks (name) VALUES ('undone')")
            raise LookupError

    with pytest.raises(LookupError):
        await insert_and_fail()
    assert site.sql("SELECT FROM benchmarks") == []


async def test_a_burst_shares_ten_connections_and_those_that_postgres_ends_are_replaced(site, database, run):
    async def burst():
        return set(await asyncio.gather(*(database.scalar(select(func.pg_backend_pid())) for _ in range(30))))

    before = await burst()
    assert len(before) <= 10
    with pytest.raises(UnavailableError):
        await run(database, f"SELECT pg_terminate_backend(pid) {OTHERS} ORDER BY pid = pg_backend_pid()")
    assert before.isdisjoint(await burst())
