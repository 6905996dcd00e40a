"""Steering jobs and workers while they run."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.support.daemon import steps, verdict
from tests.support.tasks import WAIT, task, tree, write
from tests.support.waiting import until


def agents_running(daemon, job):
    running = daemon.items(f"jobs/{job['id']}/trials", state="running", limit=1000)
    return [trial for trial in running if steps(trial).get("agent", {}).get("deadline")]


def test_a_paused_job_finishes_what_runs_and_starts_nothing_until_it_is_resumed(daemon):
    job = daemon.submit({"a": task(WAIT), "b": task()}, concurrency=1)
    trial = daemon.await_log(daemon.trials(job)[0], "working")
    for _ in range(2):
        assert daemon.post(f"jobs/{job['id']}/pause")["state"] == "paused"
    daemon.release(trial)
    until(lambda: daemon.job(job)["counts"]["graded"] == 1)
    daemon.run_task(task(), priority=-1)
    assert (daemon.job(job)["counts"]["queued"], daemon.job(job)["waiting"]) == (1, "the job is paused")
    assert daemon.post(f"jobs/{job['id']}/resume")["state"] == "running"
    assert daemon.finish(job)["counts"]["graded"] == 2
    assert daemon.post(f"jobs/{job['id']}/pause")["state"] == "completed"


@pytest.mark.heavy
def test_concurrency_and_priority_can_be_changed_while_a_job_runs(daemon):
    job = daemon.submit({"a": task(WAIT)}, rollouts=4, concurrency=1)
    until(lambda: agents_running(daemon, job))
    assert daemon.patch(f"jobs/{job['id']}", {"concurrency": 3})["priority"] == 0
    until(lambda: len(agents_running(daemon, job)) == 3)
    changed = daemon.patch(f"jobs/{job['id']}", {"priority": 5})
    assert (changed["priority"], changed["concurrency"], changed["counts"]["running"]) == (5, 3, 3)
    assert daemon.http.patch(f"/v1/jobs/{job['id']}", json={"rollouts": 9}).status_code == 422
    done = daemon.site.run("jobs", "change", job["id"], "--concurrency", 0, "--json", url=daemon.url)
    assert json.loads(done.stdout)["concurrency"] is None
    until(lambda: len(agents_running(daemon, job)) == 4)
    daemon.post(f"jobs/{job['id']}/cancel")


def test_a_job_past_its_deadline_is_cancelled_and_says_why(daemon):
    job = daemon.finish(daemon.submit({"a": task("sleep 600")}, rollouts=3, concurrency=1, deadline_sec=2))
    assert (job["state"], job["cancel_reason"], job["counts"]["cancelled"]) == ("cancelled", "deadline", 3)


def test_retry_keeps_graded_trials_and_runs_only_the_rest(engine_site, proxy):
    daemon = engine_site.serve(env={"DOCKER_HOST": proxy.url})
    outage = proxy.add(r"POST \S+/containers/create", answer=(500, "outage"), times=1)
    tasks = {
        "a-unlucky": task("echo $KEY", "[[ -s /logs/agent/oracle.txt ]]"),
        "b-zero": task("echo kept", "false"),
        "c-slow": task(WAIT),
    }
    job = daemon.submit(tasks, concurrency=1, max_attempts=1, secrets={"KEY": "secret-value"})
    daemon.await_log(daemon.trials(job)[2], "working")
    assert daemon.http.post(f"/v1/jobs/{job['id']}/retry").status_code == 409
    daemon.post(f"jobs/{job['id']}/cancel")
    before = daemon.trials(daemon.finish(job))
    assert ([trial["state"] for trial in before], outage.hits) == (["ungraded", "graded", "cancelled"], 1)

    retry = daemon.post(f"jobs/{job['id']}/retry")
    assert (retry["retry_of"], retry["pin"]) == (job["id"], job["pin"])
    assert daemon.post(f"jobs/{job['id']}/retry")["id"] == retry["id"]
    daemon.release(daemon.await_log(daemon.trials(retry)[2], "working"))
    after = daemon.trials(daemon.finish(retry))
    assert [(trial["reward"], trial["kept_from"]) for trial in after] == [(1, None), (0, before[1]["id"]), (1, None)]
    assert (after[1]["attempts"], daemon.file(after[1], "agent/oracle.txt")) == (before[1]["attempts"], b"kept\n")
    assert daemon.file(after[0], "agent/oracle.txt") == b"[REDACTED]\n"
    assert daemon.trials(job) == before

    assert daemon.http.delete(f"/v1/jobs/{job['id']}").status_code == 204
    metrics = daemon.get(f"evaluations/{retry['evaluation_id']}")["metrics"]
    assert daemon.job(retry)["score"] == {"graded": 3, "correct": 2, "avg_reward": metrics["avg_reward"]}
    assert (metrics["n"], metrics["avg_reward"], daemon.trials(retry)[1]["reward"]) == (3, pytest.approx(2 / 3), 0)
    assert daemon.finish(daemon.post(f"jobs/{retry['id']}/retry"))["counts"]["graded"] == 3


@pytest.mark.heavy
def test_a_drained_worker_finishes_its_trials_and_takes_no_more(engine_site):
    daemon = engine_site.serve(slots=0)
    assert daemon.submit({"idle": task()})["waiting"] == "no worker is running"
    worker = engine_site.worker(worker_name="one", slots=3)
    job, trial = daemon.start_agent(task(WAIT))
    (listed,) = until(lambda: [each for each in daemon.items("workers") if each["running"] == 1])
    assert (listed["name"], listed["state"], listed["slots"]) == ("one", "active", 3)
    assert "draining" in engine_site.run("workers", "drain", listed["id"], url=daemon.url).stdout

    later = daemon.submit({"later": task()})
    daemon.release(trial)
    assert verdict(daemon.result(job)) == (1, None)
    assert (daemon.items("workers")[0]["state"], daemon.job(later)["waiting"]) == (
        "drained",
        "every worker is draining",
    )
    daemon.post(f"workers/{listed['id']}/resume")
    assert verdict(daemon.result(later)) == (1, None)
    assert (worker.stop(), daemon.items("workers")) == (0, [])


def test_logs_and_cancels_work_from_an_api_process_that_has_no_worker(engine_site):
    running, other = engine_site.serve(), engine_site.serve(slots=0)
    job = running.submit({"a": task(WAIT)})
    other.await_log(other.trials(job)[0], "working")
    other.post(f"jobs/{job['id']}/cancel")
    assert (running.finish(job)["state"], engine_site.containers()) == ("cancelled", [])


def test_a_task_that_no_worker_can_fit_says_so_and_runs_when_a_larger_one_joins(engine_site):
    daemon = engine_site.serve(memory_overcommit=0.001)
    job = daemon.submit({"large": task(environment="memory_mb = 2000"), "small": task()})
    until(lambda: daemon.job(job)["counts"]["graded"] == 1)
    assert "no worker can fit large, which needs 2,000 MB" in until(lambda: daemon.job(job)["waiting"])
    engine_site.worker()
    assert daemon.finish(job)["counts"]["graded"] == 2


def test_run_does_not_wait_for_a_larger_worker_that_cannot_come(engine_site):
    folder = write(engine_site.folder / "set", tree({"huge": task(environment="cpus = 9999"), "small": task()}))
    printed = engine_site.run("run", "-p", folder, "-a", "oracle").stdout
    assert ("cpu_overcommit" in printed, "1 graded, 1 ungraded" in printed) == (True, True)


@pytest.mark.heavy
def test_only_so_many_containers_start_at_once(engine_site):
    daemon = engine_site.serve(slots=5, max_starts=1)
    starts = sorted(
        (step["started_at"], step["finished_at"])
        for trial in daemon.trials(daemon.finish(daemon.submit({"a": task()}, rollouts=5)))
        for step in [steps(trial)["start"]]
    )
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(starts))


@pytest.mark.alone
@pytest.mark.heavy
@pytest.mark.timeout(900)
def test_a_hundred_trials_run_at_once_on_one_engine_with_default_address_pools(engine_site):
    daemon = engine_site.serve(slots=100)
    # They wait without forking, so that a hundred of them leave the machine usable.
    job = daemon.submit({"a": task("mkfifo /go; read -r </go", "hostname -i")}, rollouts=100)
    until(lambda: len(engine_site.containers()) == 100, waits=3)
    trials = until(lambda: len(running := agents_running(daemon, job)) == 100 and running)
    assert len(engine_site.containers()) == 100

    def release(trial):
        engine_site.engine.docker(
            "exec", trial["attempts"][0]["sandbox"], "sh", "-c", "until test -p /go; do :; done; echo >/go"
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(release, trials))
    trials = daemon.trials(daemon.finish(job, waits=3))
    assert [(trial["reward"], len(trial["attempts"])) for trial in trials] == [(1, 1)] * 100
    assert engine_site.containers() == []
