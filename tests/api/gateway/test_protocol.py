"""What the SDK's own flows do not reach: bad input, repeats, races and deletion."""

import io
import math
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor
from uuid import uuid4

import pytest

from tests.support.daemon import ADMIN_KEY
from tests.support.gateway import B, Gateway, checksum, content_hash, new_key, shard
from tests.support.tasks import Link, tar, task, tree
from tests.support.waiting import until
from trialyard.settings import Settings
from trialyard.store.access.vault import Vault

FILES = tree({"a": task(), "b": task()}, "tasks/")
PACKAGE = {"pyproject.toml": '[project]\nname = "quiz"\n', "quiz.py": "def load_environment(): ...\n"}
E = f"{B}/evaluations"


@pytest.fixture(scope="module")
def gateway(api):
    return Gateway(api)


@pytest.fixture
def slug():
    return uuid4().hex


@pytest.fixture
def version(gateway, slug):
    return gateway.push(slug, FILES)


class Filer:
    def __init__(self, gateway, version, **fields):
        self._gateway = gateway
        self.id = gateway.post(E, {"versionId": version, **fields})["evaluationId"]
        self.path = f"evaluations/{self.id.partition('_')[0]}"

    def add(self, *samples, expect=200):
        return self._gateway.post(f"{E}/{self.id}/samples", {"samples": samples}, expect)

    def finalize(self, **fields):
        return self._gateway.post(f"{E}/{self.id}/finalize", fields)["status"]


def trial(name, reward, index=0, **info):
    return {"exampleId": name, "rolloutIndex": index, "reward": reward, "info": {"trialName": uuid4().hex, **info}}


def results(api, filer):
    return [(each["task"], each["rollout"], each["reward"]) for each in api.items(f"{filer.path}/samples")]


def test_keys_and_their_scopes(api, gateway, slug, version):
    assert Gateway(api, "wrong").get("environments", 401)["code"] == "unauthorized"
    for header in ("", "Basic ???", "Basic /w==", f"Bearer {ADMIN_KEY}"):
        answer = gateway.keyless.get(f"{api.url}/api/public/environments", headers={"Authorization": header})
        assert (answer.status_code, answer.json()["code"]) == (401, "unauthorized")
    assert gateway.http.get(f"{api.url}/v1/jobs").status_code == 401

    reader = Gateway(api, new_key(api, "read"))
    assert reader.resolve(slug)["versionId"] == version
    hub = ["resolve", "versions", "versions/x/finalize", "run-configs", "run-configs/dispatch", "evaluations"]
    others = [f"{E}/x/samples", f"{E}/x/finalize", "ingestion", "environments/x/run", "environments/runs/x/cancel"]
    for path in [f"{B}/{each}" for each in hub] + others:
        assert reader.post(path, {}, 403)["code"] == "forbidden"
    assert reader.http.request("DELETE", f"{B}/run-configs", json={"id": "x"}).status_code == 403


def test_errors_have_the_gateways_shape(api, gateway):
    for path in ("environments/", "environments/nope", "environments/runs/nope", "otel/v1/traces", f"{B}/refs?slug=x"):
        answer = gateway.http.get(path)
        assert (answer.status_code, answer.json()["code"]) == (404, "not_found")
    assert "does not serve GET /api/public/benchmark-containers/log" in gateway.get(f"{B}/log", 404)["message"]
    assert gateway.post(f"{B}/resolve", {"slug": "a/b"}, 422)["error"][0]["path"] == ["slug"]
    assert gateway.post(f"{B}/versions", {"containerId": "\0"}, 422)["error"][0]["path"] == ["containerId"]
    assert gateway.get("environments/%00", 422)["code"] == "invalid_request"
    assert gateway.post(E, {"versionId": "cm123", "addedLater": 1}, 404)["message"] == "There is no version 'cm123'"
    assert gateway.http.post(f"{E}/x/samples", content=100_000 * "[").status_code == 400
    assert "2 MiB" in gateway.post(f"{B}/resolve", {"slug": 2**21 * "x"}, 413)["message"]
    assert not [path for path in api.http.get("/openapi.json").json()["paths"] if "public" in path]


