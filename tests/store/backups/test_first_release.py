"""What the first release wrote can still be read and used."""

import hashlib

import pytest
from standardwebhooks import Webhook

from tests.store.backups.first_release import BACKUP, QUEUED, recorded
from tests.store.staging import NEXT, later_release
from tests.store.survey import as_known, pulled, survey
from tests.support.daemon import Site, verdict
from tests.support.receiver import Receiver


def test_all_of_it_is_read_back_and_its_keys_and_secrets_work(empty):
    empty.run("restore", BACKUP)
    daemon, then = empty.serve(slots=0), recorded()
    assert as_known(survey(daemon), then["survey"]) == then["survey"]
    assert hashlib.sha256(pulled(daemon, "pushed")).hexdigest() == then["archive"]
    assert [daemon.client(key).get("/v1/jobs").status_code for key in then["keys"].values()] == [200, 401]
    assert [agent["problem"] for agent in daemon.items("agents") if agent["name"] == "idle"] == [None]

    queued = then["survey"]["jobs"][0]
    assert daemon.http.post("/v1/jobs", json=QUEUED, headers={"Idempotency-Key": "queued"}).json()["id"] == queued["id"]
    assert daemon.post("jobs", QUEUED)["id"] == daemon.items("jobs")[0]["id"]
    with Receiver() as receiver:
        daemon.patch("destinations/hook", {"url": receiver.url, "enabled": True})
        daemon.post(f"jobs/{queued['id']}/cancel")
        (sent,) = receiver.await_requests(1)
    assert Webhook(then["signing_secret"]).verify(sent.body, sent.headers)["data"]["id"] == queued["evaluation_id"]


@pytest.mark.heavy
def test_a_later_release_migrates_it_and_runs_its_queued_job(tmp_path, postgres, engine):
    later = later_release(
        tmp_path,
        """op.execute("ALTER TABLE secrets ADD COLUMN secret_length integer")""",
        """op.execute("UPDATE jobs SET name = upper(name)")""",
        usable_from=NEXT,
    )
    with Site(tmp_path, None, engine) as site:
        site.run("restore", BACKUP, **later)
        daemon = site.serve(**later)
        job = daemon.items("jobs")[0]
        assert (job["name"], verdict(daemon.result(job))) == ("QUEUED", (1, None))
        assert "Upgrade Trialyard" in site.run("keys", "list", expect=1).stderr
