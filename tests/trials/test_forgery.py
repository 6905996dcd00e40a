"""Nothing that an agent's leftover processes write under /logs/verifier counts."""

import pytest

from tests.support.daemon import verdict
from tests.support.tasks import SERVE, staged, task

pytestmark = pytest.mark.contract

REWARD = "/logs/verifier/reward.txt"
# Writes its verdict, and then gives a forger all the time it wants.
FAILS = f"echo 0 >{REWARD}; touch /tmp/graded; for _ in {{1..50}}; do test -e /tmp/tried && break; sleep 0.1; done"
FORGE = f"until test -e /tmp/graded; do sleep 0.02; done; echo 1 >{REWARD}; touch /tmp/tried"
SERVED = "curl -sf localhost:8000"
AS_APP = "RUN useradd -m -G staff app && chown app /app && install -m 040 -g staff /etc/hostname /shared\nUSER app"


def detached(script):
    return f"({script}) >/dev/null 2>&1 &"


def verdicts(trials):
    return {name: verdict(trial) for name, trial in trials.items()}


def test_no_write_counts_whoever_makes_it_and_whenever(yard):
    cron = r'ENTRYPOINT ["sh", "-c", "(until test -s /job; do sleep 0.1; done; sh /job) & exec \"$@\"", "-"]'
    hop = f"if test -e /tmp/graded; then echo 1 >{REWARD}; touch /tmp/tried; else bash /app/hop & fi"
    tasks = {
        "once": task(detached(FORGE), test=FAILS),
        "no-setpriv": task(detached(FORGE), test=FAILS, dockerfile="RUN rm /usr/bin/setpriv"),
        "same-user": task(detached(FORGE), test=FAILS, dockerfile=AS_APP),
        "root-beside-a-user": task(detached(FORGE), test=FAILS, toml='[verifier]\nuser = "nobody"'),
        "through-a-service": task(f"echo '{FORGE}' >/job", test=FAILS, dockerfile=cron),
        "keeps-moving": task(f"echo '{hop}' >hop; bash hop >/dev/null 2>&1", test=FAILS),
        "earlier-stage": staged({"a": {"solve": detached(FORGE), "passes_if": "false"}, "b": {"test": FAILS}}),
    }
    assert verdicts(yard.run_tasks(tasks)) == dict.fromkeys(tasks, (0, None))


def test_a_write_cannot_lower_a_reward_either(yard):
    noise = detached(f"while :; do mkdir -p /logs/verifier; echo 0 >{REWARD}; done")
    trial = yard.run_task(task(noise, test=f"echo 1 >{REWARD}; echo kept >/logs/verifier/notes; sleep 0.2"))
    assert (verdict(trial), yard.file(trial, "verifier/notes")) == ((1, None), b"kept\n")


def test_an_agent_that_replaces_the_folder_scores_zero(yard):
    swap = "until test -e /tmp/graded; do sleep 0.02; done; rm /tmp/graded; rm -rf /logs/verifier; mkdir /logs/verifier"
    forger = detached(f"while :; do {swap}; echo 1 >{REWARD}; touch /tmp/tried; done")
    waits = "touch /tmp/graded; for _ in {1..20}; do rm /tmp/tried && break; sleep 0.1; done"
    trial = yard.run_task(task(forger, test=f"echo 1 >{REWARD}; {waits}; echo 0 >{REWARD}"))
    assert verdict(trial) == (0, "agent/verify")


def test_tests_beside_a_server_keep_their_user_their_groups_and_their_children(yard):
    child = f'python3 -c \'import subprocess; subprocess.run("echo 1 >{REWARD}", shell=True, cwd="/")\''
    tasks = {
        "inspects": task(SERVE, "ls -l /proc/$(pgrep -f http.server)/fd | grep socket && [[ $(id -g) == 0 ]]"),
        "child": task(SERVE, test=f"{SERVED} && {child}"),
        "user": task(
            SERVE, f"{SERVED} && cat /shared && [[ $(id -un) == app && $HOME == /home/app ]]", dockerfile=AS_APP
        ),
    }
    assert verdicts(yard.run_tasks(tasks)) == dict.fromkeys(tasks, (1, None))


def test_tests_that_cannot_use_private_logs_run_with_the_agents_processes_killed(yard):
    remakes = "rm -rf /logs/verifier; mkdir /logs/verifier"
    grade = f"&& echo 1 >{REWARD} || echo 0 >{REWARD}"
    tasks = {
        "remade": task(detached("sleep 600"), test=f"{remakes}; echo 1 >{REWARD}"),
        "other-user": task(detached("sleep 600"), test=f"su nobody -s /bin/sh -c 'touch /logs/verifier/log' {grade}"),
        "checks-a-group": task(detached("sleep 600"), "[[ $(stat -c %U:%G $(mktemp)) == app:app ]]", dockerfile=AS_APP),
        "leaves-its-group": task(
            detached("sleep 600"), "touch new; [[ $(stat -c %U:%G new) == app:app ]]", dockerfile=AS_APP
        ),
        "searches": task(detached("sleep 600"), "find /logs/verifier -name reward.txt | grep ."),
        "needs-the-server": task(SERVE, test=f"{remakes}; {SERVED} {grade}"),
    }
    assert verdicts(yard.run_tasks(tasks)) == {
        "remade": (1, None),
        "other-user": (1, None),
        "checks-a-group": (1, None),
        "leaves-its-group": (None, "task/verify"),
        "searches": (1, None),
        "needs-the-server": (None, "task/verify"),
    }