def test_a_link_is_good_for_one_object_one_method_and_a_while(api, gateway, slug, version):
    url, other = gateway.resolve(slug)["downloadUrl"], gateway.push(uuid4().hex, PACKAGE)
    assert gateway.keyless.get(url).content.startswith(b"\x1f\x8b")
    assert gateway.keyless.put(url, content=b"x").status_code == 403
    for changed in (url.replace(version, other), url.replace("expires=", "expires=1"), url.partition("?")[0]):
        assert gateway.keyless.get(changed).status_code == 403
    past = int(time.time()) - 1
    signature = Vault(Settings(home=api.site.home)).sign(f"GET {version}/bundle.tar.gz {past}")
    expired = gateway.keyless.get(url.partition("?")[0], params={"expires": past, "signature": signature})
    assert (expired.status_code, "expired" in expired.json()["message"]) == (403, True)


def test_links_start_with_the_public_url_and_any_process_takes_them(api, gateway, slug, version):
    behind_proxy = api.site.serve(slots=0, public_url="https://proxy.invalid/yard/")
    url = Gateway(behind_proxy).resolve(slug)["downloadUrl"]
    behind_proxy.process.stop()
    assert url.startswith("https://proxy.invalid/yard/api/public/")
    assert gateway.keyless.get(api.url + url.partition("/yard")[2]).status_code == 200


@pytest.mark.parametrize(
    ("files", "archive", "sent", "cause"),
    [
        (FILES, tar(PACKAGE, "w:gz"), None, "contentHash"),
        (FILES, b"12345", b"54321", "SHA-256"),
        (FILES, b"12345", b"1234", "4 bytes"),
        (FILES, tar(FILES), None, "tar.gz"),
        (FILES, tar(FILES | {"x": Link("tasks")}, "w:gz"), None, "is a link"),
        (FILES | {"tasks/b/task.toml": "["}, None, None, "b/task.toml"),
    ],
    ids=["hash", "checksum", "size", "not-gzip", "link", "broken-task"],
)
def test_a_bad_upload_makes_no_version(api, gateway, slug, files, archive, sent, cause):
    draft, archive = gateway.announce(slug, files, archive)
    refusal = gateway.keyless.put(draft["uploadUrl"], content=sent or archive)
    assert (refusal.status_code, cause in refusal.text) == (422, True), refusal.text
    assert "not been uploaded" in gateway.post(f"{B}/versions/{draft['versionId']}/finalize", {}, 409)["message"]
    gateway.resolve(slug, expect=404)
    assert api.http.get(f"/v1/benchmarks/{slug}/versions").status_code == 404


def test_an_upload_past_the_limit_is_refused_before_it_is_sent(gateway, slug):
    refusal, _ = gateway.announce(slug, FILES, expect=413, bundleSizeBytes=2**21 + 1)
    assert "2 MiB" in refusal["message"]


def test_a_refused_push_leaves_no_benchmark_in_the_lists(api, gateway, slug):
    def listed():
        slugs = {each["slug"] for each in gateway.get("environments", limit=200)["environments"]}
        return slug in slugs, slug in {each["name"] for each in api.items("benchmarks")}

    draft, archive = gateway.announce(slug, {"notes.txt": "no bundle"})
    assert "has no task" in gateway.keyless.put(draft["uploadUrl"], content=archive).text
    assert listed() == (False, False)
    gateway.push(slug, FILES)
    assert listed() == (True, True)


