"""Harbor 0.26, through its own command and server."""

import json
import resource
import socket
import statistics
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from uuid import uuid4

import httpx

from tests.bench import meters
from tests.bench.workload import FIRST, TASKS, check, sleeper
from tests.support.engine import BASE_IMAGE
from tests.support.harbor_command import HarborCommand
from tests.support.tasks import tree, write
from tests.support.waiting import until

_STOPS_AT_ONCE = "trialyard-tests:stops-at-once"


@dataclass(frozen=True)
class Ran:
    rate: float
    cpu_per_trial: float
    process_seconds: float
    trial_seconds: float
    teardown_seconds: float


class Harbor:
    def __init__(self, folder, engine):
        self._folder, self._engine = folder, engine
        self._command = HarborCommand(folder, engine)

    def _write(self, tasks, image=BASE_IMAGE):
        files = {path: content.replace(BASE_IMAGE, image) for path, content in tree(tasks).items()}
        root = write(self._folder / uuid4().hex, files)
        for name in tasks:
            (root / name / "environment").mkdir()
        return root

    def run(self, rollouts, concurrency, names=TASKS, *, stop_wait=True):
        """Without `stop_wait`, the image's stop signal is SIGKILL, which spares Harbor its wait."""
        if not stop_wait:
            dockerfile = f"FROM {BASE_IMAGE}\nSTOPSIGNAL SIGKILL".encode()
            self._engine.docker("build", "--tag", _STOPS_AT_ONCE, "-", stdin=dockerfile)
        tasks = self._write({name: TASKS[name] for name in names}, BASE_IMAGE if stop_wait else _STOPS_AT_ONCE)
        return self._run(tasks, names, rollouts, ["-a", "oracle", "-n", concurrency])

    def run_terminus(self, tasks, model, concurrency, env):
        """Recording is off, as it is under Trialyard."""
        flags = ["-a", "terminus-2", "-m", model, "--ak", "record_terminal_session=false", "-n", concurrency]
        return self._run(self._write(tasks), tasks, 1, flags, env)

    def _run(self, tasks, names, rollouts, flags, env=None):
        job, cpu = self._folder / uuid4().hex, _cpu_of_children()
        seconds, _ = meters.timed(lambda: self._command.run(tasks, job, "-k", rollouts, *flags, env=env))
        cpu = _cpu_of_children() - cpu
        trials = [json.loads(path.read_text()) for path in job.glob("*/result.json")]
        check(map(_reward, trials), rollouts, names)
        whole = json.loads((job / "result.json").read_text())
        return Ran(
            len(trials) / _between(whole["started_at"], whole["finished_at"]),
            cpu / len(trials),
            seconds,
            statistics.mean(_between(each["started_at"], each["finished_at"]) for each in trials),
            statistics.mean(_between(each["verifier"]["finished_at"], each["finished_at"]) for each in trials),
        )

    @contextmanager
    def _serving(self):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = ["--port", port, "--data-dir", self._folder / uuid4().hex, "--max-concurrent", 1]
        with (
            self._command.serve(*flags) as server,
            httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=900, trust_env=False) as http,
        ):
            try:
                until(lambda: _answers(http), "harbor serve")
                yield http
            finally:
                server.terminate()

    def _submit(self, http, tasks, rollouts):
        paths = [{"path": str(path)} for path in self._write(tasks).iterdir()]
        config = {"tasks": paths, "agents": [{"name": "oracle"}], "n_attempts": rollouts}
        seconds, answer = meters.timed(lambda: http.post("/jobs/submit", json={"config": config}))
        assert answer.is_success, answer.text
        return seconds, f"/jobs/{answer.json()['job_id']}"

    def accept_and_poll(self, trials):
        with self._serving() as http:
            seconds, job = self._submit(http, {FIRST: TASKS[FIRST]}, trials)
            # So that no trial takes the machine from its pollers.
            http.post(f"{job}/pause").raise_for_status()
            time.sleep(20)
            return seconds, meters.poll(f"{http.base_url}{job}", {}, b"%d" % trials)

    def cancel(self, mark):
        with self._serving() as http:
            _, job = self._submit(http, {"sleeper": sleeper(mark)}, 1)
            agent, began = until(lambda: meters.sleepers(mark)), time.perf_counter()
            http.post(f"{job}/cancel").raise_for_status()
            return meters.seconds_until_gone(agent, began)


def _reward(trial):
    return trial["task_name"], ((trial["verifier_result"] or {}).get("rewards") or {}).get("reward")


def _answers(http):
    with suppress(httpx.TransportError):
        return http.get("/jobs").is_success


def _between(start, end):
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()


def _cpu_of_children():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime
