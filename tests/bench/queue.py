"""The queue with no containers: worker processes claim and finish, and a daemon harvests."""

import multiprocessing
import time
from uuid import uuid4

import anyio

from tests.bench.context import Row
from tests.bench.workload import FIRST, TASKS
from trialyard.domain.attempts.record import AttemptRecord
from trialyard.domain.jobs.sizes import Size
from trialyard.settings import Settings
from trialyard.store.queue.leases import Claimant
from trialyard.store.store import open_store

_WORKERS = 8
_SLOTS = 4
_EACH = 750


async def _work(settings, record, ready):
    async with open_store(settings) as store, anyio.create_task_group() as listening:
        listening.start_soon(store.notifier.run)
        claimant = Claimant(uuid4(), "bench", record.engine, Size(cpus=64, memory_mb=2**20), 60, store.vault.key_ids)
        await anyio.to_thread.run_sync(ready.wait)
        left = _EACH
        while left:
            claims = await store.scheduler.claim(claimant, min(left, _SLOTS))
            left -= len(claims)
            async with anyio.create_task_group() as group:
                for claim in claims:
                    group.start_soon(lambda lease=claim.lease: store.queue.finish(lease, record, 0, log_in_blob=True))
        listening.cancel_scope.cancel()


def _worker(*args):
    anyio.run(_work, *args)


def _rate(context, queued, environment=""):
    with context.site() as (site, _):
        # Each attempt is finished with the record of a real one.
        first = site.serve()
        benchmark = first.push({FIRST: TASKS[FIRST] | {"task.toml": TASKS[FIRST]["task.toml"] + environment}})
        first.finish(first.post("jobs", {"benchmark": benchmark, "agent": "oracle"}))
        record = AttemptRecord.model_validate_json(site.sql("SELECT record FROM attempts")[0][0])
        first.process.stop()
        daemon = site.serve(slots=0)
        job = daemon.post("jobs", {"benchmark": benchmark, "agent": "oracle", "rollouts": queued})
        spawn = multiprocessing.get_context("spawn")
        ready, settings = spawn.Barrier(_WORKERS + 1), Settings(home=site.home, database_url=site.database_url)
        workers = [spawn.Process(target=_worker, args=(settings, record, ready), daemon=True) for _ in range(_WORKERS)]
        for worker in workers:
            worker.start()
        ready.wait(120)
        began, wanted = time.perf_counter(), _WORKERS * _EACH
        while (score := daemon.job(job)["score"])["graded"] < wanted:
            assert not any(worker.exitcode for worker in workers)
            time.sleep(0.1)
        seconds = time.perf_counter() - began
        for worker in workers:
            worker.join()
        filed = site.sql("SELECT sum(reward) FROM samples WHERE evaluation_id = $1", job["evaluation_id"])[0][0]
        assert (score["graded"], score["correct"], filed) == (wanted, wanted, wanted)
    return wanted / seconds


def bare_queue(context):
    small, large = _rate(context, 10_000), _rate(context, 1_000_000)
    return [
        Row("Claim, finish and harvest; 8 workers, 10,000 queued", f"{small:.0f}/s", "", "300/s", small >= 300),
        Row("  1,000,000 queued", f"{large:.0f}/s ({large / small:.0%} of that)", "", "300/s", large >= 300),
        Row("  10,000 queued that declare a size, on one engine", f"{_rate(context, 10_000, 'memory_mb = 64'):.0f}/s"),
    ]
