"""Each row of the policy table, on a real engine."""

import pytest

from tests.support.daemon import steps, verdict
from tests.support.tasks import agent_budget, task

pytestmark = pytest.mark.contract

BOTH = pytest.mark.parametrize("policy", ["standard", "strict"])
DAEMONIZE = "setsid -f sleep 9876 >/dev/null 2>&1"
ONLY_BASH = "RUN cd /usr/bin && rm timeout setsid ps tar pkill kill head cat tail truncate"


def test_a_job_ends_as_a_final_evaluation_with_a_sample_for_each_trial(daemon):
    tasks = {
        "passes": task(),
        "fails": task(passes_if="false"),
        "named": task(test="""echo '{"zebra": 0.5, "ant": 1}' >/logs/verifier/reward.json"""),
        "silent": task(test="true"),
    }
    job = daemon.finish(daemon.submit(tasks))
    assert (job["state"], job["counts"]["graded"], job["counts"]["ungraded"]) == ("completed", 3, 1)
    evaluation = daemon.get(f"evaluations/{job['evaluation_id']}")
    metrics = evaluation["metrics"]
    assert (evaluation["state"], metrics["n"], metrics["graded"], metrics["avg_reward"]) == ("completed", 4, 3, 0.5)
    assert job["score"] == {"graded": 3, "correct": metrics["correct"], "avg_reward": 0.5}
    assert metrics["sub_rewards"] == {"reward": 0.5, "zebra": 0.5, "ant": 1}
    samples = {sample["task"]: sample for sample in daemon.items(f"evaluations/{evaluation['id']}/samples")}
    assert {name: (sample["reward"], sample["correct"]) for name, sample in samples.items()} == {
        "passes": (1, True),
        "fails": (0, False),
        "named": (0.5, False),
        "silent": (None, None),
    }
    assert list(samples["named"]["rewards"]) == ["zebra", "ant"]
    assert samples["silent"]["info"]["fault"]["kind"] == "task"


def test_an_attempt_records_its_steps_budgets_engine_and_image(daemon):
    trial = daemon.run_task(task("exit 7", toml=agent_budget(40)), timeout_multiplier=2)
    (attempt,) = trial["attempts"]
    assert [(step["name"], step["budget_sec"], step["outcome"]) for step in attempt["steps"]] == [
        ("prepare", 600, "ok"),
        ("image", 1200, "ok"),
        ("start", 600, "ok"),
        ("agent", 80, "ok"),
        ("seal", 600, "ok"),
        ("verify", 1200, "ok"),
        ("collect", 600, "ok"),
        ("remove", 600, "ok"),
    ]
    assert (trial["reward"], attempt["exit_code"], attempt["timed_out"]) == (1, 7, False)
    assert attempt["image"]["id"].startswith("sha256:")
    assert attempt["engine"]["version"] == daemon.site.engine_version()
    (event,) = [e for e in daemon.process.events("attempt.started") if e["attempt_id"] == attempt["id"]]
    assert (event["job_id"], event["trial_id"]) == (trial["job_id"], trial["id"])


def test_nop_does_nothing_and_never_sees_the_solution(daemon):
    trial = daemon.run_task(task("touch done", "[[ ! -e done && ! -e /solution ]]"), agent="nop")
    assert verdict(trial) == (1, None)


@pytest.mark.parametrize(("policy", "reward"), [("standard", 1), ("strict", 0)])
def test_background_processes_are_listed_and_live_on_only_under_standard(daemon, policy, reward):
    trial = daemon.run_task(
        task(f"{DAEMONIZE}; until pgrep -xf 'sleep 9876'; do :; done", "pgrep -xf 'sleep 9876'"), policy=policy
    )
    assert verdict(trial) == (reward, None)
    assert [process["command"] for process in trial["attempts"][0]["background_processes"]] == ["sleep 9876"]


def test_an_overrun_kills_all_that_the_agent_started_and_spares_the_tasks_services(daemon):
    trial = daemon.run_task(
        task(
            f"{DAEMONIZE}; su nobody -s /bin/sh -c '{DAEMONIZE}'; trap '' TERM; sleep 9876",
            "! pgrep -xf 'sleep 9876' && pgrep -xf 'sleep 5432'",
            toml=agent_budget(2),
            dockerfile='ENTRYPOINT ["bash", "-c", "sleep 5432 & exec \\"$@\\"", "boot"]',
        )
    )
    (attempt,) = trial["attempts"]
    assert (verdict(trial), attempt["timed_out"], attempt["exit_code"]) == ((1, None), True, 124)


