import base64
import itertools
import json
import signal
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from prometheus_client.parser import text_string_to_metric_families
from standardwebhooks import Webhook, WebhookVerificationError

from tests.support.certificates import certificate_for
from tests.support.deliveries import Route
from tests.support.receiver import Receiver, Reply
from tests.support.waiting import until
from trialyard.domain.destinations import MAX_FAILURES, retry_delay


def verify(secret, request):
    return Webhook(secret).verify(request.body, request.headers)


def gauges(api, route):
    samples = [
        each for family in text_string_to_metric_families(api.http.get("/metrics").text) for each in family.samples
    ]
    return {s.labels.get("state", s.name): s.value for s in samples if s.labels.get("destination") == route.name}


def test_a_final_evaluation_is_sent_signed_with_one_id_through_every_kind_of_failure(api):
    with (
        Receiver() as elsewhere,
        Receiver(
            500, None, Reply(307, headers={"Location": elsewhere.url}), Reply(200, itertools.repeat(b"x" * 999))
        ) as hook,
    ):
        route = Route(api, f"{hook.url}/in?from=yard")
        evaluation_id = route.cancel_a_job()
        delivery = route.outcome()

    evaluation = api.get(f"evaluations/{evaluation_id}")
    event = {"type": "evaluation.cancelled", "timestamp": evaluation["finished_at"], "data": evaluation}
    assert [verify(route.secret, request) for request in hook.requests] == [event] * 4
    assert len({(request.path, request.headers["webhook-id"]) for request in hook.requests}) == 1
    assert (hook.requests[0].path, elsewhere.requests) == ("/in?from=yard", [])
    assert (delivery["state"], delivery["tries"], delivery["last_error"]) == ("delivered", 4, None)
    assert (delivery["evaluation_id"], delivery["next_try_at"]) == (evaluation_id, None)


def test_retry_after_pauses_the_whole_destination_and_each_try_has_its_own_timestamp(api):
    tomorrow = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=20)
    slow_down = [Reply(429, headers={"Retry-After": after}) for after in ("1", "soon", format_datetime(tomorrow, True))]
    with Receiver(*slow_down) as hook:
        route = Route(api, hook.url)
        route.cancel_a_job()
        until(lambda: route.deliveries()[0]["tries"] == 3)
        route.cancel_a_job()
        waiting, retrying = route.deliveries()
        assert (waiting["state"], retrying["state"], len(hook.requests)) == ("waiting", "retrying", 3)
        assert retrying["last_error"] == "The receiver answered 429 Too Many Requests"
        assert all(datetime.fromisoformat(each["next_try_at"]) >= tomorrow for each in (waiting, retrying))
        assert gauges(api, route)["trialyard_delivery_wait_seconds"] >= 1

        api.post(f"deliveries/{retrying['id']}/replay")
        route.await_state("delivered", 2)
    first, second = (int(request.headers["webhook-timestamp"]) for request in hook.requests[:2])
    assert second > first
    assert len({request.headers["webhook-id"] for request in hook.requests}) == 2


def test_410_disables_the_destination_until_an_admin_enables_it(api):
    with Receiver(410) as hook:
        route = Route(api, hook.url)
        route.cancel_a_job()
        failed = route.outcome()
        assert (failed["state"], failed["tries"]) == ("failed", 1)
        assert api.get(f"destinations/{route.name}")["disabled_reason"] == "It answered 410 Gone"
        counted = gauges(api, route)
        assert (counted["failed"], counted["delivered"], counted["trialyard_destination_enabled"]) == (1, 0, 0)

        missed = route.cancel_a_job()
        assert route.deliveries() == [failed]
        assert "disabled" in api.http.post(f"/v1/deliveries/{failed['id']}/replay").json()["detail"]

        assert route.change(enabled=True)["disabled_reason"] is None
        assert api.post(f"destinations/{route.name}/replay") == {"replayed": 1}
        api.post("deliveries", {"destination": route.name, "evaluation_id": missed})
        route.await_state("delivered", 2)
    assert [request.json["data"]["id"] for request in hook.requests] == [failed["evaluation_id"]] * 2 + [missed]
    api.http.delete(f"/v1/destinations/{route.name}")
    assert (gauges(api, route), api.items("deliveries", evaluation_id=missed)) == ({}, [])


def test_old_and_new_secrets_both_sign_until_the_overlap_ends(api):
    own = "whsec_" + base64.b64encode(bytes(range(24))).decode()
    with Receiver() as hook:
        route = Route(api, hook.url, secret=own)
        assert route.secret is None
        lost, new = (api.post(f"destinations/{route.name}/rotate")["secret"] for _ in range(2))
        route.cancel_a_job()
        route.outcome()
        newest = api.post(f"destinations/{route.name}/rotate", {"overlap_sec": 0})["secret"]
        route.replay()
    during, after = hook.requests
    assert verify(own, during) == verify(lost, during) == verify(new, during) == verify(newest, after)
    for secret in (own, lost, new):
        with pytest.raises(WebhookVerificationError):
            verify(secret, after)


