"""What is removed, when, and what never is."""

import signal
from uuid import uuid4

import pytest

from tests.support.daemon import Site, verdict
from tests.support.engine import BASE_IMAGE
from tests.support.tasks import WAIT, task
from tests.support.waiting import until


def blobs(site, job):
    return list((site.home / "blobs/jobs" / job["id"]).glob("*"))


@pytest.mark.heavy
def test_all_that_a_dead_attempt_left_goes_and_another_installation_is_left_alone(
    engine_site, engine, postgres, tmp_path_factory
):
    with Site(tmp_path_factory.mktemp("neighbour"), postgres.new_database(), engine) as other:
        neighbour = other.serve(sweep_sec=0.2)
        job, trial = neighbour.start_agent(task(WAIT))

        killed = engine_site.worker()
        killed.stop(signal.SIGKILL)
        (stale,) = (engine_site.home / "scratch").iterdir()
        name = uuid4().hex
        labels = [f"--label=trialyard.installation={engine_site.installation}", f"--label=trialyard.attempt={uuid4()}"]
        engine.docker("volume", "create", *labels, name)
        engine.docker("network", "create", "--internal", *labels, name)
        engine.docker(
            "run", "--detach", *labels, f"--network={name}", f"--volume={name}:/data", BASE_IMAGE, "sleep", "600"
        )
        daemon = engine_site.serve(sweep_sec=0.2)
        assert verdict(daemon.run_task(task())) == (1, None)
        until(
            lambda: (
                not any(engine.labelled(kind, engine_site.installation) for kind in ("container", "network", "volume"))
            )
        )
        assert not stale.exists()

        neighbour.release(trial)
        assert len(neighbour.result(job)["attempts"]) == 1
        assert verdict(daemon.run_task(task())) == (1, None), "the shared network comes back when it is needed"


@pytest.mark.heavy
def test_two_workers_that_create_the_shared_network_at_once_both_work_and_leave_none(engine_site, proxy):
    racing = proxy.add(r"POST \S+/networks/create", delay=10)
    daemon = engine_site.serve(slots=0)
    workers = [engine_site.worker(slots=1, env={"DOCKER_HOST": proxy.url}) for _ in range(2)]
    trials = daemon.run_tasks({"a": task(), "b": task()}, max_attempts=1)
    assert ([verdict(trial) for trial in trials.values()], racing.hits) == ([(1, None)] * 2, 2)
    assert [worker.stop() for worker in workers] == [0, 0]
    assert engine_site.engine.labelled("network", engine_site.installation) == []


@pytest.mark.heavy
def test_built_images_past_the_budget_go_least_recently_used_first(engine_site, engine):
    # As the engine lists it, which with the containerd store is more than it says on inspection.
    size_mb = float(engine.docker("images", "--format={{.Size}}", BASE_IMAGE).removesuffix("MB")) * 1e6 / 2**20
    settings = {"sweep_sec": 0.2, "image_budget_mb": int(2.5 * size_mb)}
    made = {name: task(dockerfile=f"RUN echo {uuid4()}") for name in ("first", "second", "third")}
    images = {}
    # Each use is by another worker, and the first image has been used before its last use too.
    for names in (["first", "first"], ["second"], ["first"], ["third"]):
        engine_site.stop_all()
        daemon = engine_site.serve(**settings)
        images |= {name: daemon.run_task(made[name])["attempts"][0]["image"]["id"] for name in names}
    daemon.process.await_event("image.evicted")
    present = engine.docker("images", "--quiet", "--no-trunc").split()
    assert {name: image in present for name, image in images.items()} == {"first": True, "second": False, "third": True}
    assert verdict(daemon.run_task(made["second"])) == (1, None)


def test_old_files_expire_and_scores_do_not(engine_site):
    daemon = engine_site.serve(retention_days=30, sweep_sec=0.2)
    old, recent = (daemon.finish(daemon.submit({"a": task("echo hi")})) for _ in range(2))
    (trial,) = daemon.trials(old)
    assert blobs(engine_site, old)
    for job, days in ((old, 31), (recent, 29)):
        engine_site.sql(
            "UPDATE jobs SET finished_at = now() - make_interval(days => $2) WHERE id = $1", job["id"], days
        )
    until(lambda: not blobs(engine_site, old))
    for path in ("logs", "files", "files/verifier/reward.txt"):
        assert daemon.http.get(f"/v1/trials/{trial['id']}/{path}").status_code == 410
    assert (daemon.trials(old), daemon.job(old)["files_expired"]) == ([trial], True)
    assert daemon.items(f"evaluations/{old['evaluation_id']}/samples")[0]["reward"] == 1
    assert daemon.log(daemon.trials(recent)[0]) == "==> agent\nhi\n"


def test_jobs_and_versions_can_be_deleted_except_what_is_running_or_pinned(daemon):
    job, trial = daemon.start_agent(task(WAIT))
    pin = job["pin"]["benchmark"]
    version, evaluation = f"/v1/benchmarks/{pin['name']}/versions/1", f"/v1/evaluations/{job['evaluation_id']}"
    assert [daemon.http.delete(path).status_code for path in (f"/v1/jobs/{job['id']}", evaluation, version)] == [
        409
    ] * 3
    daemon.release(trial)
    daemon.finish(job)
    assert blobs(daemon.site, job)

    daemon.site.run("jobs", "delete", job["id"], "--keep-evaluation", url=daemon.url)
    assert [daemon.http.get(f"/v1/{path}").status_code for path in (f"jobs/{job['id']}", f"trials/{trial['id']}")] == [
        404
    ] * 2
    assert daemon.http.get(evaluation).json()["metrics"]["avg_reward"] == 1
    assert [daemon.http.delete(path).status_code for path in (version, evaluation, version, version)] == [
        409,
        204,
        204,
        404,
    ]
    until(
        lambda: (
            not blobs(daemon.site, job) and not (daemon.site.home / f"blobs/bundles/{pin['version_id']}.tar").exists()
        )
    )
    assert daemon.get(f"benchmarks/{daemon.push({'a': task()}, pin['name'])}/versions/latest")["number"] == 2
