import pytest
from standardwebhooks import Webhook

from tests.support.collector import attributes
from tests.support.deliveries import Route
from tests.support.gateway_host import KEYS, GatewayHost
from tests.support.job_folders import job_folder, send, trial
from tests.support.receiver import Receiver
from tests.support.tasks import task

pytestmark = pytest.mark.heavy


def test_a_run_with_no_daemon_has_delivered_when_it_exits(engine_site):
    daemon = engine_site.serve(slots=0)
    with Receiver() as hook, GatewayHost() as host:
        route = Route(daemon, hook.url)
        Route(daemon, host.url, benchmark=route.benchmark, kind="gateway", **KEYS)
        daemon.process.stop()
        assert "warning" not in engine_site.run("run", "-d", route.benchmark, "-a", "oracle", "-q").stderr

    (request,) = hook.requests
    assert Webhook(route.secret).verify(request.body, request.headers)["data"]["metrics"]["avg_reward"] == 1
    ((name, filed),) = host.evaluations.items()
    (sample,) = host.samples_of(name)
    assert (filed["status"], sample["reward"], sample["correct"]) == ("COMPLETED", 1, True)
    traces = {(span.trace_id.hex(), attributes(span)["session.id"]) for span in host.spans}
    assert traces == {(sample["info"]["traceId"], f"{name}:a:0")}


def test_a_retry_has_traces_of_its_own_on_the_host_and_a_trace_says_what_is_gone(engine_site):
    daemon = engine_site.serve()
    with GatewayHost() as host:
        route = Route(daemon, host.url, kind="gateway", tasks={"a": task(), "b": task(test="true")}, **KEYS)
        job = daemon.finish(daemon.post("jobs", {"benchmark": route.benchmark, "agent": "oracle"}))
        route.await_state("delivered")
        engine_site.sql("UPDATE jobs SET files_expired = true")
        daemon.finish(daemon.post(f"jobs/{job['id']}/retry"))
        route.await_state("delivered", 2)
        infos = [sample["info"] for name in host.evaluations for sample in host.samples_of(name)]
        roots = [span for span in host.spans if not span.parent_span_id]
        sessions = {root.trace_id.hex(): attributes(root)["session.id"] for root in roots}
        assert (len(sessions), sessions) == (4, {info["traceId"]: info["sessionId"] for info in infos})
        assert ["expired" in attributes(root).get("trialyard.notes", "") for root in roots] == [0, 0, 1, 0]

    assert daemon.http.delete(f"/v1/jobs/{job['id']}", params={"keep_evaluation": True}).is_success
    with GatewayHost() as host:
        later = Route(daemon, host.url, benchmark=route.benchmark, kind="gateway", **KEYS)
        daemon.post("deliveries", {"destination": later.name, "evaluation_id": job["evaluation_id"]})
        later.await_state("delivered")
    assert ["has been deleted" in attributes(span)["trialyard.notes"] for span in host.spans] == [True] * 2


def test_a_daemon_that_is_stopped_hands_back_what_it_was_sending(site):
    daemon = site.serve(slots=0, lease_sec=3600)
    with Receiver() as hook:
        hook.answering.clear()
        route = Route(daemon, hook.url)
        route.cancel_a_job()
        hook.await_requests(1)
        assert daemon.process.stop() == 0
        hook.answering.set()
        route.api = site.serve(slots=0)
        assert route.outcome()["state"] == "delivered"


@pytest.mark.release_only
def test_ten_thousand_samples_and_their_spans_arrive_once(site):
    daemon = site.serve(slots=0)
    with GatewayHost() as host:
        route = Route(daemon, host.url, kind="gateway", **KEYS)
        folder = job_folder({f"a__{n}": trial("a", n % 2) for n in range(10_000)})
        assert send(daemon, folder, f"{route.benchmark}@1").is_success
        samples = host.samples_of(route.outcome()["receipt"]["evaluation_id"])
    assert sorted(sample["rolloutIndex"] for sample in samples) == list(range(10_000))
    roots = [span.trace_id.hex() for span in host.spans if not span.parent_span_id]
    assert sorted(roots) == sorted(sample["info"]["traceId"] for sample in samples)
