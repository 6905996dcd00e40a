"""Changing the secret key and API keys, under running processes."""

import json

import pytest
from standardwebhooks import Webhook

from tests.store.staging import await_statement, holding
from tests.support.daemon import ADMIN_KEY, Site, verdict
from tests.support.deliveries import Route
from tests.support.gateway import Gateway
from tests.support.models import KEY, call, own_agent, scripted_models
from tests.support.receiver import Receiver
from tests.support.tasks import WAIT, task, tree
from tests.support.waiting import until

OLD, NEW = "o" * 32, "n" * 32
CHECKS_TOKEN = task('test "$TOKEN" = 0123456789 && touch right', "test -e right")
WITH_TOKEN = {"secrets": {"TOKEN": "0123456789"}}


def uses(site, **settings):
    """Of each key: its state, and how many values need it."""
    rows = [line.split() for line in site.run("secret-key", "status", **settings).stdout.splitlines()[1:]]
    return [(state, int(values)) for _, state, values, *_ in rows]


def sign_in(daemon, key):
    browser = daemon.client(None)
    browser.post("/session", headers={"Authorization": f"Bearer {key}"}).raise_for_status()
    return browser


def test_a_homes_key_changes_under_a_running_daemon_and_nothing_is_lost(site):
    daemon, path = site.serve(slots=0), site.home / "secret.key"
    with Receiver() as receiver:
        route, gateway = Route(daemon, receiver.url), Gateway(daemon)
        daemon.put("secrets/stored", {"value": "0123456789"})
        request = {"benchmark": route.benchmark, "agent": "oracle", "secret_refs": {"A": "stored"}} | WITH_TOKEN

        def submit(**changes):
            return daemon.http.post("/v1/jobs", json=request | changes, headers={"Idempotency-Key": "once"})

        job, old = submit().json(), path.read_text()
        gateway.push("pushed", tree({"a": task()}, "tasks/"))
        link, browser = gateway.resolve("pushed")["downloadUrl"], sign_in(daemon, ADMIN_KEY)

        assert "Encrypted 4 values" in site.run("secret-key", "rotate").stderr
        assert (gateway.keyless.get(link).status_code, browser.get("/v1/jobs").status_code) == (200, 200)
        site.run("secret-key", "retire")
        assert (old in path.read_text(), path.stat().st_mode & 0o777) == (False, 0o600)
        assert (gateway.keyless.get(link).status_code, browser.get("/v1/jobs").status_code) == (403, 401)

        assert (submit().json()["id"], submit(secrets={"TOKEN": "another"}).status_code) == (job["id"], 409)
        daemon.post(f"jobs/{job['id']}/cancel")
        (sent,) = receiver.await_requests(1)
    assert Webhook(route.secret).verify(sent.body, sent.headers)["type"] == "evaluation.cancelled"
    daemon.post(f"jobs/{job['id']}/retry")
    assert uses(site, secret_key=old.strip()) == [("current", 0), ("missing", 5)]


@pytest.mark.heavy
def test_a_key_in_the_settings_is_changed_process_by_process(engine_site):
    site, both = engine_site, {"secret_key": NEW, "other_secret_keys": OLD}
    daemon, worker = site.serve(slots=0, secret_key=OLD), site.worker(secret_key=OLD, worker_name="behind")
    daemon.post(f"workers/{until(lambda: daemon.items('workers'))[0]['id']}/drain")
    daemon.put("secrets/token", {"value": "0123456789"})
    job, ended = (daemon.submit({"a": CHECKS_TOKEN}, secret_refs={"TOKEN": "token"}) for _ in range(2))
    daemon.post(f"jobs/{ended['id']}/cancel")

    assert "only you can change" in site.run("secret-key", "rotate", expect=1, **both).stderr
    assert "lack the current key: behind" in site.run("secret-key", "reencrypt", expect=1, **both).stderr
    for keys in (both, {"secret_key": NEW}):
        assert "current key of 1 worker" in site.run("secret-key", "retire", expect=1, **keys).stderr
    worker.stop()
    assert "needed to read 3 values" in site.run("secret-key", "retire", expect=1, **both).stderr
    for command in ("reencrypt", "retire"):
        assert "can read 3 values" in site.run("secret-key", command, expect=1, secret_key=NEW).stderr
    assert "at least 32" in site.run("secret-key", "status", expect=1, other_secret_keys=f"{OLD},short").stderr

    daemon.process.stop()
    daemon = site.serve(slots=0, **both)
    retry = daemon.post(f"jobs/{daemon.finish(ended)['id']}/retry")
    worker = site.worker(secret_key=NEW)
    assert verdict(daemon.result(retry)) == (1, None)
    assert "no worker has the secret_key" in daemon.job(job)["waiting"]
    site.run("secret-key", "reencrypt", **both)
    assert verdict(daemon.result(job)) == (1, None)
    assert "you can empty other_secret_keys" in site.run("secret-key", "retire", **both).stderr


