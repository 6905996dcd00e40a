import json
import re
from uuid import uuid4

from prometheus_client.parser import text_string_to_metric_families

from tests.support.tasks import tar, task


def test_every_route_but_health_needs_a_key(api):
    paths = api.client(None).get("/openapi.json").json()["paths"]
    for key in (None, "wrong"):
        client = api.client(key)
        open_routes = {
            path
            for path, methods in paths.items()
            for method in methods
            if client.request(method, re.sub(r"\{\w+\}", str(uuid4()), path)).status_code != 401
        }
        assert open_routes == {"/healthz", "/readyz", "/session"}
    assert [api.client(None).get(path).status_code for path in ("/healthz", "/readyz", "/docs")] == [200] * 3


def test_the_document_says_which_routes_need_a_key(api):
    document = api.client(None).get("/openapi.json").json()
    needs = {path: document["paths"][path]["get"].get("security") for path in ("/v1/jobs", "/metrics", "/healthz")}
    assert needs == {"/v1/jobs": [{"HTTPBearer": []}], "/metrics": [{"HTTPBearer": []}], "/healthz": None}
    assert document["components"]["securitySchemes"]["HTTPBearer"]["scheme"] == "bearer"


def test_keys_have_scopes_are_stored_hashed_and_can_be_revoked(api):
    tokens = {
        scope: api.site.run("keys", "create", scope, "--scope", scope).stdout.strip() for scope in ("read", "submit")
    }
    reader, submitter = api.client(tokens["read"]), api.client(tokens["submit"])
    paths = reader.get("/openapi.json").json()["paths"]
    del paths["/session"]
    writes = [
        (method, re.sub(r"\{\w+\}", str(uuid4()), path)) for path in paths for method in paths[path].keys() - {"get"}
    ]
    assert {reader.request(*write).status_code for write in writes} == {403}
    for method, path in writes:
        assert (submitter.request(method, path).status_code == 403) == (
            method == "delete" or bool(re.match(r"/v1/(workers|secrets|destinations|deliveries)", path))
        )
    assert reader.get("/v1/jobs").status_code == 200
    assert submitter.post("/v1/benchmarks/keyed/versions", content=tar(task())).status_code == 201

    rows = api.site.sql("SELECT api_keys::text, hash FROM api_keys")
    listed = api.site.run("keys", "list", "--json").stdout
    assert not any(token in repr([tuple(row) for row in rows]) + listed for token in tokens.values())
    (key,) = [key for key in json.loads(listed)["items"] if key["name"] == "read"]
    api.site.run("keys", "revoke", key["id"])
    assert (reader.get("/v1/jobs").status_code, submitter.get("/v1/jobs").status_code) == (401, 200)


def test_with_no_key_set_one_is_made_and_shown_on_the_first_start_only(site):
    first = site.serve(slots=0, api_key=None)
    key = first.process.stdout.splitlines()[0].split()[-1]
    assert first.client(key).get("/v1/jobs").status_code == 200
    assert first.client(None).get("/v1/jobs").status_code == 401
    assert key not in first.process.stderr
    assert (site.home / "api-key").stat().st_mode & 0o077 == 0
    assert first.process.stop() == 0

    second = site.serve(slots=0, api_key=None)
    assert ("key" in second.process.stdout.partition("#")[0], second.client(key).get("/v1/jobs").status_code) == (
        False,
        200,
    )
    assert "No jobs yet" in site.run("jobs", "list", api_key=None, url=second.url).stdout


def test_metrics_count_the_queue_and_requests_by_route(api):
    def read():
        families = text_string_to_metric_families(api.http.get("/metrics").text)
        return {(sample.name, *sorted(sample.labels.values())): sample.value for f in families for sample in f.samples}

    before = read()
    job = api.submit({"a": task()}, rollouts=5)
    api.get(f"jobs/{job['id']}")
    after = read()
    requests = ("trialyard_http_request_seconds_count", "/v1/jobs/{job_id}", "200", "GET")
    assert after["trialyard_trials", "queued"] - before["trialyard_trials", "queued"] == 5
    assert after[requests] - before.get(requests, 0) == 1
