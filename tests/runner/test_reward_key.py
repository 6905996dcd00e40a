"""Which of a verifier's rewards is the score, on a real engine."""

import json

import pytest

from tests.support.daemon import verdict
from tests.support.job_folders import send
from tests.support.tasks import staged, task

pytestmark = pytest.mark.contract


def writes(**rewards):
    return f"echo '{json.dumps(rewards)}' >/logs/verifier/reward.json"


COUNTS = writes(total_tests=12, passed=0)


def test_a_count_is_not_taken_for_the_score(daemon):
    trials = daemon.run_tasks(
        {
            "counts": task(test=COUNTS),
            "beside-text": task(test=f"{COUNTS}; echo 0 >/logs/verifier/reward.txt"),
            "other-keys": staged({"a": {"test": writes(built=1)}, "b": {"test": writes(accuracy=0.5, cases=40)}}),
        }
    )
    assert {name: verdict(trial) for name, trial in trials.items()} == {
        "counts": (None, "task/verify"),
        "beside-text": (0, None),
        "other-keys": (0.75, None),
    }
    assert '"total_tests", "passed"' in trials["counts"]["fault"]["message"]


def test_a_named_key_scores_trials_and_stages_and_travels_with_an_export(daemon):
    half, whole = ({"test": writes(reward=1, passed=passed)} for passed in (0.5, 1))
    tasks = {
        "counts": task(test=COUNTS),
        "lacks-it": task(),
        "fails-early": task(passes_if="false"),
        "stages": staged({"a": half, "b": whole}),
        "unprepared": staged({"a": half, "b": whole | {"files": {"workdir/setup.sh": "exit 3"}}}),
    }
    wanted = {"counts": 0, "lacks-it": None, "fails-early": 0, "stages": 0.75, "unprepared": 0.5}
    shown = daemon.site.run(
        "run", "-d", daemon.push(tasks), "-a", "oracle", "--reward-key", "passed", url=daemon.url
    ).stdout
    job = daemon.get("jobs", limit=1)["items"][0]
    trials = {trial["task"]: trial for trial in daemon.trials(job)}
    assert {name: trial["reward"] for name, trial in trials.items()} == wanted
    assert [stage["reward"] for stage in trials["stages"]["attempts"][-1]["stages"]] == [0.5, 1]
    assert (job["pin"]["reward_key"], "scored by 'passed'" in shown) == ("passed", True)
    assert "rewards.reward" in daemon.site.run("export", job["id"], "-f", "csv", url=daemon.url).stdout

    (copy,) = send(daemon, daemon.http.get(f"/v1/evaluations/{job['evaluation_id']}/export").content).json()["items"]
    samples = daemon.items(f"evaluations/{copy['id']}/samples")
    assert (copy["pin"]["reward_key"], {each["task"]: each["reward"] for each in samples}) == ("passed", wanted)


def test_a_regrade_keeps_the_key_unless_it_names_another(daemon):
    made = task(test=writes(reward=0.25, style=0.5, tests=1), toml='verifier.environment_mode = "separate"')
    first = daemon.finish(daemon.submit({"a": made}, reward_key="style"))
    asked = ({}, {"reward_key": "tests"}, {"reward_key": None})
    jobs = [daemon.post(f"jobs/{first['id']}/regrade", request) for request in asked]
    assert [(job["pin"]["reward_key"], daemon.result(job)["reward"]) for job in jobs] == [
        *(("style", 0.5), ("tests", 1), (None, 0.25))
    ]