@pytest.mark.heavy
def test_an_agent_keeps_its_token_through_a_rotation_and_an_adoption(engine_site):
    site = engine_site
    with scripted_models(site.engine) as models:
        daemon, first = site.serve(slots=0), site.worker()
        command = f"{WAIT}; {call()}; echo token=$ANTHROPIC_API_KEY"
        job, trial = daemon.start_agent(
            task(), **own_agent(command, base_url=models.url, secrets={"ANTHROPIC_API_KEY": KEY})
        )
        site.run("secret-key", "rotate")
        assert verdict(daemon.run_task(CHECKS_TOKEN, **WITH_TOKEN)) == (1, None)
        assert "1 running attempt" in site.run("secret-key", "retire", expect=1).stderr
        first.stop()
        site.worker().await_event("attempt.adopted")
        daemon.release(trial)
        log = daemon.log(daemon.result(job))
    assert ("status=200" in log, "token=[REDACTED]" in log) == (True, True), log
    site.run("secret-key", "retire")


@pytest.mark.heavy
def test_more_values_than_a_batch_are_moved_and_one_that_is_set_meanwhile_keeps_its_new_value(site):
    daemon = site.serve(slots=0)
    for number in range(450):
        daemon.put(f"secrets/s{number:03}", {"value": "0123456789"})
    with holding(site, "SELECT FROM secrets WHERE name = 's000' FOR UPDATE"):
        rotation = site.start("secret-key", "rotate")
        await_statement(site, "UPDATE secrets")
        assert "Another" in site.run("secret-key", "rotate", expect=1).stderr
        daemon.put("secrets/s001", {"value": "set meanwhile"})
        (meanwhile,) = site.sql("SELECT value FROM secrets WHERE name = 's001'")
    assert (rotation.code, uses(site)) == (0, [("current", 450), ("other", 0)])
    assert site.sql("SELECT value FROM secrets WHERE name = 's001'") == [meanwhile]


@pytest.mark.heavy
def test_a_key_file_that_an_editor_has_saved_holds_the_same_keys(site):
    site.serve(slots=0, secret_key=OLD).put("secrets/stored", {"value": "0123456789"})
    (site.home / "secret.key").write_text(f"{OLD}\r\n{NEW}\r\n", encoding="utf-8-sig")
    assert uses(site) == [("current", 1), ("other", 0)]


def test_no_key_is_rotated_where_there_is_no_installation(tmp_path):
    with Site(tmp_path, None) as site:
        for command in ("status", "rotate", "retire"):
            assert "There is no installation" in site.run("secret-key", command, expect=1).stderr
        assert not site.home.exists()


@pytest.mark.heavy
def test_a_linked_key_file_stays_linked_and_no_retired_key_is_lost(site):
    site.serve(slots=0, secret_key=OLD).put("secrets/stored", {"value": "0123456789"})
    (shared := site.folder / "shared.key").write_text(f"{OLD}\n")
    (site.home / "secret.key").symlink_to(shared)
    keys = ""
    for _ in range(2):
        keys += shared.read_text()
        site.run("secret-key", "rotate")
        site.run("secret-key", "retire")
    assert uses(site, secret_key=shared.read_text()) == [("current", 1)]
    retired = site.home / "retired.keys"
    assert (retired.read_text(), retired.stat().st_mode & 0o777) == (keys, 0o600)


def test_an_api_key_is_replaced_and_the_old_one_works_for_a_while(site):
    daemon, kept = site.serve(slots=0, api_key=None), site.home / "api-key"

    def rotate(place, *flags, **how):
        key_id = site.sql("SELECT id FROM api_keys ORDER BY seq")[place][0]
        return site.run("keys", "rotate", key_id, *flags, **how)

    def statuses(*clients):
        return [client.get("/v1/destinations").status_code for client in clients]

    first = kept.read_text().strip()
    browser, second = sign_in(daemon, first), rotate(0).stdout.strip()
    assert (statuses(browser, *map(daemon.client, (first, second))), kept.read_text().strip()) == (3 * [200], second)
    rotate(0, "--overlap-sec", 0)
    assert statuses(browser, *map(daemon.client, (first, second))) == [401, 401, 200]
    assert "is revoked" in rotate(0, expect=1).stderr
    assert {key["name"] for key in json.loads(site.run("keys", "list", "--json").stdout)["items"]} == {"first"}
