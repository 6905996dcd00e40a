"""Multi-step tasks."""

import signal

import pytest

from tests.support.daemon import verdict
from tests.support.engine import BASE_IMAGE
from tests.support.tasks import WAIT, staged, task

pytestmark = pytest.mark.contract


def scoring(rewards):
    return {"test": f"echo '{rewards}' >/logs/verifier/reward.json"}


def results(trial):
    return {stage["name"]: stage["rewards"] for stage in trial["attempts"][-1]["stages"]}


@pytest.mark.heavy
def test_stages_share_a_sandbox_and_each_has_its_own_files_and_settings(daemon):
    first = {
        "solve": "echo one >/logs/agent/note; touch a; setsid -f sleep 601",
        "passes_if": "test -e a -a -e /tests/common -a $MODE = first",
        "toml": 'verifier.env.MODE = "first"',
    }
    second = {
        "solve": "ls /tests /logs/{agent,verifier} /.trialyard/verify-0 | grep -c '^[a-z]'"
        "; cat given prepared; sleep 600",
        "passes_if": "test -e a -a $MODE = task && pgrep -f 'sleep 60[1]'",
        "toml": 'agent.timeout_sec = 2\nhealthcheck = { command = "test -e prepared" }',
        "files": {"workdir/given": "given\n", "workdir/setup.sh": "echo prepared >prepared\r\n"},
    }
    made = staged({"one": first, "two": second}, '[verifier.env]\nMODE = "task"', files={"tests/common": ""})
    trial = daemon.run_task(made)
    (attempt,) = trial["attempts"]
    assert (verdict(trial), results(trial)) == ((1, None), {"one": {"reward": 1}, "two": {"reward": 1}}), daemon.log(
        trial
    )
    assert ([stage["timed_out"] for stage in attempt["stages"]], attempt["timed_out"]) == ([False, True], True)
    assert daemon.file(trial, "steps/two/agent/oracle.txt") == b"0\ngiven\nprepared\n"
    assert [path for path in daemon.files(trial) if path.endswith("note")] == ["steps/one/agent/note"]


def test_how_the_stages_make_the_reward(daemon):
    half, whole = scoring('{"reward": 0.5, "style": 1}'), scoring('{"reward": 1}')
    tasks = {
        "mean": staged({"a": half | {"toml": "min_reward = 0.5"}, "b": whole}),
        "final": staged({"a": whole, "b": half}, 'multi_step_reward_strategy = "final"'),
        "gated": staged({"a": half | {"toml": "min_reward = { absent = 0 }"}, "b": whole}),
        "ungradable": staged({"a": whole, "b": {"test": "true"}}),
        "unprepared": staged({"a": whole, "b": whole | {"files": {"workdir/setup.sh": "exit 3"}}}),
        "no-user": staged({"a": whole, "b": whole | {"toml": 'agent.user = "absent"'}}),
        "wrecked": staged({"a": whole, "b": whole | {"solve": "rm /usr/bin/bash"}, "c": whole, "d": whole}),
        "builds-on-a-failure": staged({"a": half, "b": whole | {"files": {"workdir/setup.sh": "cp made copy"}}}),
        "no-workdir": staged(
            {"a": half | {"solve": "cd /; rm -r app; touch app"}, "b": {"files": {"workdir/x": ""}}},
            'verifier.environment_mode = "separate"',
        ),
    }
    assert {
        name: (trial["rewards"], verdict(trial)[1], "".join(results(trial)))
        for name, trial in daemon.run_tasks(tasks).items()
    } == {
        "mean": ({"reward": 0.75, "style": 0.5}, None, "ab"),
        "final": ({"reward": 0.5, "style": 1}, None, "ab"),
        "gated": ({"reward": 0.5, "style": 1}, None, "a"),
        "ungradable": (None, "task/verify", "ab"),
        "unprepared": (None, "task/stage_setup", "ab"),
        "no-user": (None, "task/agent", "ab"),
        "wrecked": ({"reward": 0.25}, "agent/seal", "ab"),
        "builds-on-a-failure": ({"reward": 0.5, "style": 1}, None, "ab"),
        "no-workdir": ({"reward": 0.5, "style": 1}, None, "ab"),
    }


@pytest.mark.heavy
def test_an_adopter_goes_on_in_the_stage_at_hand(engine_site):
    daemon, first = engine_site.serve(slots=0), engine_site.worker()
    own_grader = {"toml": 'verifier.environment_mode = "separate"\nartifacts = ["runs"]'}
    stages = {
        "a": {"solve": "echo a >>runs", "passes_if": "grep a runs"} | own_grader,
        "b": {"solve": f"echo b >>runs; {WAIT}", "passes_if": "test $(wc -l <runs) = 2"},
    }
    job, trial = daemon.start_agent(staged(stages))
    assert len(engine_site.containers()) == 1
    first.stop(signal.SIGKILL)
    engine_site.worker()
    daemon.release(trial)
    trial = daemon.result(job)
    assert (verdict(trial), len(results(trial)), [attempt["adoptions"] for attempt in trial["attempts"]]) == (
        (1, None),
        2,
        [1],
    )


OWNED = """RUN mkdir -p notes/deep && touch notes/deep/given run.sh && chown -R 1234:56 . \\
    && chmod 2770 notes && chmod 700 notes/deep && chmod 660 notes/deep/given run.sh"""
LAID_OVER = {"notes/deep/given": "new\n", "notes/added/file": "", "run.sh": ""}
DESCRIBES = "stat -c '%n %u:%g %a' . notes notes/deep notes/deep/given run.sh notes/added/file; cat notes/deep/given"
AS_BEFORE = [
    *(". 1234:56 755", "notes 1234:56 2770", "notes/deep 1234:56 700", "notes/deep/given 1234:56 660"),
    *("run.sh 1234:56 770", "notes/added/file 0:0 644", "new"),
]


@pytest.mark.parametrize(
    "more",
    ["", "RUN truncate -s 20M a notes/a", "WORKDIR /\nRUN mv app real && ln -s real app\nWORKDIR /app"],
    ids=["small", "too large to list", "a link"],
)
def test_what_a_stages_files_are_laid_over_keeps_its_owner_and_mode(daemon, more):
    stage = {"solve": DESCRIBES, "files": {f"workdir/{path}": text for path, text in LAID_OVER.items()}}
    trial = daemon.run_task(staged({"one": stage}, dockerfile=f"{OWNED}\n{more}"))
    assert daemon.file(trial, "steps/one/agent/oracle.txt").decode().splitlines() == AS_BEFORE


def test_what_the_environment_folder_is_laid_over_keeps_its_owner_and_mode(daemon):
    settings = f'[environment]\ndocker_image = "{BASE_IMAGE}"\nworkdir = "/var"'
    files = {"task.toml": settings, "environment/tmp/given": "", "environment/mail/given": ""}
    trial = daemon.run_task(task("stat -c '%G %a' tmp mail; ls tmp/given", files=files))
    assert daemon.file(trial, "agent/oracle.txt") == b"root 1777\nmail 2775\ntmp/given\n"