def test_trees_that_share_a_hash_are_different_versions(api, gateway, slug):
    rest = {"gateway-bundle.toml": "", "x/Thumbs.db": "3"}
    one, other = {"a.py": "1", "b.py": "2"} | rest, {"a.py": "1file:b.py2"} | rest
    assert content_hash(one) == content_hash(other)
    executable = io.BytesIO()
    with tarfile.open(fileobj=executable, mode="w:gz") as packed:
        for path, text in one.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(text), 0o755
            packed.addfile(member, io.BytesIO(text.encode()))
    for files, archive in ((one, tar(one, "w:gz")), (other, tar(other, "w:gz")), (one, executable.getvalue())):
        version = gateway.resolve(slug, gateway.push(slug, files, archive, force=True))
        assert gateway.keyless.get(version["downloadUrl"]).content == archive
        assert version["bundleSha256"] == checksum(archive)
    assert len({each["digest"] for each in api.items(f"benchmarks/{slug}/versions")}) == 3


def test_of_pushes_from_one_base_one_wins(api, gateway, slug, version):
    base = {"baseVersionId": version}
    drafts = [gateway.upload(slug, FILES | {"README.md": str(n)}, **base) for n in range(4)]
    assert api.get(f"benchmarks/{slug}/versions/latest")["id"] == version
    gateway.resolve(slug, drafts[0], 404)
    assert "draft" in gateway.post(E, {"versionId": drafts[0]}, 409)["message"]
    with ThreadPoolExecutor() as pool:
        codes = list(pool.map(lambda draft: gateway.send(f"{B}/versions/{draft}/finalize", base).status_code, drafts))
    assert sorted(codes) == [200, 409, 409, 409]
    winner = drafts[codes.index(200)]
    assert gateway.post(f"{B}/versions/{winner}/finalize", base)["state"] == "READY"
    assert gateway.resolve(slug)["versionId"] == api.get(f"benchmarks/{slug}/versions/latest")["id"] == winner


def test_refs_name_versions_from_either_side(api, gateway, slug):
    first = gateway.push(slug, FILES, semanticVersion="0.1.0")
    native = api.upload(tar(tree({"c": task()})), slug, tag="stable").json()["id"]
    branched = gateway.push(slug, PACKAGE, branch="try/it")
    prefix = content_hash(tree({"c": task()}))[:8]
    names = {"0.1.0": first, "1": first, prefix: native, "latest": native, "stable": native, "try/it": branched}
    assert {ref: gateway.resolve(slug, ref)["versionId"] for ref in names} == names
    refs = [(each["name"], each["kind"], each["versionId"]) for each in gateway.get(f"{B}/refs", slug=slug)["refs"]]
    assert refs == [("main", "branch", native), ("stable", "tag", native), ("try/it", "branch", branched)]
    assert "is a tag" in gateway.announce(slug, PACKAGE, expect=409, branch="stable")[0]["message"]


def test_a_wheel_is_kept_and_goes_with_its_version(api, gateway, slug):
    wheel = {"wheelSha256": checksum(b"wheel"), "wheelSizeBytes": 5, "wheelFilename": "quiz-1-py3-none-any.whl"}
    draft, archive = gateway.announce(slug, PACKAGE, **wheel)
    version = draft["versionId"]
    for url, content in ((draft["uploadUrl"], archive), (draft["wheelUploadUrl"], b"wheel")):
        assert gateway.keyless.put(url, content=content).status_code == 200
    gateway.post(f"{B}/versions/{version}/finalize", {"branch": "side"})
    url = gateway.get(f"{B}/versions/{version}/download", artifact="wheel")["downloadUrl"]
    assert (gateway.keyless.get(url).content, "/quiz-1-py3-none-any.whl?" in url) == (b"wheel", True)

    filer = Filer(gateway, version)
    filer.add(trial("0", 1))
    blobs = api.site.home / "blobs/versions" / version
    assert len(list(blobs.iterdir())) == 2
    for path in (filer.path, f"benchmarks/{slug}/versions/{version}"):
        assert api.http.delete(f"/v1/{path}").status_code == 204
    until(lambda: not blobs.exists(), "the blobs to go")
    assert gateway.keyless.get(url).status_code == 404
    assert gateway.get(f"{B}/refs", slug=slug)["refs"] == []


