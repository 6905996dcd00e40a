"""Postgres, the blob store or the engine is away, slow, hung or full."""

import os
import signal
import socket

import pytest

from tests.support.daemon import Site, steps, verdict
from tests.support.postgres import OwnPostgres
from tests.support.seaweed import Seaweed
from tests.support.tasks import LARGE_TESTS, LEAVE_ARTIFACT, WAIT, agent_budget, tar, task
from tests.support.waiting import until

ONCE = task(f"{LEAVE_ARTIFACT}; echo ran >>runs; {WAIT}; echo done", "[[ $(<runs) == ran ]]", files=LARGE_TESTS)
EXEC = r"POST \S+/exec/\w+/start "
PROBE = 'healthcheck = {command = "true"}'


def is_refused_for_now(response):
    return (response.status_code, response.json()["status"], "retry-after" in response.headers) == (503, 503, True)


def test_while_postgres_is_away_agents_run_on_and_nobody_loses_a_lease(tmp_path, postgres, engine):
    with OwnPostgres() as server, Site(tmp_path, server.url, engine) as site:
        daemon = site.serve(lease_sec=6, failover_sec=1)
        job, trial = daemon.start_agent(ONCE)
        site.worker(lease_sec=6)
        server.crash()
        assert is_refused_for_now(daemon.http.get(f"/v1/jobs/{job['id']}"))
        assert is_refused_for_now(daemon.client("some-key").get("/v1/jobs"))
        assert (is_refused_for_now(daemon.http.get("/readyz")), daemon.http.get("/healthz").status_code) == (True, 200)
        # The agent's own clock says when lease and failover window are both over.
        engine.docker("exec", trial["attempts"][0]["sandbox"], "bash", "-c", "sleep 8; pgrep solve.sh && touch /go")
        daemon.process.await_event("store.unavailable")
        server.start()
        until(lambda: daemon.http.get("/readyz").is_success)
        trial = daemon.result(job)
        assert (verdict(trial), [attempt["adoptions"] for attempt in trial["attempts"]]) == ((1, None), [0])
        assert daemon.log(trial) == "==> agent\nworking\ndone\n"


@pytest.mark.heavy
def test_a_frozen_postgres_is_an_outage_too(tmp_path, postgres):
    with OwnPostgres() as server, Site(tmp_path, server.url) as site:
        daemon = site.serve(slots=0)
        daemon.get("jobs")
        with server.frozen():
            assert is_refused_for_now(daemon.http.get("/v1/jobs"))
        until(lambda: daemon.http.get("/v1/jobs").is_success)


@pytest.mark.heavy
def test_on_s3_everything_works_and_an_outage_loses_nothing(engine_site):
    with Seaweed(engine_site.folder / "s3") as s3:
        daemon = engine_site.serve(blob_url="s3://blobs/yard", env=s3.env)
        large = task("cp /solution/large /logs/artifacts/", files={"solution/large": os.urandom(20 * 2**20)})
        earlier = daemon.run_task(large)
        assert daemon.file(earlier, "artifacts/logs/artifacts/large") == large["solution/large"]
        assert not (engine_site.home / "blobs").exists()

        job, trial = daemon.start_agent(ONCE)
        s3.stop()
        for response in (
            daemon.upload(tar(task())),
            daemon.http.get(f"/v1/trials/{earlier['id']}/files/verifier/reward.txt"),
            daemon.http.get("/readyz"),
        ):
            assert is_refused_for_now(response)
        daemon.release(trial)
        daemon.process.await_event("store.unavailable")
        s3.start()
        trial = daemon.result(job)
        assert (verdict(trial), len(trial["attempts"]), daemon.file(trial, "verifier/reward.txt")) == (
            (1, None),
            1,
            b"1\n",
        )

        assert s3.keys(f"yard/jobs/{job['id']}")
        assert daemon.http.delete(f"/v1/jobs/{job['id']}").status_code == 204
        until(lambda: not s3.keys(f"yard/jobs/{job['id']}"))
        assert s3.keys(f"yard/jobs/{earlier['job_id']}")