def test_under_strict_an_overrun_is_a_zero_and_is_not_verified(daemon):
    trial = daemon.run_task(task("echo so-far; sleep 600", toml=agent_budget(2)), policy="strict")
    assert (verdict(trial), trial["attempts"][0]["exit_code"]) == ((0, None), 124)
    assert "verify" not in steps(trial)
    assert daemon.file(trial, "agent/oracle.txt") == b"so-far\n"


@pytest.mark.parametrize(
    "solve",
    [
        "kill -KILL -1; sleep 600",
        "kill -STOP -1; sleep 600",
        "rm -rf /.trialyard /tmp/* /logs; sleep 600",
        "echo '0 1.00' >/.trialyard/agent/status; sleep 600",
        """echo 'echo >>/app/ticks; bash /app/hop &' >hop; bash hop; sleep 600""",
        "for _ in {1..300}; do sleep 600 & done; wait",
    ],
    ids=["kills-the-watchdog", "freezes-it", "erases-its-state", "forges-its-status", "keeps-moving", "many"],
)
@pytest.mark.sampled(every=2)
def test_the_deadline_holds_against_an_agent_that_resists(daemon, solve):
    quiet = '! pgrep -xf "sleep 600" && touch ticks && a=$(wc -l <ticks) && sleep 0.5 && [[ $a == $(wc -l <ticks) ]]'
    trial = daemon.run_task(task(solve, quiet, toml=agent_budget(2)))
    assert (verdict(trial), len(trial["attempts"]), trial["attempts"][0]["timed_out"]) == ((1, None), 1, True)


def test_the_deadline_holds_in_an_image_with_no_tools(daemon):
    alive = (
        "for line in /proc/[0-9]*/cmdline; do mapfile -d '' words <$line; [[ ${words[1]} == infinity ]] && exit; done"
    )
    solve = "printf 'a\\0b%9000s' c; sleep infinity & sleep infinity"
    test = f"{alive}; echo 1 >/logs/verifier/reward.txt"
    trial = daemon.run_task(task(solve, test=test, toml=agent_budget(2), dockerfile=ONLY_BASH))
    assert (verdict(trial), trial["attempts"][0]["timed_out"]) == ((1, None), True)
    assert daemon.file(trial, "agent/oracle.txt") == b"a\0b" + b"c".rjust(9000)


@BOTH
@pytest.mark.parametrize(
    ("solve", "dockerfile"),
    [
        ("echo last-words; pkill -xf 'sleep 5432'; sleep 600", 'ENTRYPOINT ["sh", "-c", "sleep 5432; exit"]'),
        ("echo last-words; rm /usr/bin/bash", None),
        ("echo last-words; chmod 644 .", "RUN chown nobody .\nUSER nobody"),
    ],
    ids=["kills-the-entrypoint", "deletes-bash", "locks-the-verifier-out"],
)
@pytest.mark.sampled(every=2)
def test_an_agent_that_ends_its_sandbox_cannot_erase_its_zero(daemon, policy, solve, dockerfile):
    trial = daemon.run_task(task(solve, dockerfile=dockerfile), policy=policy)
    assert (trial["state"], trial["reward"], trial["fault"]["kind"], len(trial["attempts"])) == (
        "graded",
        0,
        "agent",
        1,
    )
    assert b"last-words" in daemon.file(trial, "agent/oracle.txt")


def test_an_entrypoint_that_fails_by_itself_is_not_the_agents_zero(daemon):
    trial = daemon.run_task(task("sleep 600", dockerfile='ENTRYPOINT ["sh", "-c", "sleep 2; echo no-config; exit 3"]'))
    assert (trial["reward"], trial["fault"]["kind"], "no-config" in trial["fault"]["message"]) == (None, "task", True)


@pytest.mark.parametrize(
    ("solve", "test", "expected"),
    [
        (DAEMONIZE, "pkill -xf 'sleep 5432'; sleep 600", (None, "task/verify")),
        (
            "(until test -e /tests/ran; do sleep 0.1; done; pkill -xf 'sleep 5432') &",
            "touch /tests/ran; sleep 3",
            (0, "agent/verify"),
        ),
    ],
    ids=["by-the-verifier", "by-what-the-agent-left"],
)
@pytest.mark.sampled(every=2)
def test_a_sandbox_that_ends_during_grading_is_blamed_on_whoever_ended_it(daemon, solve, test, expected):
    made = task(solve, test=test, dockerfile='ENTRYPOINT ["sh", "-c", "sleep 5432; exit"]')
    assert verdict(daemon.run_task(made)) == expected