def test_a_kind_that_cannot_run_is_refused_by_name_and_takes_results(api, gateway, slug):
    filer = Filer(gateway, gateway.push(slug, PACKAGE))
    refusal = gateway.post(f"environments/{slug}/run", {"models": ["m"]}, 409)
    assert (refusal["code"], "kind verifiers" in refusal["message"]) == ("benchmark_substrate_mismatch", True)
    filer.add(*({"exampleId": n, "task": "default", "reward": n} for n in (0, 1)))
    assert filer.finalize() == "COMPLETED"
    assert results(api, filer) == [("0", 0, 0), ("1", 0, 1)]


def test_a_run_is_a_job_with_the_sdks_defaults(api, gateway, slug, version):
    api.put("secrets/OPENROUTER_API_KEY", {"value": "sk-or-stored-key"})
    parent = f"00-{uuid4().hex}-{16 * 'a'}-01"
    body = {"models": ["openai/gpt-5", "bad/"], "numExamples": 1, "rolloutsPerExample": 3}
    dispatched = gateway.http.post(f"environments/{slug}/run", json=body, headers={"traceparent": parent}).json()
    good, bad = dispatched["runs"]
    assert (good["ok"], bad["ok"], "PROVIDER/NAME" in bad["error"]) == (True, False, True)
    job = api.get(f"jobs/{good['runId']}")
    assert (job["pin"]["agent"]["name"], job["concurrency"], job["counts"]["total"]) == ("mini-swe-agent", 4, 3)
    assert (job["pin"]["model"]["provider"], job["pin"]["model"]["name"]) == ("openrouter", "openai/gpt-5")
    assert api.get(f"evaluations/{job['evaluation_id']}")["traceparent"] == parent

    path = f"environments/runs/{job['id']}"
    run = gateway.get(path, waitSeconds=0.05)
    assert (run["status"], run["settled"], run["progress"]["planned"]) == ("PENDING", False, 3)
    assert "no worker is running" in run["summary"]
    native = api.post("jobs", {"benchmark": slug, "agent": "nop"})
    listed = gateway.get(f"{B}/runs", slug=slug, status="PENDING")["runs"]
    assert [(each["id"], each["runConfigId"]) for each in listed] == [
        (native["id"], None),
        (job["id"], dispatched["runConfigId"]),
    ]
    assert [gateway.post(f"{path}/cancel", {})["alreadyCancelled"] for _ in range(2)] == [False, True]
    run = gateway.get(path)
    assert (run["status"], run["avgReward"], len(run["rollouts"])) == ("CANCELLED", None, 3)
    assert api.http.delete(f"/v1/jobs/{job['id']}").status_code == 204
    gateway.get(path, 404)


def test_run_configs_update_time_out_and_run_on_push(api, gateway, slug):
    path = f"{B}/run-configs"
    assert "world tasks" in str(gateway.post(path, {"name": "x", "worldTasks": [{"id": "t"}]}, 422))
    assert gateway.post(path, {"name": "x", "parallelism": 17}, 422)["error"][0]["path"] == ["parallelism"]
    config = gateway.post(path, {"name": "on push", "agent": "nop", "timeoutMinutes": 0.0001})
    assert gateway.post(path, {"id": config["id"], "autoRunOnPush": True}) == config | {"autoRunOnPush": True}
    version = gateway.push(slug, FILES)
    gateway.post(f"{B}/versions/{version}/finalize", {})
    gateway.post(path, {"id": config["id"], "autoRunOnPush": False})
    (run,) = gateway.get(f"{B}/runs", slug=slug)["runs"]
    assert gateway.get(f"environments/runs/{run['id']}", waitSeconds=50)["status"] == "TIMEOUT"
    api.push({"a": task()})
    assert "Name one of" in gateway.post(f"{path}/dispatch", {"runConfigId": config["id"]}, 422)["message"]


