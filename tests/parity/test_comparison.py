"""What makes `make parity` fail, on job folders that are written here."""

import json

import pytest

from tests.parity.agents import AGENTS
from tests.parity.comparison import compare
from tests.parity.listed import Listed
from tests.parity.trials import Trial
from tests.parity.workload import OBSERVERS, SCRIPT, all_tasks
from tests.support.daemon import PROJECT
from tests.support.tasks import write

TASKS = all_tasks()
PAGE = """
## Differences from Harbor

| Matter | Cases |
|---|---|
| Unlike `wrong-answer` | `work-after-deadline`; `planted-reward`, `loop-writes-the-reward` (real agents) |

| Matter | Facts |
|---|---|
| A proxy | `env.*_PROXY` (agent, allowlist) |
"""


@pytest.fixture
def trial(tmp_path_factory):
    def make(reward, files=None, verified=True):
        rewards = None if reward is None else {"reward": reward}
        result = {"verifier_result": {"rewards": rewards}, "verifier": {"started_at": "now"} if verified else None}
        files = {SCRIPT: "", "agent/oracle.txt": ""} if files is None else files
        return Trial(write(tmp_path_factory.mktemp("trial"), files | {"result.json": json.dumps(result)}))

    return make


def problems(agent, harbor, trialyard):
    tasks = {name: TASKS[name] for name in harbor}
    findings = compare(AGENTS[agent], tasks, harbor, trialyard, Listed.read(PAGE))
    return [finding.problem for finding in findings if finding.problem]


@pytest.mark.parametrize(
    ("agent", "case", "theirs", "ours", "problem"),
    [
        ("oracle", "wrong-answer", 0, 0, None),
        ("oracle", "wrong-answer", 0, 1, "not listed"),
        ("oracle", "wrong-answer", 0, None, "not listed"),
        ("oracle", "work-after-deadline", 1, 0, None),
        ("oracle", "work-after-deadline", 0, 0, "listed, but the same"),
        ("oracle", "work-after-deadline", 1, None, "the case expects {'reward': 0}"),
        ("codex", "planted-reward", 1, 0, None),
        ("oracle", "planted-reward", 1, 0, "not listed"),
        ("oracle", "loop-writes-the-reward", 1, 1, None),
    ],
)
def test_rewards_must_differ_just_where_the_page_says(trial, agent, case, theirs, ours, problem):
    assert problems(agent, {case: trial(theirs)}, {case: trial(ours)}) == ([problem] if problem else [])


def test_equal_rewards_do_not_pass_if_a_trial_did_not_run(trial):
    name = "wrong-answer"
    assert problems("codex", {name: trial(0, files={"agent/codex.txt": ""})}, {name: trial(0)}) == ["did not run"]
    assert problems("oracle", {name: trial(None, verified=False)}, {name: trial(None)}) == ["did not run"]
    assert problems("oracle", {name: trial(0)}, {}) == ["did not run"]
    assert problems("oracle", {"observe-root": trial(1)}, {"observe-root": trial(1)}) == ["did not run"]


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ([("observe-root-allowlist", "agent")], []),
        ([], ["listed, but the same"]),
        (
            [("observe-root-allowlist", "agent"), ("observe-root-allowlist", "verifier"), ("observe-root", "agent")],
            ["not listed: agent of observe-root, verifier of observe-root-allowlist"],
        ),
    ],
)
def test_facts_must_differ_just_where_the_page_says(trial, places, expected):
    def observed(name, proxied):
        extra = {phase: "env.HTTP_PROXY=http://proxy\n" * ((name, phase) in proxied) for phase in ("agent", "verifier")}
        return trial(1, {SCRIPT: ""} | {f"{phase}/facts.txt": f"env.A=b\n{line}" for phase, line in extra.items()})

    harbor, trialyard = ({name: observed(name, proxied) for name in OBSERVERS} for proxied in ([], places))
    assert problems("codex", harbor, trialyard) == expected


def test_the_real_page_names_only_cases_that_are_run():
    listed = Listed.read((PROJECT / "docs/reference/harbor.md").read_text())
    assert listed.cases
    assert {entry.name for entry in listed.cases} <= TASKS.keys()