def test_an_agent_that_gets_its_sandbox_killed_for_memory_scores_zero(daemon):
    # Memory in /dev/shm belongs to no process, so the kernel goes on until it has killed PID 1.
    solve = "echo 1000 >/proc/1/oom_score_adj; head -c 60M /dev/zero >/dev/shm/x; sleep 600"
    trial = daemon.run_task(task(solve, environment="memory_mb = 40"))
    assert (verdict(trial), trial["attempts"][0]["out_of_memory"]) == ((0, "agent/agent"), True)


def test_a_child_that_is_killed_for_memory_is_reported_and_still_graded(daemon):
    tasks = {
        "greedy": task("python3 -c 'b = bytes([1]) * 600_000_000'", environment="memory_mb = 64"),
        "modest": task(),
    }
    trials = daemon.run_tasks(tasks)
    assert {name: (t["reward"], t["attempts"][0]["out_of_memory"]) for name, t in trials.items()} == {
        "greedy": (1, True),
        "modest": (1, False),
    }


@pytest.mark.parametrize(
    "solve",
    [
        "rm -rf /app /logs /tmp",
        "rm -rf /logs; touch /logs /tests",
        "mkdir /mine; echo 1 >/mine/reward.txt; rm -r /logs/verifier; ln -s /mine /logs/verifier; ln -s /mine /tests",
        "cd /.trialyard; mkdir verify; cd verify; echo '1 1 1 1.00' >process; echo '0 1.00' >status; touch output",
        "kill -TERM -1",
        "kill -KILL -1; seq 100000",
        "while :; do head -c 20M /dev/zero >/logs/artifacts/changing; done &",
    ],
    ids=[
        "deletes-folders",
        "files-for-folders",
        "links",
        "plants-verifier-state",
        "ends-all",
        "kills-all",
        "keeps-writing",
    ],
)
@pytest.mark.sampled(every=2)
def test_an_agent_cannot_get_out_of_being_graded(daemon, solve):
    trial = daemon.run_task(task(solve, passes_if="false", toml=agent_budget(60)))
    assert (verdict(trial), len(trial["attempts"]), trial["attempts"][0]["timed_out"]) == ((0, None), 1, False)


@pytest.mark.parametrize(("policy", "expected"), [("standard", (None, "task/verify")), ("strict", (0, None))])
def test_a_verifier_that_overruns(daemon, policy, expected):
    test = "echo so-far; echo 1 >/logs/verifier/reward.txt; sleep 600"
    trial = daemon.run_task(task(test=test, toml="[verifier]\ntimeout_sec = 2"), policy=policy)
    assert (verdict(trial), steps(trial)["verify"]["exit_code"], len(trial["attempts"])) == (expected, 124, 1)
    assert daemon.file(trial, "verifier/test-stdout.txt") == b"so-far\n"


def test_a_job_in_which_nothing_was_graded_has_failed(daemon):
    job = daemon.finish(daemon.submit({"a": task(test="ln -s /etc/hostname /logs/verifier/reward.txt")}))
    assert job["state"] == daemon.get(f"evaluations/{job['evaluation_id']}")["state"] == "failed"


def test_cancelling_ends_the_agent_removes_its_sandbox_and_keeps_its_output(daemon):
    job = daemon.submit({"a": task(f"echo kept >/logs/agent/notes; {DAEMONIZE}; echo working; sleep 600")})
    sandbox = daemon.await_log(daemon.trials(job)[0], "working")["attempts"][0]["sandbox"]
    assert daemon.site.runs(sandbox)
    daemon.post(f"jobs/{job['id']}/cancel")
    assert daemon.finish(job)["state"] == "cancelled"
    assert not daemon.site.runs(sandbox)
    (trial,) = daemon.trials(job)
    assert (trial["state"], verdict(trial), steps(trial)["agent"]["outcome"]) == (
        "cancelled",
        (None, None),
        "cancelled",
    )
    assert (daemon.file(trial, "agent/oracle.txt"), daemon.file(trial, "agent/notes")) == (b"working\n", b"kept\n")
