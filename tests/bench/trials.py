"""Measures that run containers."""

import asyncio
import subprocess
import time
from datetime import datetime
from statistics import median
from uuid import uuid4

from tests.bench import floor, meters
from tests.bench.context import QuietSite, Row
from tests.bench.workload import FIRST, TASKS, check, sleeper
from tests.support.daemon import FROM_SCRATCH
from tests.support.tasks import tree, write
from tests.support.waiting import until

_ROLLOUTS = 8
_CONCURRENCIES = (4, 12, 24)
_SANDBOXES = 200
_IDLE_SECONDS = 30
_NO_STOP_WAIT = "  Harbor with its stop wait taken away"


def _run_job(daemon, postgres, benchmark, rollouts, concurrency):
    """Trials a second, and CPU seconds a trial."""
    request = {"benchmark": benchmark, "agent": "oracle", "rollouts": rollouts, "concurrency": concurrency}
    pids = daemon.process.popen.pid, postgres.pid
    cpu = meters.cpu_seconds(*pids)
    seconds, job = meters.timed(lambda: daemon.get(f"jobs/{daemon.post('jobs', request)['id']}", wait=230))
    cpu = meters.cpu_seconds(*pids) - cpu
    assert job["state"] == "completed", job
    samples = daemon.items(f"evaluations/{job['evaluation_id']}/samples")
    check([(sample["task"], sample["reward"]) for sample in samples], rollouts)
    return len(samples) / seconds, cpu / len(samples)


def _walled_floor(engine):
    """On a bridge like Trialyard's. On the engine's own, containers can reach each other."""
    network = engine.docker("network", "create", "--opt=com.docker.network.bridge.enable_icc=false", uuid4().hex)
    try:
        return asyncio.run(floor.trials_per_second(engine.url, _ROLLOUTS, 4, network))
    finally:
        engine.docker("network", "rm", network)


def _share(ours, floors):
    return median(rate / bare for (rate, _), bare in zip(ours, floors, strict=True))


def four_slots(context):
    """The first row of `throughput` alone, in a third of the time."""
    with context.site() as (site, postgres):
        daemon = site.serve()
        benchmark = daemon.push(TASKS)
        rate = median(_run_job(daemon, postgres, benchmark, _ROLLOUTS, 4)[0] for _ in range(context.rounds))
    four = Row("96 trivial trials, 4 at a time", f"{rate:.2f}/s")
    theirs = context.harbor and context.harbor.run(_ROLLOUTS, 4).rate
    return [four.beside(f"{theirs:.2f}/s", rate / theirs, 10) if theirs else four]


def throughput(context):
    with context.site() as (site, postgres):
        daemon = site.serve(slots=max(_CONCURRENCIES))
        benchmark, floors, ours, walled = daemon.push(TASKS), [], [], []
        # In turns, so that a machine whose speed drifts favours neither.
        for _ in range(context.rounds):
            floors.append(asyncio.run(floor.trials_per_second(context.engine.url, _ROLLOUTS, 4)))
            ours.append(_run_job(daemon, postgres, benchmark, _ROLLOUTS, 4))
            walled.append(_walled_floor(context.engine))
        rate, cpu = map(median, zip(*ours, strict=True))
        rates = {4: rate} | {n: _run_job(daemon, postgres, benchmark, _ROLLOUTS, n)[0] for n in _CONCURRENCIES[1:]}
    share, best = _share(ours, floors), max(rates, key=rates.get)
    four = Row("96 trivial trials, 4 at a time", f"{rate:.2f}/s")
    at_best = Row("96 trials, best of 4, 12 and 24 at a time", f"{rates[best]:.2f}/s at {best}")
    per_trial = Row("CPU a trial, outside the engine", f"{cpu:.3f} s")
    of_floor = Row(f"  as a share of the floor, {median(floors):.2f}/s", f"{share:.0%}", "", "65%", share >= 0.65)
    of_walled = Row(f"  of the floor on an isolating bridge, {median(walled):.2f}/s", f"{_share(ours, walled):.0%}")
    if not context.harbor:
        return [four, of_floor, of_walled, at_best, per_trial]
    theirs = {n: context.harbor.run(_ROLLOUTS, n) for n in _CONCURRENCIES}
    plain, their_best = theirs[4], max(theirs, key=lambda n: theirs[n].rate)
    unhindered = context.harbor.run(_ROLLOUTS, 4, stop_wait=False)
    return [
        four.beside(f"{plain.rate:.2f}/s", rate / plain.rate, 10),
        of_floor,
        of_walled,
        Row("  Harbor: a trial, and of that its teardown", "", _split(plain)),
        Row(
            _NO_STOP_WAIT,
            f"({rate / unhindered.rate:.1f}x)",
            f"{unhindered.rate:.2f}/s; {_split(unhindered)}",
        ),
        at_best.beside(f"{theirs[their_best].rate:.2f}/s at {their_best}", rates[best] / theirs[their_best].rate, 7),
        per_trial.beside(f"{plain.cpu_per_trial:.2f} s", plain.cpu_per_trial / cpu, 20),
    ]


