"""Puts a job through faults of every kind, and checks every promise afterwards.

The seed fixes which faults come, and in what order. Their timing against the trials is the machine's.
"""

import argparse
import random
import re
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import asyncpg

from tests.chaos.deployment import Deployment
from tests.support.tasks import agent_budget, task
from tests.support.waiting import until

SECRET = "sk-chaos-0123456789"
TALK = 'echo ran >>/tmp/runs; seq 3000; sleep 0.5; echo "$KEY"; seq 3000'
SPOKEN = "{0}[REDACTED]\n{0}".format("".join(f"{n}\n" for n in range(1, 3001))).encode()
ONCE = "[[ $(</tmp/runs) == ran && -e /tests/test.sh ]]"
OUT_OF_REACH = "stopped from outside|gone from the engine|stopped renewing|no answer|did not|passed its budget"


def scored(reward, solve="", check="true", **how):
    """Any fault that reaches the verifier shows as a 0, which only one task should get."""
    test = f"sleep 0.3; if {ONCE} && {check}; then echo {reward}; else echo 0; fi >/logs/verifier/reward.txt"
    return reward, task(f"{TALK}; {solve}", test=test, **how)


TASKS = {
    "passes": scored(1),
    "fails": scored(0),
    "plants-a-reward": scored(0.1, """echo '{"reward": 1}' >/logs/verifier/reward.json"""),
    "leaves-a-service": scored(
        0.2, "setsid -f sleep 9876; until pgrep -xf 'sleep 9876' >/dev/null; do :; done", "pgrep -xf 'sleep 9876' >&2"
    ),
    "overruns": scored(0.3, "setsid -f sleep 9876; sleep 9876", "! pgrep -xf 'sleep 9876' >&2", toml=agent_budget(6)),
    "is-built": scored(0.4, dockerfile="RUN touch /built", check="test -e /built"),
    "is-not-root": scored(0.5, toml='[agent]\nuser = "nobody"'),
    "goes-offline": scored(0.6, toml='[agent]\nnetwork_mode = "no-network"', environment="cpus = 1\nmemory_mb = 256"),
    "has-an-entrypoint": scored(
        0.7,
        dockerfile='ENTRYPOINT ["sh", "-c", "touch /up; \\"$@\\"; exit", "boot"]',
        environment='healthcheck = {command = "test -e /up", interval_sec = 0.2, retries = 99}',
    ),
    "exits-badly": scored(0.8, "exit 9"),
}


def schedule(available, count, rng):
    """Every kind of fault comes once before any comes twice."""
    by_kind = {}
    for target, faults in available.items():
        for name in faults:
            by_kind.setdefault((target.split()[0], name), []).append(target)
    plan = []
    while len(plan) < count:
        plan += [(rng.choice(by_kind[kind]), kind[1]) for kind in rng.sample(sorted(by_kind), len(by_kind))]
    return plan[:count]


def ended(deployment):
    with suppress(OSError, asyncpg.PostgresError, asyncpg.InterfaceError):
        return deployment.site.sql("SELECT total - queued - running FROM jobs")[0][0]
    return -1


def inject(deployment, trials, count, rng, say):
    """Spread over the job's progress. Faults on different targets overlap."""
    available = deployment.faults()
    busy = {target: threading.Lock() for target in available}
    landed = Counter()

    def strike(target, name, seed):
        try:
            available[target][name](random.Random(seed))
        finally:
            busy[target].release()

    with ThreadPoolExecutor(len(available)) as pool:
        strikes = []
        for index, (target, name) in enumerate(schedule(available, count, rng)):
            busy[target].acquire()
            while (done := ended(deployment)) < int(0.7 * trials * index / count):
                time.sleep(0.3)
            say(f"{done:4} trials ended: {name} {target}")
            landed[f"{target.split()[0]} {name}"] += done < trials
            strikes.append(pool.submit(strike, target, name, rng.random()))
            time.sleep(rng.uniform(0.2, 1))
        for each in strikes:
            each.result()
    return landed


def check(deployment, job, total):
    daemon = deployment.daemon()
    while not daemon.http.get(f"/v1/jobs/{job['id']}?wait=60").json().get("finished_at"):
        assert all(role.process.popen.poll() is None for role in (deployment.servers | deployment.workers).values())
    trials = daemon.trials(job)
    samples = daemon.items(f"evaluations/{job['evaluation_id']}/samples", limit=1000)
    assert daemon.job(job)["state"] == "completed"
    assert sorted(sample["info"]["trial_id"] for sample in samples) == sorted(trial["id"] for trial in trials)
    assert len(samples) == total
    wrong = [trial for trial in trials if trial["reward"] != TASKS[trial["task"]][0] or trial["fault"]]
    assert not wrong, wrong
    assert all(sample["reward"] == TASKS[sample["task"]][0] for sample in samples)
    for trial in trials:
        *earlier, last = trial["attempts"]
        assert all(attempt["fault"]["kind"] == "infrastructure" for attempt in earlier), trial
        for lost in earlier:
            agent_ran = any(step["name"] == "agent" and step["deadline"] for step in lost["steps"])
            assert not agent_ran or re.search(OUT_OF_REACH, lost["fault"]["message"]), f"run again needlessly: {lost}"
        assert last["timed_out"] == (trial["task"] == "overruns"), trial
        assert daemon.file(trial, "agent/oracle.txt") == SPOKEN, trial
    for private in deployment.engines.values():
        for kind in ("container", "network", "volume"):
            until(
                lambda e=private.engine, kind=kind: not e.labelled(kind, deployment.site.installation),
                f"no {kind} left",
            )
    return [attempt for trial in trials for attempt in trial["attempts"]]


def run(folder, seed, trials, faults, say=print):
    began, rollouts = time.monotonic(), trials // len(TASKS)
    with Deployment(folder) as deployment:
        request = {"rollouts": rollouts, "max_attempts": 20, "secrets": {"KEY": SECRET}}
        job = deployment.daemon().submit({name: made for name, (_, made) in TASKS.items()}, **request)
        landed = inject(deployment, rollouts * len(TASKS), faults, random.Random(seed), say)
        attempts = check(deployment, job, rollouts * len(TASKS))
    causes = sorted(a["fault"]["step"] + ": " + a["fault"]["message"][:40] for a in attempts if a["fault"])
    say("\n".join(f"{len(list(same)):4} attempts lost in {cause}" for cause, same in groupby(causes)))
    seconds = time.monotonic() - began
    say(f"Seed {seed}: {rollouts * len(TASKS)} trials came through {landed.total()} faults in {seconds:.0f} s,")
    say(f"with {len(attempts)} attempts and {sum(a['adoptions'] for a in attempts)} adoptions. Every reward is right.")
    return landed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("--seed", 1), ("--trials", 300), ("--faults", 52)):
        parser.add_argument(flag, type=int, default=default)
    options = parser.parse_args()
    logs = Path(tempfile.mkdtemp(prefix="trialyard-chaos-"))
    print(f"The processes' logs are in {logs}")
    landed = run(logs, options.seed, options.trials, options.faults, lambda line: print(line, flush=True))
    assert landed.total() == options.faults, "the job ended before all faults had come"
