"""Workers that die, freeze and come back."""

import signal
import socket
from datetime import datetime
from functools import partial

import pytest

from tests.support.daemon import steps, verdict
from tests.support.tasks import LARGE_TESTS, LEAVE_ARTIFACT, WAIT, agent_budget, replacing_rm, task
from tests.support.waiting import until

pytestmark = pytest.mark.contract

COUNTS_ITS_RUNS = "echo ran >>/runs; wc -l </runs >/logs/verifier/reward.txt"
QUICK = {"lease_sec": 2, "failover_sec": 2}
SECRET = "sk-0123456789"
# The secret is half written when the worker goes, and the verifier passes only an agent that ran once.
ONCE = task(
    'echo ran >>runs; seq 20000; echo working; printf "${KEY:0:6}"; '
    'until test -e /go; do sleep 0.2; done; echo "${KEY:6}"; seq 5',
    "echo graded; [[ $(<runs) == ran ]]",
)
WHOLE_LOG = "==> agent\n{}\nworking\n[REDACTED]\n1\n2\n3\n4\n5\n\n==> verify\ngraded\n".format(
    "\n".join(map(str, range(1, 20001)))
)


def elsewhere(proxy):
    """Makes the engine behind the proxy pass for another one."""
    proxy.add(r"GET \S+/info", rewrite=lambda info: info | {"ID": "another"})
    return {"DOCKER_HOST": proxy.url}


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.sampled(every=2)
def test_serve_on_the_embedded_postgres_carries_on_after_a_restart(embedded_site, number):
    # A lease this long shows that a restart on the same home does not wait for it.
    first = embedded_site.serve(lease_sec=3600)
    job, before = first.start_agent(ONCE, secrets={"KEY": SECRET})
    first.process.stop(number)
    second = embedded_site.serve()
    second.process.await_event("attempt.adopted")
    second.release(before)
    after = second.result(job)
    (attempt,) = after["attempts"]
    assert (verdict(after), attempt["adoptions"]) == ((1, None), 1)
    assert (attempt["id"], attempt["sandbox"]) == (before["attempts"][0]["id"], before["attempts"][0]["sandbox"])
    assert steps(after)["agent"]["deadline"] == steps(before)["agent"]["deadline"]
    assert second.log(after) == WHOLE_LOG


def test_another_worker_on_the_engine_adopts_and_the_one_that_wakes_up_late_disturbs_nothing(engine_site):
    daemon = engine_site.serve(slots=0)
    late = engine_site.worker(lease_sec=2)
    job, trial = daemon.start_agent(ONCE, secrets={"KEY": SECRET})
    late.send(signal.SIGSTOP)
    engine_site.worker(worker_name="successor").await_event("attempt.adopted")
    late.send(signal.SIGCONT)
    late.await_event("attempt.lease_lost")
    daemon.release(trial)
    trial = daemon.result(job)
    assert (verdict(trial), [attempt["worker"] for attempt in trial["attempts"]]) == ((1, None), ["successor"])
    assert daemon.log(trial) == WHOLE_LOG


def test_a_restart_gives_the_agent_only_what_is_left_of_its_budget(engine_site):
    daemon, worker = engine_site.serve(slots=0), engine_site.worker()
    # Appended, because the kill could fall between emptying a file and writing it.
    solve = "while :; do echo $SECONDS >>lived; ((SECONDS >= 8)) && echo working; sleep 0.2; done"
    job, _ = daemon.start_agent(task(solve, test="tail -n1 lived >/logs/verifier/reward.txt", toml=agent_budget(10)))
    worker.stop(signal.SIGKILL)
    engine_site.worker()
    trial = daemon.result(job)
    assert (trial["reward"] in (8, 9, 10, 11), trial["attempts"][0]["timed_out"], len(trial["attempts"])) == (
        True,
        True,
        1,
    )


@pytest.mark.heavy
def test_a_deadline_that_passes_with_no_worker_still_stops_the_agent(engine_site):
    daemon, worker = engine_site.serve(slots=0), engine_site.worker()
    solve = "setsid -f sleep 9876; echo working; sleep 9876"
    job, trial = daemon.start_agent(task(solve, toml=agent_budget(8)))
    worker.stop(signal.SIGKILL)
    until(
        lambda: "9876" not in engine_site.inside(trial["attempts"][0]["sandbox"], "ps", "-eo", "args"), "the watchdog"
    )
    engine_site.worker()
    trial = daemon.result(job)
    assert (verdict(trial), trial["attempts"][0]["exit_code"]) == ((1, None), 124)


@pytest.mark.heavy
def test_an_agent_that_ended_in_time_while_no_worker_was_there_has_not_timed_out(engine_site):
    daemon, worker = engine_site.serve(slots=0), engine_site.worker()
    job, trial = daemon.start_agent(task(f"{WAIT}; exit 5", toml=agent_budget(15)))
    worker.stop(signal.SIGKILL)
    daemon.release(trial)
    deadline = datetime.fromisoformat(steps(trial)["agent"]["deadline"])
    until(lambda: datetime.now(deadline.tzinfo) > deadline)
    engine_site.worker()
    agent = steps(daemon.result(job))["agent"]
    assert (agent["outcome"], agent["exit_code"], datetime.fromisoformat(agent["finished_at"]) < deadline) == (
        "ok",
        5,
        True,
    )


