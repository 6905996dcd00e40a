"""Postgres behind the real PgBouncer."""

import asyncio
from contextlib import AsyncExitStack

import anyio
import asyncpg
import pytest

from tests.store.staging import later_release
from tests.store.survey import survey
from tests.support.daemon import verdict
from tests.support.pgbouncer import pgbouncer
from tests.support.tasks import task
from tests.support.waiting import WAIT_SEC
from trialyard.domain.errors import SetupError, UnavailableError
from trialyard.store.postgres.database import Database
from trialyard.store.postgres.notifier import Notifier
from trialyard.store.postgres.schema import is_under_maintenance, maintenance


async def test_settings_notifications_and_locks_work_in_session_mode(site):
    with pgbouncer(site.database_url) as url, anyio.fail_after(WAIT_SEC):
        notifier = Notifier(database := Database(url))
        settings = "SELECT current_setting('jit'), current_setting('idle_in_transaction_session_timeout')"
        assert tuple(*await database.fetch(settings)) == ("off", "10s")
        with notifier.listen("work") as listener:
            async with anyio.create_task_group() as group:
                group.start_soon(notifier.run)
                # It notifies once by itself, when it has begun to listen.
                await listener.wait(2 * WAIT_SEC)
                async with database.session() as session:
                    await session.notify("work")
                await listener.wait(2 * WAIT_SEC)
                group.cancel_scope.cancel()
        async with maintenance(database, 0):
            assert await is_under_maintenance(database)
        while await is_under_maintenance(database):
            await anyio.lowlevel.checkpoint()
        await database.aclose()


@pytest.mark.parametrize(
    "settings",
    [
        {"pool_mode": "transaction"},
        {"pool_mode": "statement"},
        {"pool_mode": "transaction", "server_round_robin": 1},
    ],
    ids=["transaction", "statement", "round robin"],
)
async def test_a_mode_that_shares_sessions_is_refused(site, settings):
    with pgbouncer(site.database_url, **settings) as url:
        # Two statements at once leave it with two sessions to choose from.
        others = [await asyncpg.connect(url) for _ in range(2)]
        await asyncio.gather(*(each.execute("SELECT pg_sleep(0.1)") for each in others))
        await asyncio.gather(*(each.close() for each in others))
        with pytest.raises(SetupError, match="pool_mode to session"):
            await Database(url).ping()


async def test_a_process_gives_back_the_places_that_it_took_in_a_burst(site):
    with pgbouncer(site.database_url, default_pool_size=3) as url:
        first, second = Database(url), Database(url)
        async with AsyncExitStack() as stack:
            for _ in range(3):
                await stack.enter_async_context(first.session())
        await second.ping()
        await first.aclose(), await second.aclose()


@pytest.mark.heavy
async def test_a_full_pooler_is_an_outage_and_not_a_hang(site):
    with pgbouncer(site.database_url, default_pool_size=2) as url:
        database = Database(url)
        async with database.session(), database.session():
            with pytest.raises(UnavailableError, match="may be full"):
                await database.ping()
        await database.ping()
        await database.aclose()


@pytest.mark.heavy
def test_an_installation_is_migrated_run_backed_up_and_restored_through_it(empty, engine_site):
    with pgbouncer(engine_site.database_url) as url:
        daemon = engine_site.serve(database_url=url)
        workers = [engine_site.worker(database_url=url) for _ in range(3)]
        job = daemon.finish(daemon.submit({"a": task("echo hi")}, rollouts=16))
        assert [(verdict(trial), len(trial["attempts"])) for trial in daemon.trials(job)] == [((1, None), 1)] * 16
        assert [worker.stop() for worker in workers] == [0] * 3
        before = survey(daemon)
        backup = engine_site.run("backup", engine_site.folder / "backup.zip", database_url=url).stdout.strip()

        later = later_release(
            engine_site.folder, """op.execute("ALTER TABLE jobs ADD COLUMN owner_name text")""", usable_from=None
        )
        assert "Stop those processes" in engine_site.run("migrate", expect=1, database_url=url, **later).stderr
        assert daemon.process.stop() == 0
        engine_site.run("migrate", database_url=url, **later)

    with pgbouncer(empty.database_url) as url:
        empty.run("restore", backup, database_url=url)
        assert survey(empty.serve(slots=0, database_url=url)) == before
        empty.stop_all()
