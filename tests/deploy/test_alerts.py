import re
import subprocess
import time
from dataclasses import replace
from uuid import uuid4

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from tests.store.queue.queueing import OUTAGE, add_benchmark, claimant, finish, submit
from tests.store.queue.test_costs import Explaining, rows_read
from tests.support.daemon import PROJECT
from tests.support.tools import tool
from trialyard.api.metrics import PrometheusMetrics
from trialyard.settings import Settings
from trialyard.store.gauges import read_gauges
from trialyard.store.queue.workers import Heartbeat
from trialyard.store.store import Store

FOLDER = PROJECT / "deploy/prometheus"
RULES = [rule for group in yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"] for rule in group["rules"]]


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


@pytest.mark.heavy
def test_the_rules_pass_their_unit_tests():
    cases = FOLDER / "alerts_test.yaml"
    assert [rule["alert"] for rule in RULES if rule["alert"] not in cases.read_text()] == []
    subprocess.run([tool("promtool/usr/bin/promtool"), "test", "rules", cases], env={}, check=True)


def test_every_series_that_a_rule_selects_is_exported(api):
    api.post("destinations", {"name": "unused", "kind": "webhook", "url": "http://127.0.0.1:9"})
    exported = samples(api.http.get("/metrics").text)
    selectors = [found for rule in RULES for found in re.findall(r"(trialyard_\w+)(?:{(.*?)})?", rule["expr"])]
    assert len(selectors) >= len(RULES)
    for name, matchers in selectors:
        labels = dict(re.findall(r'(\w+)="(.*?)"', matchers))
        assert any(each.name == name and labels.items() <= each.labels.items() for each in exported), (name, labels)


@pytest.fixture
async def store(site):
    settings = Settings(home=site.home, database_url=site.database_url)
    store = Store(Explaining(site.database_url), settings, site.installation)
    await add_benchmark(store)
    yield store
    await store.database.aclose()


async def gauge(store, name):
    text = PrometheusMetrics().render(await read_gauges(store.database)).decode()
    (value,) = (each.value for each in samples(text) if each.name == f"trialyard_{name}")
    return value


async def test_a_job_is_startable_only_while_nothing_but_a_worker_is_lacking(store):
    job = await submit(store, rollouts=2, concurrency=1)
    assert (await gauge(store, "startable_jobs"), await gauge(store, "last_start_timestamp_seconds")) == (1, 0)
    await store.job_control.pause(job.id)
    assert await gauge(store, "startable_jobs") == 0
    await store.job_control.resume(job.id)
    began = time.time()
    (claim,) = await store.scheduler.claim(claimant(), 2)
    assert began <= await gauge(store, "last_start_timestamp_seconds") <= time.time()
    assert await gauge(store, "startable_jobs") == 0, "at its concurrency"
    await finish(store, claim, OUTAGE, retry_delay=300)
    assert await gauge(store, "startable_jobs") == 1
    await finish(store, *await store.scheduler.claim(claimant(), 1), OUTAGE, retry_delay=300)
    assert await gauge(store, "startable_jobs") == 0, "both trials wait to be tried again"


async def test_workers_count_as_lost_or_unhealthy_unless_they_left_or_drain(store):
    well = Heartbeat(uuid4(), "w", 1, claimant().engine, None, None, None, 60, ["key"], [])
    sick, draining = (replace(well, id=uuid4(), problem="no engine") for _ in range(2))
    lost = [replace(sick, id=uuid4(), lease_seconds=-1) for _ in range(3)]
    for beat in (well, sick, draining, *lost):
        await store.workers.report(beat)
    await store.workers.set_draining(draining.id, draining=True)
    await store.queue.release(lost[0].id, "crash")
    assert [await gauge(store, f"{state}_workers") for state in ("active", "unhealthy", "lost")] == [1, 1, 2]


async def test_a_scrape_does_not_read_the_queue(site, store):
    await submit(store, rollouts=5000)
    site.sql("ANALYZE trials, jobs")
    with store.database.recording() as plans:
        assert await gauge(store, "startable_jobs") == 1
    assert max(rows_read(plan["Plan"]) for plan in plans) < 10
