"""terminus-2 on the scripted model: what a trial costs when a Python agent has a driver of its own."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from tests.bench import meters
from tests.bench.context import Row
from tests.bench.workload import TASKS, check
from tests.support.engine import BASE_IMAGE
from tests.support.models import KEY, scripted_models
from tests.support.python_agents import TMUX_IN_APT, driver_settings, typed_until_it_ends
from tests.support.waiting import until

_MODEL = "openai/gpt-4.1"
_AT_ONCE = 4
_MARK = 86403
_WAITS = 10
# With tmux, and with no wait for its stop, so that neither is held against Harbor.
_IMAGE = "trialyard-tests:tmux"
_DOCKERFILE = f"FROM {BASE_IMAGE}\n{TMUX_IN_APT}RUN apt-get update && apt-get install --yes tmux\nSTOPSIGNAL SIGKILL"


@dataclass(frozen=True)
class Memory:
    """In MB. The harness's own process serves all trials, and the other two are for one."""

    harness: float
    trial: float
    driver: float

    def at(self, trials):
        return f"{(self.harness + trials * self.trial) / 1024:.1f} GB"


@dataclass(frozen=True)
class Cost:
    memory: Memory
    rate: float
    cpu_per_trial: float


def _tasks(names, first="true"):
    """In each, the model types `first` and the task's solution."""

    def typed(files):
        script = typed_until_it_ends(f"{first}; {files['solution/solve.sh'].splitlines()[-1]}", 0.5)
        return files | {"instruction.md": f"{script}\n", "task.toml": files["task.toml"].replace(BASE_IMAGE, _IMAGE)}

    return {name: typed(TASKS[name]) for name in names}


def _memory(engine, run, harness):
    """Holds some trials in the middle of their work. `harness` gives the ids of the harness's own processes."""
    before = {each["Id"] for each in engine.listed("containers/json", status="running")}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, _tasks(list(TASKS)[:_AT_ONCE], f"sleep {_MARK}"))
        until(lambda: running.done() or len(meters.sleepers(_MARK)) == _AT_ONCE, "the agents", waits=_WAITS)
        started = [each for each in engine.listed("containers/json", status="running") if each["Id"] not in before]
        everything = meters.processes_of([each["Id"] for each in started])
        drivers = meters.processes_of([each["Id"] for each in started if each["Names"][0].endswith("-driver")])
        own, trials, drivers = map(meters.proportional_mb, (harness(), everything, drivers))
        held = {int(path.parent.name) for path in meters.sleepers(_MARK)}.intersection(everything)
        for pid in held:
            os.kill(pid, signal.SIGTERM)
        running.result()
    assert len(held) == _AT_ONCE
    return Memory(own, trials / _AT_ONCE, drivers / _AT_ONCE)


def _cost(engine, run, harness):
    """The memory comes first, so that the images are built before the clock starts."""
    memory, cpu = _memory(engine, run, harness), meters.machine_cpu_seconds()
    seconds, _ = meters.timed(lambda: run(_tasks(TASKS)))
    return Cost(memory, len(TASKS) / seconds, (meters.machine_cpu_seconds() - cpu) / len(TASKS))


def _run_job(daemon, tasks):
    job = daemon.submit(tasks, agent="terminus-2", model=_MODEL, concurrency=_AT_ONCE)
    trials = daemon.trials(daemon.finish(job, _WAITS))
    check([(trial["task"], trial["reward"]) for trial in trials], 1, tasks)


def beside_harbor(context):
    engine, settings = context.engine, driver_settings(context.engine)
    engine.docker("build", "--tag", _IMAGE, "-", stdin=_DOCKERFILE.encode())
    with scripted_models(engine) as models:
        with context.site() as (site, _):
            daemon = site.serve(slots=_AT_ONCE, env={"OPENAI_API_KEY": KEY, "OPENAI_HOST": models.url}, **settings)
            costs = [_cost(engine, partial(_run_job, daemon), lambda: [daemon.process.popen.pid])]
        if context.harbor:
            env = {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"http://127.0.0.1:{models.port}/v1"}
            run = partial(context.harbor.run_terminus, model=_MODEL, concurrency=_AT_ONCE, env=env)
            costs.append(_cost(engine, run, meters.children))
    rows = {
        f"{len(TASKS)} terminus-2 trials, {_AT_ONCE} at a time": lambda cost: f"{cost.rate:.2f}/s",
        "  the whole machine's CPU a trial": lambda cost: f"{cost.cpu_per_trial:.1f} s",
        "  memory of a trial's containers": lambda cost: f"{cost.memory.trial:.0f} MB",
        "  of that, the driver's": lambda cost: f"{cost.memory.driver:.0f} MB" if cost.memory.driver else "",
        "  memory of the harness's own process": lambda cost: f"{cost.memory.harness:.0f} MB",
        "  memory of 50 at once, by arithmetic": lambda cost: cost.memory.at(50),
    }
    return [Row(measure, *map(show, costs)) for measure, show in rows.items()]
