import json
import signal

import pytest

from tests.support.collector import attributes
from tests.support.daemon import Site
from tests.support.deliveries import Route
from tests.support.gateway_host import BASIC, KEYS, LOSE, STEPS, GatewayHost
from tests.support.job_folders import imported, trial
from tests.support.receiver import Reply
from tests.support.waiting import until
from trialyard.domain.destinations import MAX_FAILURES


@pytest.fixture(scope="module")
def api(tmp_path_factory, postgres):
    with Site(tmp_path_factory.mktemp("forwarding"), postgres.new_database()) as site:
        yield site.serve(slots=0, retry_delay_sec=1e-5)


@pytest.fixture
def host():
    with GatewayHost() as host:
        yield host


@pytest.fixture
def route(api, host):
    return Route(api, host.url, kind="gateway", **KEYS)


def import_trials(route, count=2):
    """The last is ungraded."""
    trials = {f"a__{n:03}": trial("a", {"reward": n % 2, "style": 0.5}) for n in range(count - 1)}
    trials["a__last"] = trial("a", None, exception="EnvironmentStartTimeoutError")
    return imported(route.api, trials, f"{route.benchmark}@1")


def test_every_step_can_fail_or_lose_its_answer_and_all_is_filed_once(route, host):
    for step in STEPS:
        host.faults[step] += [503, LOSE]
    host.faults["samples"] += [True, Reply(200, b"<html>"), LOSE]
    host.faults["export"].appendleft(True)
    evaluation, samples = import_trials(route, 230)
    delivery = route.outcome()

    assert (delivery["state"], any(host.faults.values())) == ("delivered", False), delivery
    ((name, filed),) = host.evaluations.items()
    ((version_id, version),) = host.versions.items()
    assert delivery["receipt"] == {"evaluation_id": name, "version_id": version_id, "status": "COMPLETED"}
    assert "a/task.toml" in version["files"]
    assert host.branches["main"] == "somebodys"

    created = filed["created"]
    assert (created["versionId"], created["model"], created["numExamples"]) == (version_id, "acme/big", 1)
    assert (created["startedAt"], filed["completedAt"]) == ("2026-03-01T10:00:00.000Z", "2026-03-01T10:01:00.000Z")
    mean = evaluation["metrics"]["avg_reward"]
    assert filed["metrics"] == {"n": 230, "failed": 1, "avg_reward": mean, "metrics": {"style": 0.5}}

    assert [len(batch) for batch in filed["batches"].values()] == [100, 100, 30]
    there = host.samples_of(name)
    rewards = {each["info"]["trialName"]: each.get("reward") for each in there}
    assert rewards == {trial_name: sample["reward"] for trial_name, sample in samples.items()}
    sessions = {each["info"]["traceId"]: f"{name}:a:{each['rolloutIndex']}" for each in there}
    assert {each["info"]["traceId"]: each["info"]["sessionId"] for each in there} == sessions
    roots = [span for span in host.spans if not span.parent_span_id]
    assert {span.trace_id.hex(): attributes(span)["session.id"] for span in roots} == sessions
    first, second, *later = (request.body for request in host.seen["export"])
    assert (first in later, later.count(second)) == (False, 2)
    assert len({span.span_id for span in host.spans}) == 3 * 230

    asked = len(host.requests)
    assert (route.replay()["state"], len(host.requests)) == ("delivered", asked)


@pytest.mark.heavy
def test_a_version_is_pushed_once_and_runs_that_did_not_complete_arrive_as_failed(route, host):
    route.cancel_a_job(rollouts=2)
    cancelled = host.evaluations[route.outcome()["receipt"]["evaluation_id"]]
    import_trials(route, 1)
    failed = host.evaluations[route.outcome()["receipt"]["evaluation_id"]]

    assert (cancelled["status"], failed["status"], len(host.seen["draft"])) == ("FAILED", "FAILED", 1)
    assert (cancelled["metrics"]["error"], cancelled["metrics"]["n"]) == ("The run was cancelled", 2)
    assert failed["metrics"]["error"].startswith("Nothing was graded")
    assert len({span.trace_id for span in host.spans}) == 1


def test_an_unpinned_evaluation_fails_where_it_can_be_seen(api, route, host):
    evaluation, _ = imported(api, {"a__1": trial("a")}, route.benchmark)
    delivery = route.outcome()
    assert (evaluation["pinned"], delivery["state"], host.requests) == (False, "failed", [])
    by_hand = api.http.post("/v1/deliveries", json={"destination": route.name, "evaluation_id": evaluation["id"]})
    assert by_hand.status_code == 409
    assert "not pinned" in delivery["last_error"] == by_hand.json()["detail"]


@pytest.mark.parametrize(
    ("step", "reply", "error"),
    [
        ("find", Reply(200, {"versionId": "v0", "contentHash": "0" * 64}), "the host gave one without it"),
        ("find", Reply(308, headers={"Location": "/elsewhere"}), "redirects are not followed"),
        ("draft", Reply(200, {"versionId": "v0", "uploadUrl": "/bucket/v0"}), "uploadUrl must be http"),
        ("ready", 409, "finalize the version, the host answered 409"),
        ("create", Reply(400, {"message": "Bad\0", "error": [{"path": "model", "message": "no"}]}), "; model: no"),
    ],
)
def test_a_refusal_ends_the_delivery_at_once_and_a_replay_goes_on(route, host, step, reply, error):
    host.faults[step].append(reply)
    import_trials(route)
    failed = route.outcome()
    assert (failed["state"], failed["tries"], host.evaluations) == ("failed", 1, {})
    assert error in failed["last_error"]
    assert route.replay()["receipt"]["status"] == "COMPLETED"