def test_only_a_finite_number_is_a_reward(api, gateway, version):
    filer = Filer(gateway, version)
    bad = [None, math.nan, math.inf, True, "1", 10**400]
    filer.add(*(trial("a", reward) for reward in bad), trial("b", 0.5) | {"rewards": {"x": math.nan, "y": 1}})
    assert filer.finalize(metrics={"avg_reward": math.nan, "n": 99}) == "COMPLETED"
    metrics = api.get(filer.path)["metrics"]
    assert (metrics["n"], metrics["graded"], metrics["sub_rewards"]) == (7, 1, {"reward": 0.5, "y": 1})
    *ungraded, _ = api.items(f"{filer.path}/samples")
    assert [(each["rollout"], each["info"]["fault"]["kind"]) for each in ungraded] == [(n, "unknown") for n in range(6)]


def test_text_is_stored_redacted_and_bounded(api, gateway, version):
    secret = "stored-" + uuid4().hex
    api.put("secrets/FOR_FILING", {"value": secret})
    filer = Filer(gateway, version, metadata={"note": secret})
    info = {"error": f"sent {secret}", "odd\0": ["\ud800", math.inf], "huge": 20_000 * "x", "startedAt": "soon"}
    texts = {"prompt": 15_990 * "p" + secret + 30_000 * "p", "completion": [{"content": ADMIN_KEY}]}
    assert filer.add(*(trial("a", None, n, **info) | texts for n in range(40)))["inserted"] == 40
    assert filer.finalize() == "FAILED"
    assert api.get(filer.path)["error"] == "Nothing was graded: sent [REDACTED]"
    stored = api.get(f"{filer.path}/samples", limit=1)["items"][0]["info"]
    assert (len(stored["filed"]["prompt"]), len(stored["notes"])) == (16_000, 2)
    assert stored["filed"]["info"]["odd\ufffd"] == ["\ufffd", None]
    assert stored["filed"]["completion"] == [{"content": "[REDACTED]"}]
    assert secret[:9] not in api.site.everything_stored()["rows"]


def test_repeats_get_the_first_answer_and_change_nothing(api, gateway, version):
    key = uuid4().hex
    with ThreadPoolExecutor() as pool:
        filer, *others = pool.map(lambda _: Filer(gateway, version, idempotencyKey=key), range(3))
        assert {other.id for other in others} == {filer.id}
        named, bare = trial("a", 1), {"task": "b", "reward": 0}
        assert list(pool.map(lambda _: filer.add(named, bare, bare), range(3))) == 3 * [{"inserted": 3}]
    gateway.post(E, {"versionId": version, "idempotencyKey": key, "model": "another"}, 409)
    filer.add(named | {"rolloutIndex": 5})
    assert filer.finalize() == "COMPLETED"
    final = api.get(filer.path)

    assert filer.add(named, bare, bare) == {"inserted": 3}
    assert "no new samples" in filer.add(trial("a", 0), expect=409)["message"]
    assert filer.finalize(status="FAILED") == "COMPLETED"
    assert (api.get(filer.path), results(api, filer)) == (final, [("a", 0, 1), ("b", 0, 0), ("b", 1, 0)])


def test_rollouts_with_equal_results_are_not_taken_for_repeats(api, gateway, version):
    filer = Filer(gateway, version)
    for _ in range(2):
        assert filer.add(*({"task": "a", "rolloutIndex": 0, "reward": n} for n in (1, 1, 0))) == {"inserted": 3}
        filer.add({"task": "b", "reward": 1})
    assert results(api, filer) == [("a", 0, 1), ("a", 1, 1), ("a", 2, 0), ("b", 0, 1), ("b", 1, 1)]