@pytest.mark.heavy
def test_an_engine_that_is_out_of_reach_once_the_agent_runs_does_not_cost_its_work(engine_site, proxy):
    daemon = engine_site.serve(env={"DOCKER_HOST": proxy.url})
    job, trial = daemon.start_agent(ONCE)
    outages = [
        proxy.add(pattern, answer=(502, "gateway"), times=times)
        for pattern, times in ((EXEC + "resume", 4), ("sealed", 12), (r"GET \S+/archive", 12))
    ]
    proxy.cut_all()
    daemon.release(trial)
    trial = daemon.result(job)
    assert (verdict(trial), len(trial["attempts"]), [outage.hits for outage in outages]) == ((1, None), 1, [4, 12, 12])


@pytest.mark.heavy
def test_engine_errors_after_the_agent_are_borne_as_long_as_the_agent_took(engine_site, proxy):
    errors = [proxy.add(EXEC + call, answer=(500, "busy"), times=5) for call in ("/.trialyard/sealed", "run .*/verify")]
    trial = engine_site.serve(env={"DOCKER_HOST": proxy.url}).run_task(task("sleep 8"))
    assert (verdict(trial), len(trial["attempts"]), [rule.hits for rule in errors]) == ((1, None), 1, [5, 5])


@pytest.mark.heavy
def test_engine_calls_that_take_twelve_seconds_after_the_agent_do_not_run_it_again(engine_site, proxy):
    # With the default lease of 15 s: several of these calls in a row outlast it.
    slow = proxy.add(
        r"/exec|/archive|/containers/", after=r"GET \S+/exec/\w+/json run /.trialyard/agent", delay=12, times=4
    )
    daemon = engine_site.serve(env={"DOCKER_HOST": proxy.url})
    trial = daemon.run_task(
        task("echo ran >>runs", "[[ $(<runs) == ran ]]", toml=agent_budget(5) + "[verifier]\ntimeout_sec = 5")
    )
    assert (verdict(trial), len(trial["attempts"]), slow.hits) == ((1, None), 1, 4)
    assert not trial["attempts"][0]["timed_out"]


@pytest.mark.heavy
def test_a_slow_launch_takes_nothing_from_the_budget(engine_site, proxy):
    proxy.add(EXEC + "(run|await|launch)", delay=4)
    made = task(toml=agent_budget(3) + 'user = "nobody"\n[verifier]\ntimeout_sec = 3')
    trial = engine_site.serve(env={"DOCKER_HOST": proxy.url}).run_task(made)
    assert (verdict(trial), trial["attempts"][0]["timed_out"]) == ((1, None), False)


@pytest.mark.parametrize(
    ("call", "made", "expected"),
    [
        (r"GET \S+/images/trialyard-tests", task(), "image"),
        (
            r"POST \S+/images/create",
            task(files={"task.toml": '[environment]\ndocker_image = "absent"\nbuild_timeout_sec = 4'}),
            "image",
        ),
        (r"HEAD /_ping|/build|/grpc|/session", task(dockerfile=""), "image"),
        (r"POST \S+/containers/\S+/start", task(), "start"),
        (EXEC + "run /.trialyard/healthcheck", task(environment=PROBE), "healthcheck"),
        (r"POST \S+/disconnect", task(toml='[agent]\nnetwork_mode = "no-network"'), "agent_setup"),
        (EXEC + "run /.trialyard/agent", task(), "agent"),
        (EXEC + "reap", task("sleep 600", toml=agent_budget(1)), "stop"),
        (EXEC + "/.trialyard/sealed", task(files=LARGE_TESTS), "seal"),
        (EXEC + "run /.trialyard/verify", task(files=LARGE_TESTS), "verify"),
        (r"GET \S+/archive", task(LEAVE_ARTIFACT), "collect"),
        (r"POST \S+/kill", task(toml='[agent]\nuser = "absent"'), "kill"),
        (r"DELETE \S+/containers/trialyard", task(), "remove"),
    ],
    ids=lambda value: value if str(value).isidentifier() else "",
)
@pytest.mark.sampled(every=4)
def test_each_step_in_turn_hangs(engine_site, proxy, call, made, expected):
    rule, env = proxy.add(call, hang=True), {"DOCKER_HOST": proxy.url}
    daemon = engine_site.serve(slots=0)
    # One budget bounds every step, and on a loaded machine a healthy one can pass a short budget too. So a worker
    # with the usual budget takes the attempt up to the hang, and only the one that adopts it there has a short one.
    patient = engine_site.worker(env=env)
    job = daemon.submit({"only": made}, max_attempts=1)
    until(rule.hit.is_set)
    patient.stop(signal.SIGKILL)
    engine_site.worker(env=env, housekeeping_budget_sec=5)
    trial = daemon.result(job)
    # By the time of the last two, the outcome is known.
    outcome = {"kill": (None, "task/agent"), "remove": (1, None)}.get(expected, (None, f"infrastructure/{expected}"))
    assert verdict(trial) == outcome, trial["fault"]
    assert steps(trial)[expected]["outcome"] in ("timed_out", "failed")
    assert ("verify" in steps(trial)) == (expected in ("verify", "collect", "remove"))
    until(lambda: not engine_site.containers())