@pytest.mark.parametrize(
    ("call", "after"),
    [
        (r"POST \S+/containers/\S+/start", None),
        (r"POST \S+/exec/\w+/start run /.trialyard/agent", None),
        (r"POST \S+/exec/\w+/start /.trialyard/sealed", None),
        (r"POST \S+/exec/\w+/start run /.trialyard/verify", None),
        (r"PUT \S+/archive", "sealed"),
        (r"GET \S+/exec/\w+/json run /.trialyard/verify", None),
        (r"GET \S+/archive", None),
        (r"DELETE \S+/containers/", None),
    ],
    ids=["start", "launch", "seal", "seal and verify", "tests", "verify", "collect", "remove"],
)
@pytest.mark.sampled(every=3)
def test_a_worker_that_is_killed_in_any_step_is_followed_by_one_that_goes_on_from_there(
    engine_site, proxy, call, after
):
    stuck = proxy.add(call, after=after, hang=True, times=1)
    first = engine_site.serve(env={"DOCKER_HOST": proxy.url})
    solve, passes_if = "echo ran | tee -a runs", "echo graded | tee -a runs; [[ $(wc -l <runs) == 2 ]]"
    step_by_step = task(f"{solve}; {LEAVE_ARTIFACT}", passes_if, files=LARGE_TESTS)
    job = first.submit({"only": step_by_step if "archive" in call or "sealed" in call else task(solve, passes_if)})
    until(stuck.hit.is_set)
    first.process.stop(signal.SIGKILL)
    second = engine_site.serve()
    trial = second.result(job)
    assert (verdict(trial), len(trial["attempts"]), engine_site.containers()) == ((1, None), 1, [])
    assert second.log(trial) == "==> agent\nran\n\n==> verify\ngraded\n"


def killed_while_sealing(site, **made):
    """Returns the job, and a way to run programs in its sandbox. The seal goes on once /go is there."""
    first = site.serve()
    job = first.submit({"only": task(**replacing_rm(f"test -e /held || {{ echo $$ >/held; {WAIT}; }}"), **made)})
    path = f"trials/{first.trials(job)[0]['id']}"
    sandbox = until(lambda: next((each["sandbox"] for each in first.get(path)["attempts"]), None))
    inside = partial(site.inside, sandbox, check=False)
    until(lambda: inside("ls", "/held"))
    first.process.stop(signal.SIGKILL)
    return job, inside


def test_a_verifier_that_started_with_no_worker_there_is_not_run_again(engine_site):
    job, inside = killed_while_sealing(engine_site, test=COUNTS_ITS_RUNS)
    inside("touch", "/go")
    until(lambda: inside("cat", "/runs"))
    assert verdict(engine_site.serve().result(job)) == (1, None)


def test_a_verifier_that_ended_its_sandbox_with_no_worker_there_is_not_held_against_the_agent(engine_site):
    # It forks only once. A child would give the verifier private logs, and such a one does not start with the seal.
    entrypoint = r'ENTRYPOINT ["bash", "-pc", "trap \"exit 1\" TERM; exec 9<> <(:); while :; do read -t1 -u9; done"]'
    job, inside = killed_while_sealing(engine_site, test="kill -TERM 1; sleep 20", dockerfile=entrypoint)
    inside("touch", "/go")
    until(lambda: not inside("echo", "there"))
    assert verdict(engine_site.serve().result(job)) == (None, "task/seal")


def test_an_adopter_waits_for_a_seal_that_is_still_at_work(engine_site):
    job, inside = killed_while_sealing(engine_site, test=f"{COUNTS_ITS_RUNS}; touch /go; while pgrep -x rm; do :; done")
    second = engine_site.serve()
    # Seen several times, since a call that does not wait is there for a moment too.
    waiting = "for pid in $(pgrep -f 'sealed-[0-9]'); do test $pid -gt $(cat /held) && echo $pid; done"
    for _ in range(10):
        until(lambda: inside("bash", "-c", waiting) or inside("cat", "/runs"))
    inside("touch", "/go")
    assert verdict(second.result(job)) == (1, None)


@pytest.mark.parametrize(
    ("call", "policy"),
    [("run /.trialyard/verify", "standard"), ("/.trialyard/sealed", "strict"), ("reap", "strict")],
    ids=["both", "seal", "stop"],
)
@pytest.mark.sampled(every=3)
def test_a_seal_or_a_stop_that_arrives_late_does_not_disturb_the_verifier(engine_site, proxy, call, policy):
    late = proxy.add(rf"POST \S+/exec/\w+/start {call}", hang=True, times=1)
    first = engine_site.serve(env={"DOCKER_HOST": proxy.url})
    job = first.submit({"only": task(passes_if=f"{WAIT}; test -e /tests/test.sh")}, policy=policy)
    until(late.hit.is_set)
    first.process.stop(signal.SIGKILL)
    second = engine_site.serve()
    trial = second.await_log(second.trials(job)[0], "working")
    proxy.deliver(proxy.seen(late.pattern)[0])
    second.release(trial)
    assert verdict(second.result(job)) == (1, None)


