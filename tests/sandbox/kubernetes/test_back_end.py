"""Images, services, network policies and rights."""

import json
import re

import pytest

from tests.support.cluster import REGISTRY
from tests.support.cluster_site import cluster_site
from tests.support.daemon import steps, verdict
from tests.support.engine import BASE_IMAGE
from tests.support.tasks import task
from tests.support.waiting import until

pytestmark = pytest.mark.cluster

SERVER = {"image": BASE_IMAGE, "command": "python3 -u -m http.server 80 -d /srv"}
OFFLINE = 'network_mode = "no-network"'


def composed(document, *scripts, files=None):
    return task(*scripts, files={"environment/docker-compose.yaml": json.dumps(document)} | (files or {}))


def test_an_image_is_built_once_for_all_workers_and_runs_by_its_digest(engine_site):
    daemon = engine_site.serve(slots=1)
    engine_site.worker(slots=1)
    made = task(dockerfile=f"RUN sleep 3; echo built for {engine_site.namespace} >/built", passes_if="test -s /built")
    trials = daemon.trials(daemon.finish(daemon.submit({"a": made}, rollouts=2)))
    daemon.process.stop()
    # With no engine, only the registry can have it.
    engine_site.stop_all()
    daemon = engine_site.serve(env={"DOCKER_HOST": f"unix://{engine_site.folder}/no-engine.sock"})
    trials.append(daemon.run_task(made))
    attempts = [trial["attempts"][0] for trial in trials]
    assert [verdict(trial) for trial in trials] == [(1, None)] * 3
    assert sum("echo built for" in daemon.log(trial) for trial in trials) == 1
    ((name, digest),) = {(attempt["image"]["name"], attempt["image"]["id"]) for attempt in attempts}
    assert name == f"{REGISTRY}/{engine_site.namespace}@{digest}"
    other = daemon.run_task(task(dockerfile="RUN true"), max_attempts=1)
    assert (verdict(other), "no engine to build on" in other["fault"]["message"]) == (
        (None, "infrastructure/image"),
        True,
    )
    engine_site.await_nothing_left()


def test_workers_fetch_a_manifest_once_between_them_and_later_jobs_only_ask_for_its_digest(
    engine_site, engine, cluster
):
    name = f"{engine_site.namespace}:1"
    engine.docker("tag", BASE_IMAGE, f"{REGISTRY}/library/{name}")
    engine.docker("push", f"{REGISTRY}/library/{name}")
    daemon = engine_site.serve(slots=1)
    engine_site.worker(slots=1)
    made = task(files={"task.toml": f'[environment]\ndocker_image = "{name}"\n'})
    for _ in range(2):
        trials = daemon.trials(daemon.finish(daemon.submit({"a": made}, rollouts=2)))
        assert [verdict(trial) for trial in trials] == [(1, None)] * 2
    log = cluster.kubeconfig.with_name("docker-registry.log").read_text()
    asked = re.findall(rf'"(\w+) /v2/library/{engine_site.namespace}/manifests/.*"trialyard/', log)
    assert (asked.count("GET"), 2 <= asked.count("HEAD") <= 4) == (1, True)


def test_services_are_built_ordered_named_and_given_their_files(daemon):
    ready = {"web": {"condition": "service_healthy"}, "seed": {"condition": "service_completed_successfully"}}
    services = {
        "main": {"depends_on": ready, "environment": ["PRICE=$$(5)"], "volumes": ["data:/data", "./notes:/notes:ro"]},
        "seed": {"image": BASE_IMAGE, "command": "sh -c 'sleep 1; echo sown >/data/seeded'", "volumes": ["data:/data"]},
        "web": {
            "build": "web",
            "command": SERVER["command"],
            "healthcheck": {"test": "curl -sf localhost", "interval": "500ms", "retries": 200},
            "volumes": ["./notes/a:/srv/mounted"],
            "networks": {"default": {"aliases": ["the_site"]}},
        },
    }
    files = {
        "environment/notes/a": "noted\n",
        "environment/web/Dockerfile": f"FROM {BASE_IMAGE}\nRUN echo built >/srv/built\n",
    }
    solve = """echo $PRICE; cat /data/seeded /notes/a; curl -s web/built the_site/mounted
    touch /notes/b 2>/dev/null || echo read-only"""
    trial = daemon.run_task(composed({"services": services, "volumes": {"data": None}}, solve, files=files))
    assert verdict(trial) == (1, None), trial["fault"]
    said = daemon.file(trial, "agent/oracle.txt").decode().split()
    assert said == ["$(5)", "sown", "noted", "built", "noted", "read-only"]
    assert b"GET /built" in daemon.file(trial, "services/web.log")