def test_a_destination_that_hangs_delays_no_job_and_no_other_destination(api):
    with Receiver() as stuck, Receiver() as quick:
        stuck.answering.clear()
        slow = Route(api, stuck.url)
        fast = Route(api, quick.url, benchmark=slow.benchmark)
        for _ in range(3):
            slow.cancel_a_job()
        fast.await_state("delivered", 3)
        assert [each["tries"] for each in slow.deliveries(state="waiting")] == [0] * 3

        slow.change(enabled=False)
        stuck.answering.set()
        slow.await_state("delivered")
        assert [each["next_try_at"] for each in slow.deliveries(state="waiting")] == [None] * 2
        slow.change(enabled=True)
        slow.await_state("delivered", 3)
    assert len(stuck.requests) == 3


def test_credentials_in_a_url_and_secrets_are_used_but_never_shown(api):
    hidden = ["password-in-url", "token-in-path", "token-in-query"]
    with Receiver(usual=Reply(404, " ".join(hidden).encode())) as hook:
        route = Route(api, hook.url.replace("//", "//me:password-in-url@") + "/token-in-path?key=token-in-query")
        route.cancel_a_job()
        route.await_state("retrying")
        route.change(enabled=False)
    assert hook.requests[0].headers["authorization"] == "Basic " + base64.b64encode(b"me:password-in-url").decode()
    assert api.get(f"destinations/{route.name}")["address"] == f"{hook.url}/…"
    seen = json.dumps([api.items("destinations"), route.deliveries(), api.site.everything_stored(), api.process.stderr])
    assert [each for each in [*hidden, route.secret.removeprefix("whsec_")] if each in seen] == []


def test_the_default_waits_add_up_to_about_three_days():
    assert 2.8 < sum(retry_delay(failures, 2) for failures in range(1, MAX_FAILURES)) / 86400 < 3.2


@pytest.mark.heavy
def test_a_delivery_survives_a_kill_fails_in_the_end_and_stays_until_replayed(site):
    quick = {"slots": 0, "retry_delay_sec": 1e-6, "lease_sec": 0.5}
    first = site.serve(**quick)
    with Receiver(usual=503) as hook:
        hook.answering.clear()
        route = Route(first, hook.url)
        route.cancel_a_job()
        hook.await_requests(1)
        first.process.stop(signal.SIGKILL)
        hook.answering.set()

        route.api = site.serve(**quick)
        failed = route.outcome()
        assert (failed["state"], failed["tries"], failed["next_try_at"]) == ("failed", MAX_FAILURES, None)
        assert "503 Service Unavailable" in failed["last_error"]
        hook.usual = 204
        assert route.replay()["state"] == "delivered"
    assert len({request.headers["webhook-id"] for request in hook.requests}) == 1


def test_the_proxy_and_certificate_settings_apply(api, site):
    public, private = certificate_for("localhost")
    (site.folder / "ca.pem").write_text(public)
    (site.folder / "server.pem").write_text(public + private)
    with Receiver() as proxy, Receiver(certificate=site.folder / "server.pem") as hook, Receiver() as plain:
        untrusting = Route(api, hook.url)
        untrusting.cancel_a_job()
        assert "CERTIFICATE_VERIFY_FAILED" in untrusting.await_state("retrying")["last_error"]
        untrusting.change(enabled=False)

        daemon = site.serve(slots=0, http_proxy=proxy.url, ca_bundle=site.folder / "ca.pem")
        secure = Route(daemon, hook.url)
        # The same loopback receiver, in a spelling that the built-in exceptions to the proxy do not cover.
        behind = plain.url.replace("127.0.0.1", "127.1")
        others = [Route(daemon, url, benchmark=secure.benchmark) for url in (f"{behind}/far", f"{plain.url}/near")]
        secure.cancel_a_job()
        assert [route.outcome()["state"] for route in (secure, *others)] == ["delivered"] * 3
    assert [[each.path for each in end.requests] for end in (proxy, plain)] == [[f"{behind}/far"], ["/near"]]


@pytest.mark.heavy
def test_a_receiver_that_never_answers_is_given_up_on_and_only_one_daemon_calls_it(site):
    daemon, _ = (site.serve(slots=0, lease_sec=9, retry_delay_sec=600) for _ in range(2))
    with Receiver() as hook:
        hook.answering.clear()
        route = Route(daemon, hook.url)
        route.cancel_a_job()
        assert route.await_state("retrying")["last_error"] == "No answer within 30 s"
    assert len(hook.requests) == 1