def _split(ran):
    return f"{ran.trial_seconds:.1f} s, {ran.teardown_seconds:.1f} s"


def proxied(context):
    """What an agent with a model has besides: a proxy in a container and a network of its own."""
    allow = 'network_mode = "allowlist"\nallowed_hosts = ["example.com"]\n'
    tasks = {name: files | {"task.toml": files["task.toml"] + allow} for name, files in TASKS.items()}
    with context.site() as (site, postgres):
        daemon = site.serve()
        rate, cpu = _run_job(daemon, postgres, daemon.push(tasks), 2, 4)
    return [Row("24 trials with an egress proxy, 4 at a time", f"{rate:.2f}/s; CPU {cpu:.3f} s")]


def one_trial(context):
    with QuietSite(context.new_folder(), None, context.engine) as site:
        tasks = write(site.folder / "tasks", tree({FIRST: TASKS[FIRST]}))

        def run():
            site.run("run", "-p", tasks, "-a", "oracle", "-q", "--min-reward", 1)

        run()
        seconds = median(meters.timed(run)[0] for _ in range(context.rounds))
    row = Row("One trial by `run`, home already made", f"{seconds:.2f} s")
    if not context.harbor:
        return [row]
    theirs, unhindered = (
        median(context.harbor.run(1, 1, [FIRST], stop_wait=waits).process_seconds for _ in range(context.rounds))
        for waits in (True, False)
    )
    return [
        row.beside(f"{theirs:.1f} s", theirs / seconds, 4),
        Row(_NO_STOP_WAIT, f"({unhindered / seconds:.1f}x)", f"{unhindered:.1f} s"),
    ]


def help_text(context):
    def ask():
        assert b"serve" in subprocess.run([*FROM_SCRATCH, "--help"], capture_output=True, check=True).stdout

    seconds = median(meters.timed(ask)[0] for _ in range(3 * context.rounds))
    return [Row("`trialyard --help`", f"{seconds:.2f} s", "", "0.3 s", seconds < 0.3)]


def cancel(context):
    mark, waits = 86401, []
    with context.site() as (site, _):
        daemon = site.serve()
        for _ in range(context.rounds):
            job, _ = daemon.start_agent(sleeper(mark))
            agent, began = until(lambda: meters.sleepers(mark)), time.perf_counter()
            daemon.post(f"jobs/{job['id']}/cancel", wait=0)
            waits.append(meters.seconds_until_gone(agent, began))
            assert daemon.finish(job)["state"] == "cancelled"
    theirs = f"{context.harbor.cancel(mark):.1f} s" if context.harbor else ""
    return [Row("Cancel until the agent is gone", f"{median(waits):.2f} s", theirs, "1 s", median(waits) < 1)]


def claim(context):
    with context.site() as (site, _):
        daemon, worker, waits = site.serve(slots=0), site.worker(), []
        request = {"benchmark": daemon.push({FIRST: TASKS[FIRST]}), "agent": "oracle"}
        for _ in range(7 * context.rounds):
            began = time.time()
            trial = daemon.result(daemon.post("jobs", request))
            check([(trial["task"], trial["reward"])], 1, [FIRST])
            waits.append(datetime.fromisoformat(worker.events("attempt.started")[-1]["timestamp"]).timestamp() - began)
    wait = median(waits) * 1000
    return [Row("Submit until claimed", f"{wait:.0f} ms; slowest {max(waits) * 1000:.0f}", "", "50 ms", wait < 50)]


def idle_sandboxes(context):
    mark = 86402
    with context.site() as (site, postgres):
        daemon, worker = site.serve(slots=0), site.worker(slots=_SANDBOXES)
        job = daemon.submit({"sleeper": sleeper(mark)}, rollouts=_SANDBOXES)
        for trial in daemon.trials(job):
            daemon.await_log(trial, "working")

        def used():
            return meters.cpu_seconds(worker.popen.pid), meters.cpu_seconds(postgres.pid), meters.machine_cpu_seconds()

        before = used()
        time.sleep(_IDLE_SECONDS)
        own, database, machine = ((now - then) / _IDLE_SECONDS for now, then in zip(used(), before, strict=True))
        memory = worker.peak_memory_mb()
        assert len(meters.sleepers(mark)) == _SANDBOXES
        daemon.post(f"jobs/{job['id']}/cancel")
        assert daemon.finish(job)["counts"]["cancelled"] == _SANDBOXES
    return [
        Row(f"{_SANDBOXES} idle sandboxes: worker's peak memory", f"{memory:.0f} MB", "", "300 MB", memory < 300),
        Row("  worker's share of a core", f"{own:.1%}", "", "10%", own < 0.1),
        Row("  Postgres's, and the whole machine's", f"{database:.1%}, {machine:.0%}"),
    ]