def test_what_a_pod_cannot_do_is_refused_by_name(daemon):
    documents = {
        "db.network_mode": {"services": {"db": SERVER | {"network_mode": "none"}}},
        "db.ulimits": {"services": {"db": SERVER | {"ulimits": {"nofile": 100}}}},
        "networks that keep services apart": {
            "services": {"db": SERVER | {"networks": ["back"]}},
            "networks": {"back": None},
        },
        "internal networks alone": {"services": {"db": SERVER}, "networks": {"default": {"internal": True}}},
    }
    trials = daemon.run_tasks({str(number): composed(each) for number, each in enumerate(documents.values())})
    for number, cause in enumerate(documents):
        trial = trials[str(number)]
        assert (verdict(trial), cause in trial["fault"]["message"]) == ((None, "task/image"), True), trial["fault"]


def test_a_restricted_trial_never_runs_where_policies_are_not_enforced(tmp_path, postgres, engine, cluster):
    with cluster_site(tmp_path, postgres, engine, cluster, enforced=False) as site:
        daemon = site.serve()
        refused = [daemon.run_task(task(environment=OFFLINE)), daemon.run_task(task(), policy="strict")]
        for trial in refused:
            assert (verdict(trial), "NetworkPolicies" in trial["fault"]["message"]) == ((None, "task/prepare"), True)
        assert verdict(daemon.run_task(task())) == (1, None)
        daemon.process.stop()

        mistaken = site.serve(kubernetes_enforces_policies=True, retry_delay_sec=0.1)
        trial = mistaken.run_task(task(environment=OFFLINE), max_attempts=1)
        assert (verdict(trial), "agent" in steps(trial)) == ((None, "infrastructure/start"), False)
        assert "network is still open" in trial["fault"]["message"]
        site.await_nothing_left()


@pytest.mark.parametrize(
    ("verb", "what", "namespace", "allowed"),
    [
        ("create", "pods", None, "yes"),
        ("get", "secrets", None, "no"),
        ("create", "pods", "default", "no"),
        ("list", "nodes", None, "no"),
    ],
)
def test_the_workers_rights_end_at_its_sandboxes(daemon, verb, what, namespace, allowed):
    where = ["--kubeconfig", daemon.site.kubeconfig, "--namespace", namespace or daemon.site.namespace]
    assert daemon.site.cluster.kubectl("auth", "can-i", verb, what, *where, check=False) == allowed


def test_doctor_names_what_is_wrong_with_the_cluster(engine_site):
    assert f"namespace {engine_site.namespace}; restricted trials run" in engine_site.run("doctor").stdout
    assert "forbidden" in engine_site.run("doctor", kubernetes_namespace="default", expect=1).stdout
    lost = engine_site.run("doctor", env={"KUBECONFIG": str(engine_site.folder / "none")}, expect=1)
    assert "Set KUBECONFIG" in lost.stdout
    assert "has no absent" in engine_site.run("doctor", proxy_image="absent", expect=1).stdout


def test_doctor_names_each_right_of_the_charts_that_is_missing(engine_site):
    (role,) = engine_site.items("roles").values()
    *taken, kept = role["rules"]
    engine_site.cluster.apply(role | {"rules": [kept]})
    lacking = ", ".join(f"{rule['resources'][0]} ({', '.join(rule['verbs'])})" for rule in taken)
    assert f"the worker lacks rights to {lacking}\n" in engine_site.run("doctor", expect=1).stdout


def test_a_worker_waits_for_a_cluster_that_it_cannot_use_and_claims_nothing(engine_site):
    engine_site.kubectl("delete", "rolebindings", "--all")
    daemon = engine_site.serve(slots=0)
    job, worker = daemon.submit({"a": task()}), engine_site.start("worker")
    until(lambda: "forbidden" in worker.stderr)
    assert daemon.get(f"jobs/{job['id']}", wait=2)["counts"]["queued"] == 1
    engine_site.give_the_charts_rights()
    trial = daemon.result(job)
    assert (verdict(trial), len(trial["attempts"])) == ((1, None), 1)
