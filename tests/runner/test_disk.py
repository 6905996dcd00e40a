"""A sandbox's disk allowance, and a disk that is full."""

import pytest

from tests.support.daemon import steps, verdict
from tests.support.tasks import task

pytestmark = pytest.mark.contract

SMALL = "storage_mb = 20"
# /dev/full answers every write as a full disk does.
FULL_FOR_A_WHILE = (
    """cd /.trialyard/agent; ln -sf /dev/full room; until grep -q ' 1$' disk; do sleep 0.1; done; rm room"""
)


def test_an_agent_that_passes_its_allowance_scores_zero_and_is_not_run_again(daemon):
    write = "head -c 30M /dev/zero >"
    tasks = {
        "at-its-end": task(f"{write}large", environment=SMALL),
        "while-it-runs": task(f"{write}/tmp/large; sleep 600", environment=SMALL),
        "in-a-volume": task(f"{write}/data/large", environment=SMALL, dockerfile="VOLUME /data"),
    }
    for trial in daemon.run_tasks(tasks).values():
        (attempt,) = trial["attempts"]
        assert (verdict(trial), attempt["timed_out"], "verify" in steps(trial)) == ((0, "agent/agent"), False, False)
        assert "disk allowance of 20 MB" in trial["fault"]["message"]
    assert [worker["state"] for worker in daemon.items("workers")] == ["active"]


def test_a_job_can_give_another_allowance(daemon):
    trial = daemon.run_task(task("head -c 30M /dev/zero >large", environment=SMALL), storage_mb=40)
    assert (verdict(trial), daemon.get(f"jobs/{trial['job_id']}")["pin"]["overrides"]["storage_mb"]) == ((1, None), 40)


def test_a_version_that_was_stored_without_its_allowance_still_has_it(daemon):
    name = daemon.push({"stored-without": task("head -c 30M /dev/zero >large", environment=SMALL)})
    daemon.site.sql(
        "UPDATE tasks SET spec = (spec::jsonb #- '{environment,storage_mb}')::json WHERE name = 'stored-without'"
    )
    assert verdict(daemon.result(daemon.post("jobs", {"benchmark": name, "agent": "oracle"}))) == (0, "agent/agent")


def test_only_the_space_that_the_agent_takes_counts(daemon):
    solve = "truncate -s 50G sparse; head -c 12M /dev/zero >a; ln a b"
    made = task(solve, "head -c 30M /dev/zero >tools", environment=SMALL)
    assert verdict(daemon.run_task(made)) == (1, None)


def test_a_trial_that_fails_after_a_full_disk_is_retried_and_one_that_passes_stands(engine_site):
    tasks = {"fails": task(FULL_FOR_A_WHILE, "false"), "passes": task(FULL_FOR_A_WHILE)}
    trials = engine_site.serve().run_tasks(tasks, max_attempts=2)
    assert {name: (verdict(trial), len(trial["attempts"])) for name, trial in trials.items()} == {
        "fails": ((None, "infrastructure/agent"), 2),
        "passes": ((1, None), 1),
    }