def test_a_version_is_not_uploaded_where_the_destination_forbids_it(route, host):
    route.change(push_versions=False)
    import_trials(route)
    assert "push_versions is off" in route.outcome()["last_error"]
    assert [request.path.rpartition("/")[2] for request in host.requests] == ["resolve-version"]


def test_an_evaluation_that_is_refused_is_not_left_running_and_a_replay_forwards_it_anew(route, host):
    host.faults["samples"] += [422, 422]
    host.faults["finalize"].append(503)
    import_trials(route)
    assert "a replay files it anew" in route.outcome()["last_error"]
    assert [each["status"] for each in host.evaluations.values()] == ["FAILED"]
    route.replay()
    filed = [(each["status"], len(host.samples_of(name))) for name, each in host.evaluations.items()]
    assert filed == [("FAILED", 0), ("COMPLETED", 2)]


def test_a_wrong_key_is_never_repeated_and_correcting_it_resumes_the_same_evaluation(api, route, host):
    route.change(secret_key="sk-that-is-wrong")
    import_trials(route)
    failed = route.outcome()
    wrong = host.requests[0].headers["authorization"].split()[1]
    assert "401 Unauthorized: No project has Basic [REDACTED]" in failed["last_error"]

    host.faults["finalize"].append(403)
    host.faults["export"].append(404)
    route.change(**KEYS)
    assert route.replay()["receipt"]["status"] == "RUNNING"
    route.change(url=host.url + "/", **KEYS)
    assert "filed, but there is no OTLP route" in route.replay()["last_error"]
    with GatewayHost() as other:
        route.change(spans_url=f"{other.url}/api/public/otel/v1/traces", **KEYS)
        assert route.replay()["state"] == "delivered"
        assert (len(host.evaluations), len(host.seen["samples"]), host.spans, len(other.spans)) == (1, 1, [], 6)

        route.change(url=other.url, spans=False, **KEYS)
        assert (len(other.samples_of(route.replay()["receipt"]["evaluation_id"])), len(other.spans)) == (2, 6)
    seen = json.dumps([api.items("destinations"), api.site.everything_stored(), api.process.stderr])
    assert [each for each in (KEYS["secret_key"], BASIC.split()[1], "sk-that-is-wrong", wrong) if each in seen] == []


class PickyHost(GatewayHost):
    rejected = ()

    def _export(self, request):
        is_rejected = any(bytes.fromhex(trace_id) in request.body for trace_id in self.rejected)
        return Reply(400, b"no poison") if is_rejected else super()._export(request)


def test_a_trace_that_the_host_rejects_holds_up_no_other_and_a_replay_sends_only_it(api):
    with PickyHost() as host:
        host.answering.clear()
        route = Route(api, host.url, kind="gateway", **KEYS)
        _, samples = import_trials(route, 20)
        host.rejected = [samples[name]["info"]["trace_id"] for name in ("a__003", "a__last")]
        host.answering.set()
        failed = route.outcome()
        assert (failed["state"], len(host.spans)) == ("failed", 3 * 18)
        assert "not 2 traces of it" in failed["last_error"]
        host.rejected = ()
        assert route.replay()["state"] == "delivered"
    assert len(host.spans) == len({span.span_id for span in host.spans}) == 3 * 20


def test_a_host_that_fails_on_all_spans_is_not_tried_with_each_trace_nor_for_ever(route, host):
    host.faults["export"] += [422] * 100
    import_trials(route, 60)
    assert (route.outcome()["state"], len(host.seen["export"]) < 40) == ("failed", True)
    host.faults["export"].clear()
    assert (route.replay()["state"], len(host.spans)) == ("delivered", 3 * 60)


def test_what_was_discarded_and_is_sent_again_is_still_one_evaluation_there(api, route, host):
    evaluation, _ = import_trials(route)
    first = route.outcome()
    api.http.delete(f"/v1/deliveries/{first['id']}")
    host.faults["samples"].append(409)
    api.post("deliveries", {"destination": route.name, "evaluation_id": evaluation["id"]})
    second = route.outcome()
    assert (second["state"], second["receipt"], len(host.evaluations)) == ("delivered", first["receipt"], 1)


def test_a_kill_in_the_middle_of_a_batch_stores_nothing_twice_and_the_last_try_closes_the_evaluation(site, host):
    class Hang:
        """An answer that does not come."""

        def __iter__(self):
            host.answering.clear()
            yield b""
            host.answering.wait()

    quick = {"slots": 0, "retry_delay_sec": 1e-6, "lease_sec": 0.5}
    route = Route(site.serve(**quick), host.url, kind="gateway", spans=False, **KEYS)
    host.faults["samples"] += [True, LOSE, Reply(200, Hang())]
    route.cancel_a_job(rollouts=201)
    until(lambda: not host.answering.is_set())
    route.api.process.stop(signal.SIGKILL)
    host.answering.set()

    route.api = site.serve(**quick)
    there = host.samples_of(route.outcome()["receipt"]["evaluation_id"])
    assert [sample["rolloutIndex"] for sample in there] == list(range(201))
    assert (len(host.seen["create"]), len(host.seen["samples"])) == (1, 5)

    host.faults["samples"] += [500] * MAX_FAILURES
    route.cancel_a_job()
    assert (route.outcome()["state"], route.outcome()["tries"]) == ("failed", MAX_FAILURES)
    assert "could not file all" in list(host.evaluations.values())[-1]["metrics"]["error"]
