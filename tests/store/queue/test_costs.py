"""What the busy paths cost, counted in statements and rows as Postgres reports them."""

import json
from contextlib import contextmanager

import httpx
import pytest

from tests.store.queue.queueing import add_benchmark, claimant, finish, harvest_all, submit
from trialyard.api.app import create_app
from trialyard.api.context import Context
from trialyard.domain.attempts.policy import Outcome
from trialyard.domain.resources import Scope
from trialyard.settings import Settings
from trialyard.store.postgres.database import Database
from trialyard.store.store import Store

EXPLAIN = """LOAD 'auto_explain'; SET auto_explain.log_min_duration = 0; SET auto_explain.log_analyze = on;
    SET auto_explain.log_timing = off; SET auto_explain.log_format = json; SET auto_explain.log_level = notice"""


class Explaining(Database):
    plans = ()

    async def connect(self):
        connection = await super().connect()
        await connection.execute(EXPLAIN)
        connection.add_log_listener(self._note)
        return connection

    def _note(self, _, notice):
        # asyncpg looks types up once for each connection.
        if "typeinfo_tree" not in (text := notice.message.partition("plan:")[2]) and "set_config" not in text:
            self.plans += (json.loads(text),)

    @contextmanager
    def recording(self):
        found, self.plans = [], ()
        yield found
        found += self.plans


def rows_read(node):
    """By its busiest scan of a table."""
    own = node["Actual Loops"] * (node["Actual Rows"] + node.get("Rows Removed by Filter", 0))
    return max([own * ("Scan" in node["Node Type"]), *map(rows_read, node.get("Plans", ()))])


@pytest.fixture
def settings(site):
    return Settings(home=site.home, database_url=site.database_url)


@pytest.fixture
async def store(site, settings):
    store = Store(Explaining(site.database_url), settings, site.installation)
    await add_benchmark(store)
    yield store
    await store.database.aclose()


async def one_trial(store, settings, job):
    (claim,) = await store.scheduler.claim(me := claimant(), 1)
    await store.queue.save(claim.lease, 0, None, 0, b"log")
    await store.queue.renew(me, [claim.lease])
    await store.queue.adopt(me, [claim.lease.attempt_id], expired_too=True)
    await store.queue.still_running([claim.lease.attempt_id])
    await finish(store, claim, Outcome.zero())
    await harvest_all(store, settings)
    await store.jobs.get(job.id)


async def heavy_statements(store, settings, job):
    """Over enough trials for Postgres to settle on one plan for each statement."""
    with store.database.recording() as plans:
        for _ in range(8):
            await one_trial(store, settings, job)
    assert plans
    return list({plan["Query Text"]: json.dumps(plan) for plan in plans if rows_read(plan["Plan"]) > 100}.values())


async def test_plans_for_a_small_queue_do_not_outlive_the_arrival_of_a_large_job(site, store, settings):
    small = await submit(store, rollouts=8)
    site.sql("ANALYZE")
    await heavy_statements(store, settings, small)
    assert await heavy_statements(store, settings, await submit(store, rollouts=5000)) == []


@pytest.mark.parametrize("task", ["plain", "one-cpu"])
async def test_a_trial_reads_no_more_rows_for_all_that_have_ended_run_or_wait(site, store, settings, task):
    job, elsewhere = await submit(store, task, rollouts=5000), claimant("another engine", cpus=10_000)
    for claim in await store.scheduler.claim(elsewhere, 300):
        await finish(store, claim, Outcome.zero())
    await harvest_all(store, settings)
    site.sql("VACUUM ANALYZE attempts, outbox, samples")
    assert len(await store.scheduler.claim(elsewhere, 500)) == 500
    assert await heavy_statements(store, settings, job) == [], "while the planner believes that nothing runs"
    site.sql("ANALYZE")
    assert await heavy_statements(store, settings, job) == []


async def test_a_claim_and_a_finish_take_few_statements_however_many_trials_are_claimed(store):
    await submit(store, rollouts=50)
    with store.database.recording() as claiming:
        claims = await store.scheduler.claim(claimant(), 40)
    with store.database.recording() as finishing:
        await finish(store, claims[0], Outcome.zero())
    assert (len(claims), len(claiming), len(finishing)) == (40, 2, 1)


async def test_requests_take_as_few_statements_for_a_large_job_as_for_a_small_one(store, settings):
    _, key = await store.keys.create("counted", Scope.SUBMIT)
    transport = httpx.ASGITransport(create_app(Context(store, settings)))
    counts = []
    async with httpx.AsyncClient(transport=transport, headers={"Authorization": f"Bearer {key}"}) as http:
        for rollouts in (1, 150):
            with store.database.recording() as accepting:
                request = {"benchmark": "b", "agent": "nop", "rollouts": rollouts}
                job = (await http.post("http://api/v1/jobs", json=request)).raise_for_status().json()
            with store.database.recording() as polling:
                (await http.get(f"http://api/v1/jobs/{job['id']}")).raise_for_status()
            with store.database.recording() as listing:
                (await http.get(f"http://api/v1/jobs/{job['id']}/trials")).raise_for_status()
            counts.append((len(accepting), len(polling), len(listing)))
            assert max(rows_read(plan["Plan"]) for plan in polling) <= 2
    assert counts == [(9, 2, 2)] * 2