@pytest.mark.heavy
def test_a_trial_whose_worker_stays_away_runs_elsewhere_and_the_late_worker_cleans_up(engine_site, proxy):
    daemon = engine_site.serve(slots=0, **QUICK)
    late = engine_site.worker(worker_name="late", **QUICK)
    job, stranded = daemon.start_agent(task(WAIT))
    late.send(signal.SIGSTOP)
    # From another host the stranded sandbox could not be seen, let alone swept.
    proxy.add(r"GET \S+/containers/json", rewrite=lambda _: [])
    engine_site.worker(worker_name="other", env=elsewhere(proxy))
    until(lambda: len(daemon.trials(job)[0]["attempts"]) == 2)
    again = daemon.await_log(stranded, "attempt 2\n==> agent\nworking")
    daemon.release(stranded)
    late.send(signal.SIGCONT)
    late.await_event("sandbox.swept")
    assert (len(engine_site.containers()), daemon.job(job)["counts"]["running"]) == (1, 1)

    daemon.release(again)
    trial = daemon.result(job)
    first, second = trial["attempts"]
    assert (verdict(trial), first["worker"], first["fault"]["kind"], second["worker"]) == (
        (1, None),
        "late",
        "infrastructure",
        "other",
    )
    assert daemon.log(trial, attempt=1) == "==> agent\nworking\n"
    assert daemon.http.get(f"/v1/trials/{trial['id']}/files/agent/oracle.txt?attempt=1").text == "working\n"


@pytest.mark.heavy
def test_a_cancel_that_comes_with_no_worker_keeps_what_the_agent_printed_meanwhile(engine_site):
    daemon, worker = engine_site.serve(slots=0), engine_site.worker()
    job, trial = daemon.start_agent(task(f"{WAIT}; echo unseen; sleep 600"))
    worker.stop()
    daemon.release(trial)
    until(lambda: "unseen" in engine_site.inside(trial["attempts"][0]["sandbox"], "cat", "/.trialyard/agent/output"))
    daemon.post(f"jobs/{job['id']}/cancel", wait=0)
    engine_site.worker()
    trial = daemon.result(job)
    assert (trial["state"], daemon.file(trial, "agent/oracle.txt")) == ("cancelled", b"working\nunseen\n")


@pytest.mark.heavy
def test_a_zero_that_the_control_has_not_confirmed_does_not_outlive_its_worker(engine_site):
    daemon, worker = engine_site.serve(slots=0, **QUICK), engine_site.worker(**QUICK)
    made = task(
        "echo working; sleep 600", dockerfile='ENTRYPOINT ["sh", "-c", "until test -e /go; do sleep 0.2; done"]'
    )
    job, trial = daemon.start_agent(made, max_attempts=1)
    engine_site.inside(trial["attempts"][0]["sandbox"], "sh", "-c", "sleep 4; touch /go", check=False)
    until(lambda: "control" in steps(daemon.trials(job)[0]))
    worker.stop(signal.SIGKILL)
    assert verdict(daemon.result(job)) == (None, "infrastructure/control")


@pytest.mark.heavy
def test_a_task_that_kills_its_worker_every_time_ends_ungraded_and_the_job_finishes(engine_site, proxy):
    daemon = engine_site.serve(slots=0)
    poison = proxy.add(r"GET \S+/images/poison", hang=True)
    job = daemon.submit(
        {"fine": task(), "poison": task(files={"task.toml": '[environment]\ndocker_image = "poison"'})},
        max_attempts=2,
        concurrency=1,
    )
    deaths = 0
    while not daemon.job(job)["finished_at"]:
        worker = engine_site.worker(env={"DOCKER_HOST": proxy.url})
        until(lambda deaths=deaths: poison.hits > deaths or daemon.job(job)["finished_at"])
        deaths = poison.hits
        worker.stop(signal.SIGKILL)
    fine, poisoned = daemon.trials(job)
    assert (verdict(fine), verdict(poisoned), len(poisoned["attempts"])) == (
        (1, None),
        (None, "infrastructure/image"),
        2,
    )
    assert (deaths, "died" in poisoned["fault"]["message"]) == (10, True)


def test_an_adopter_follows_a_running_agent_while_the_blob_store_is_silent(engine_site):
    daemon, first = engine_site.serve(slots=0), engine_site.worker()
    _, trial = daemon.start_agent(task(f"{WAIT}; echo later; sleep 600"))
    first.stop()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        s3 = {"AWS_ACCESS_KEY_ID": "a", "AWS_SECRET_ACCESS_KEY": "b"}
        s3["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{silent.getsockname()[1]}"
        engine_site.worker(blob_url="s3://blobs", env=s3)
        daemon.release(trial)
        assert daemon.await_log(trial, "later")["attempts"][0]["adoptions"] == 1
