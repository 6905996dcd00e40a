"""Measures the memory that downloads and transcripts take, at the usual size and at ten times that.

Run it as `deploy/dev/with-services .venv/bin/python -m tests.bench.memory [PART...]`.
"""

import os
import sys
import tempfile
import threading
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from tests.support.daemon import ADMIN_KEY, FROM_SCRATCH, Site
from tests.support.engine import Engine, find_test_engine
from tests.support.job_folders import imported, trial
from tests.support.large_logs import FORMATS, MB, SHAPES, log
from tests.support.memory import abandon, growth, memory_mb, read_in_child, stalled
from tests.support.postgres import shared_postgres
from tests.support.tasks import WAIT, task


@contextmanager
def serving(engine=None, **settings):
    with shared_postgres() as postgres, tempfile.TemporaryDirectory() as folder:
        site = Site(Path(folder), postgres.new_database(), engine)
        site.show_logs = lambda: None
        # PYTHONPATH can name another checkout to measure.
        env = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        with site:
            yield site.serve(slots=1 if engine else 0, program=FROM_SCRATCH, env=env, **settings)


def _seconds_for_jobs(client):
    began = time.monotonic()
    client.get("/v1/jobs").raise_for_status()
    return time.monotonic() - began


def downloads(state):
    for size in (30, 300):
        with serving(Engine.prepare(find_test_engine()), max_output_mb=400) as daemon:
            pid, job = daemon.process.popen.pid, daemon.submit({"a": task(f"yes | head -c {size * MB}; {WAIT}")})
            (running,) = daemon.trials(job)
            while "working" not in daemon.log(running, tail=20):
                time.sleep(0.5)
            if state == "finished":
                daemon.release(daemon.get(f"trials/{running['id']}"))
                daemon.finish(job)
            path = f"/v1/trials/{running['id']}/logs"
            with growth(pid) as grown:
                abandon(daemon, path, 250)
                print(f"{state} log of {size} MB, 250 abandoned: +{grown():.0f} MB", flush=True)
            with growth(pid) as grown, stalled(daemon, path, 200):
                slowest = max(_seconds_for_jobs(daemon.http) for _ in range(20))
                print(
                    f"  200 stalled: +{grown():.0f} MB, to {memory_mb(pid):.0f}; /v1/jobs {slowest:.2f} s", flush=True
                )
            if state == "live":
                daemon.post(f"jobs/{job['id']}/cancel")


def imports():
    for size in (10, 100):
        with serving() as daemon:
            trials = {"a": trial(files={"agent/trajectory.json": log("atif", "short steps", size * MB)})}
            imported(daemon, {"a": trial(files={"agent/trajectory.json": log("atif", "short steps", 1000)})})
            waits, done, client = [], threading.Event(), daemon.client(ADMIN_KEY)

            def poll(waits=waits, done=done, client=client):
                while not done.wait(0.1):
                    waits.append(_seconds_for_jobs(client))

            (poller := threading.Thread(target=poll, daemon=True)).start()
            daemon.http.timeout = None
            with growth(daemon.process.popen.pid) as grown:
                evaluation, _ = imported(daemon, trials)
                for route in ("samples/0/transcript", "export"):
                    daemon.http.get(f"/v1/evaluations/{evaluation['id']}/{route}").raise_for_status()
                done.set()
                poller.join()
                print(f"import, serve and export {size} MB: +{grown():.0f} MB; /v1/jobs {max(waits):.2f} s", flush=True)


def reading(kind):
    """The shapes of one value go through the same code in every format."""
    with tempfile.NamedTemporaryFile() as file:
        for shape in SHAPES if kind in ("atif", "claude-code") else SHAPES[:1]:
            for size in (10, 100):
                Path(file.name).write_bytes(log(kind, shape, size * MB))
                found = read_in_child(kind, file.name)
                print(f"{kind}, {shape}, {size} MB: +{found['mb']:.0f} MB, {found['cpu']:.1f} s of CPU", flush=True)


PARTS = {state: partial(downloads, state) for state in ("live", "finished")} | {"imports": imports}
PARTS |= {kind: partial(reading, kind) for kind in FORMATS}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