def test_trials_of_an_earlier_job_draw_a_warning(api, gateway, version):
    first, second, old = Filer(gateway, version), Filer(gateway, version), trial("a", 0)
    for filer, trials in ((first, [old]), (second, [old, trial("a", 1)])):
        filer.add(*trials)
        filer.finalize()
    (warning,) = api.get(first.path)["warnings"] + api.get(second.path)["warnings"]
    assert warning["message"].startswith(f"The evaluation {first.id} already has 1 of these trials")


def test_a_jobs_evaluation_takes_no_samples(api, gateway):
    job = api.submit({"a": task()})
    gateway.post(f"{E}/{job['evaluation_id']}/samples", {"samples": [trial("a", 1)]}, 404)
    filer = Filer(gateway, job["pin"]["benchmark"]["version_id"], runId=job["id"])
    filer.add(trial("a", 1))
    assert filer.finalize() == "COMPLETED"
    assert gateway.get(f"environments/runs/{job['id']}")["rollouts"] == []


def test_planned_trials_that_never_came_are_ungraded(api, gateway, version):
    filer = Filer(gateway, version, numExamples=2, rolloutsPerExample=2)
    filer.add(trial("a", 1, 1), trial("a__x1", None, trialName="a__x1"), trial("b", 1))
    filer.finalize()
    assert results(api, filer) == [("a", 1, 1), ("a", 0, None), ("b", 0, 1), ("b", 1, None)]
    filer = Filer(gateway, version, numExamples=2)
    filer.add(trial("b", 1))
    filer.finalize()
    assert results(api, filer) == [("b", 0, 1), ("a", 0, None)]


def test_an_unreadable_trial_makes_up_no_task(api, gateway, slug):
    long, folder = 40 * "a", 32 * "a" + "__x1"
    version = gateway.push(slug, tree({long: task(), "not-run": task()}))
    # The SDK counts the folder's name as a second example.
    filer = Filer(gateway, version, numExamples=2, rolloutsPerExample=2)
    filer.add(trial(long, 1), trial(folder, None, trialName=folder))
    filer.finalize()
    assert (results(api, filer), api.get(filer.path)["warnings"]) == ([(long, 0, 1), (long, 1, None)], [])


def test_a_name_that_two_tasks_share_is_given_to_neither(api, gateway, slug):
    tasks = {name: task(toml=f'[task]\nname = "{name}/x"') for name in ("one", "two")}
    filer = Filer(gateway, gateway.push(slug, tree(tasks)))
    filer.add(trial("x", 1), trial("two/x", 0))
    filer.finalize()
    assert results(api, filer) == [("x", 0, 1), ("two", 0, 0)]
    assert [each["task"] for each in api.get(filer.path)["warnings"]] == ["x"]


@pytest.mark.parametrize(
    "change",
    [{"protocol": True}, {"index": 2}, {"total": 17}, {"jobId": " x"}, {"slotId": uuid4().hex}, {"extra": 1}],
    ids=lambda change: next(iter(change)),
)
def test_a_shard_is_checked(gateway, change):
    refusal = gateway.post(E, {"versionId": "v", "runId": "r", "dispatchShard": shard(0, 2) | change}, 422)
    assert refusal["error"][0]["path"][0] == "dispatchShard"


def test_shards_at_once_make_one_evaluation(api, gateway, slug, version):
    def file(index):
        filer = Filer(gateway, version, runId=slug, dispatchShard=shard(index, 6))
        filer.add(trial("a", index))
        assert filer.finalize() == "COMPLETED"
        return filer

    with ThreadPoolExecutor(6) as pool:
        filer, *_ = pool.map(file, range(6))
    _, rollouts, rewards = zip(*results(api, filer), strict=True)
    assert (api.get(filer.path)["state"], sorted(rollouts), sorted(rewards)) == ("completed", *2 * [[*range(6)]])
    other = {"versionId": version, "runId": slug, "dispatchShard": shard(0, 5)}
    assert "dispatchShard.total" in gateway.post(E, other, 409)["message"]


