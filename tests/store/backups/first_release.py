"""An installation as the first release left it: its backup, and what its API said.

`python -m tests.store.backups.first_release` made both, on a Docker engine. They are of use only for being old, so a
later release adds a pair of its own instead of making these again.
"""

import gzip
import hashlib
import json
import tempfile
from pathlib import Path

from tests.store.survey import pulled, survey
from tests.support import job_folders
from tests.support.daemon import Site
from tests.support.engine import Engine, find_test_engine
from tests.support.gateway import B, Gateway
from tests.support.models import DOLLAR_A_CALL, KEY, call, own_agent, scripted_models
from tests.support.postgres import shared_postgres
from tests.support.receiver import Receiver
from tests.support.tasks import task, tree, write
from tests.support.waiting import until

BACKUP = Path(__file__).with_suffix(".zip")
RECORD = Path(__file__).with_suffix(".json.gz")
STORED, GIVEN = "stored-in-the-first-release", "given-in-the-first-release"
QUEUED = {
    "benchmark": "first@stable",
    "agent": "oracle",
    "name": "queued",
    "tasks": ["secrets"],
    "secrets": {"GIVEN": GIVEN},
    "secret_refs": {"STORED": "stored"},
}
_DIGEST = hashlib.sha256(f"{STORED} {GIVEN}\n".encode()).hexdigest()
_TASKS = {
    "right": task("echo working; printf 'a\\0\\t\\377' >/logs/artifacts/made"),
    "wrong": task(test='echo \'{"reward": 0.1, "b": 1e-9, "a": 0}\' >/logs/verifier/reward.json'),
    "broken": task(test="echo 'no réward'"),
    "secrets": task('echo "$STORED $GIVEN" | sha256sum >sum', f"grep {_DIGEST} sum"),
}


def recorded():
    return json.loads(gzip.decompress(RECORD.read_bytes()))


def _fill(site, models, receiver):
    write(site.home, {"trialyard.toml": "max_files = 4000\n", "agents/idle.toml": 'command = "true"\n'})
    daemon, worker = site.serve(slots=0), site.worker(worker_name="first")
    keys = {name: site.run("keys", "create", name, "--scope", "read").stdout.strip() for name in ("kept", "revoked")}
    site.run("keys", "revoke", json.loads(site.run("keys", "list", "--json").stdout)["items"][1]["id"])
    daemon.put("secrets/stored", {"value": STORED})
    hook = daemon.post("destinations", {"name": "hook", "kind": "webhook", "url": receiver.url})

    daemon.push({"right": _TASKS["right"]}, "first")
    daemon.push(_TASKS, "first")
    daemon.put("benchmarks/first/tags/stable", {"ref": "2"})
    ended = daemon.finish(daemon.post("jobs", {"benchmark": "first", "agent": "oracle", "exclude_tasks": ["secrets"]}))
    daemon.finish(daemon.post(f"jobs/{ended['id']}/retry"))
    (skill,) = daemon.push_skills({"tidy/SKILL.md": "---\nname: tidy\ndescription: Tidies\n---\nBe tidy.\n"})
    model = own_agent(call(), base_url=models.url, secrets={"ANTHROPIC_API_KEY": KEY}, model_prices=DOLLAR_A_CALL)
    job = daemon.post("jobs", {"benchmark": "first@1", "skills": [skill["digest"]]} | model)
    assert daemon.finish(job)["cost_usd"] == 1

    said = {"agent/trajectory.json": job_folders.trajectory({"source": "agent", "message": "done"})}
    job_folders.imported(daemon, {"a__1": job_folders.trial("a", files=said), "b__1": job_folders.trial("b", 0)})
    gateway = Gateway(daemon)
    version = gateway.push("pushed", tree({"a": task()}, "tasks/"))
    filed = f"{B}/evaluations/" + gateway.post(f"{B}/evaluations", {"versionId": version})["evaluationId"]
    gateway.post(f"{filed}/samples", {"samples": [{"exampleId": "a", "reward": 1}]})
    gateway.post(f"{filed}/finalize", {})
    until(lambda: len(daemon.items("deliveries", state="delivered")) == 5)

    worker.stop()
    # An engine's id has the name and a path of its machine.
    site.sql("UPDATE attempts SET engine_id = 'first', record = replace(record::text, engine_id, 'first')::json")
    daemon.http.post("/v1/jobs", json=QUEUED, headers={"Idempotency-Key": "queued"}).raise_for_status()
    daemon.patch("destinations/hook", {"enabled": False})
    site.run("backup", BACKUP)
    archive = hashlib.sha256(pulled(daemon, "pushed")).hexdigest()
    return {"survey": survey(daemon), "keys": keys, "signing_secret": hook["secret"], "archive": archive}


def main():
    engine = Engine.prepare(find_test_engine())
    with (
        tempfile.TemporaryDirectory() as folder,
        scripted_models(engine) as models,
        Receiver() as receiver,
        shared_postgres() as postgres,
        Site(Path(folder), postgres.new_database(), engine) as site,
    ):
        RECORD.write_bytes(gzip.compress(json.dumps(_fill(site, models, receiver)).encode(), mtime=0))


if __name__ == "__main__":
    main()