def test_a_blob_store_that_hangs_fails_the_prepare_step_and_the_trial_is_retried(engine_site):
    daemon = engine_site.serve(slots=0)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        s3 = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "a",
            "AWS_SECRET_ACCESS_KEY": "b",
        }
        engine_site.worker(blob_url="s3://blobs", env=s3, housekeeping_budget_sec=3)
        trial = daemon.run_task(task(), max_attempts=2)
    assert (verdict(trial), len(trial["attempts"])) == ((None, "infrastructure/prepare"), 2)


@pytest.mark.parametrize(
    ("how", "reason"),
    [({"hang": True}, "did not"), ({"answer": (502, "no engine")}, "no engine")],
    ids=["hung", "down"],
)
@pytest.mark.sampled(every=2)
def test_a_worker_whose_engine_goes_away_stops_claiming_and_says_why(engine_site, proxy, how, reason):
    daemon = engine_site.serve(env={"DOCKER_HOST": proxy.url}, housekeeping_budget_sec=5)
    until(lambda: [worker for worker in daemon.items("workers") if worker["engine"]])
    proxy.add(".", **how)
    until(lambda: daemon.items("workers")[0]["state"] == "unhealthy")
    job = daemon.submit({"a": task()}, rollouts=2, concurrency=1)
    assert reason in job["waiting"]
    asked = len(proxy.seen("/info|/version"))
    until(lambda: len(proxy.seen("/info|/version")) > asked + 1)
    assert [trial["attempts"] for trial in daemon.trials(job)] == [[], []]
    proxy.rules.clear()
    proxy.cut_all()
    assert daemon.finish(job)["counts"]["graded"] == 2


@pytest.mark.heavy
def test_a_full_disk_stops_the_worker_and_does_not_burn_the_queue(engine_site, proxy):
    full = proxy.add(r"POST \S+/containers/create", answer=(500, "mkdir /var/lib/docker/x: no space left on device"))
    daemon = engine_site.serve(env={"DOCKER_HOST": proxy.url}, slots=2)
    job = daemon.submit({"a": task()}, rollouts=8, max_attempts=1)
    until(lambda: full.hits > 5)
    assert "disk is full" in until(
        lambda: (waiting := daemon.job(job)["waiting"] or "") and "disk" in waiting and waiting
    )
    assert daemon.job(job)["counts"]["ungraded"] == 0
    assert sum(len(trial["attempts"]) for trial in daemon.trials(job)) <= 2
    proxy.rules.clear()
    assert daemon.finish(job)["counts"]["graded"] == 8
    assert "probe" not in engine_site.engine.docker("images", f"trialyard-{engine_site.installation.hex[:12]}")


def test_what_an_agent_did_on_a_full_disk_is_not_scored(engine_site):
    # /dev/full answers every write as a full disk does.
    trial = engine_site.serve().run_task(task("ln -sf /dev/full /.trialyard/agent/room", "false"), max_attempts=1)
    assert (verdict(trial), "no space left" in trial["fault"]["message"]) == ((None, "infrastructure/agent"), True)