def test_a_shard_that_broke_off_starts_again_or_fails_the_run(api, gateway, slug, version):
    first, second, again = (Filer(gateway, version, runId=slug, dispatchShard=shard(n, 3)) for n in (0, 1, 2))
    again.add(trial("a", 0))
    stale, again = again, Filer(gateway, version, runId=slug, dispatchShard=shard(2, 3))
    assert "started again" in stale.add(trial("a", 0), expect=409)["message"]
    for filer in (first, second, again):
        filer.add(trial("a", 1))
    assert second.finalize(status="FAILED", metrics={"error": "out of disk"}) == "FAILED"
    assert (first.finalize(), again.finalize()) == ("COMPLETED", "COMPLETED")
    evaluation = api.get(first.path)
    assert (evaluation["state"], evaluation["error"]) == ("failed", "Shard 1: out of disk")
    assert results(api, first) == [("a", n, 1) for n in range(3)]


@pytest.mark.parametrize(("metrics", "state"), [({}, "failed"), ({"n": 1}, "completed")], ids=["crashed", "finished"])
def test_a_shard_that_fails_with_nothing_graded(api, gateway, slug, metrics, state):
    version = gateway.push(slug, tree({name: task() for name in "abc"}))
    good, bad = (Filer(gateway, version, runId=slug, dispatchShard=shard(n, 2), numExamples=n + 1) for n in (0, 1))
    good.add(trial("a", 1))
    bad.add(trial("b", None))
    assert (good.finalize(), bad.finalize(status="FAILED", metrics=metrics | {"error": "x"})) == ("COMPLETED", "FAILED")
    evaluation = api.get(good.path)
    assert evaluation["state"] == state
    assert [each["message"] for each in evaluation["warnings"]] == ["Shard 1 planned 2 tasks, and filed 1"]


def test_a_trial_that_two_shards_file_counts_once_and_for_both(api, gateway, slug, version):
    first, second = (Filer(gateway, version, runId=slug, dispatchShard=shard(n, 2)) for n in (0, 1))
    shared = trial("a", 1)
    first.add(shared, trial("b", 0))
    second.add(shared)
    assert second.finalize() == "COMPLETED"
    again = Filer(gateway, version, runId=slug, dispatchShard=shard(0, 2))
    again.add(trial("b", 1))
    again.finalize()
    assert results(api, again) == [("a", 0, 1), ("b", 0, 1)]


def test_what_a_client_leaves_is_settled(api, gateway, slug, version):
    left, cancelled, live = (Filer(gateway, version, runId=slug + n, dispatchShard=shard(0, 2)) for n in "abc")
    left.add(trial("a", 1))
    left.finalize()
    assert not gateway.post(f"environments/runs/{slug}b/cancel", {})["alreadyCancelled"]
    draft, _ = gateway.announce(slug, PACKAGE, force=True)
    api.site.sql("UPDATE gateway_filings SET heard_at = now() - interval '25 hours' WHERE run_id = $1", f"{slug}a")
    api.site.sql("UPDATE gateway_archives SET asked_at = now() - interval '25 hours' WHERE benchmark = $1", slug)
    api.site.sql("NOTIFY trialyard, 'remove'")
    assert gateway.get(f"environments/runs/{slug}a", waitSeconds=50)["status"] == "FAILED"
    assert api.get(left.path)["error"] == "Nothing was filed for 24 hours; of 2 shards, 1 did not finalize"
    assert [api.get(filer.path)["state"] for filer in (cancelled, live)] == ["cancelled", "running"]
    gateway.post(E, {"versionId": version, "runId": f"{slug}a", "dispatchShard": shard(1, 2)}, 409)
    until(lambda: not api.site.sql("SELECT FROM gateway_archives WHERE id::text = $1", draft["versionId"]))
    gateway.post(f"{B}/versions/{draft['versionId']}/finalize", {}, 404)
    assert gateway.resolve(slug)["versionId"] == version
