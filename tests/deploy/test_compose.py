import json
import os
import shutil
import socket
import subprocess
from uuid import UUID, uuid4

import pytest

from tests.deploy.image import postgres_image
from tests.support.daemon import PROJECT
from tests.support.tasks import WAIT, tar, task, tree
from tests.support.tools import tool
from tests.support.waiting import until


class Stack:
    """A copy of deploy/compose, without the developer's own secrets and settings."""

    def __init__(self, folder, engine_url):
        self.folder = folder / "compose"
        shutil.copytree(PROJECT / "deploy/compose", self.folder, ignore=shutil.ignore_patterns("*.env"))
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "DOCKER_HOST": engine_url}
        self.env["COMPOSE_PROJECT_NAME"] = f"test-{uuid4().hex[:8]}"

    def run(self, *command, stdin=b"", **env):
        return subprocess.run(command, input=stdin, cwd=self.folder, env=self.env | env, capture_output=True)

    def make_env(self):
        assert (done := self.run("./make-env")).returncode == 0, done.stderr
        return dict(line.split("=") for line in (self.folder / ".env").read_text().splitlines())

    def compose(self, *args, **how):
        done = self.run(tool("compose/bin/docker-compose"), *args, **how)
        if done.returncode:
            raise subprocess.SubprocessError((done.stdout + done.stderr).decode())
        return done.stdout.decode().strip()

    def services(self, *files, **env):
        options = [f"--file={name}" for name in files]
        return json.loads(self.compose(*options, "config", "--format=json", **env))["services"]


@pytest.fixture
def unstarted(tmp_path, monkeypatch):
    # By a relative path, since a socket's may not be long.
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as idle:
        idle.bind("engine.sock")
        yield Stack(tmp_path, f"unix://{tmp_path}/engine.sock")


def test_secrets_are_new_private_and_never_replaced(unstarted):
    first, path = unstarted.make_env(), unstarted.folder / ".env"
    assert path.stat().st_mode & 0o777 == 0o600
    written = path.read_text()
    assert b"is there already" in unstarted.run("./make-env").stderr
    assert path.read_text() == written
    path.unlink()
    assert b"is not a socket" in unstarted.run("./make-env", DOCKER_HOST="unix:///nonexistent").stderr
    same = {name for name, value in unstarted.make_env().items() if value == first[name]}
    assert same == {"DOCKER_SOCKET", "DOCKER_GID"}


@pytest.mark.parametrize("secret", ["POSTGRES_PASSWORD", "TRIALYARD_SECRET_KEY", "TRIALYARD_API_KEY"])
def test_no_secret_has_a_default(unstarted, secret):
    unstarted.make_env()
    with pytest.raises(subprocess.SubprocessError, match=f"{secret} is missing a value: run ./make-env"):
        unstarted.services(**{secret: ""})


def test_ports_are_on_loopback_and_only_workers_get_the_engine(unstarted):
    made, services = unstarted.make_env(), unstarted.services()
    published = {(name, port["host_ip"]) for name, each in services.items() for port in each.get("ports", ())}
    assert published == {("api", "127.0.0.1"), ("phoenix", "127.0.0.1")}
    for private, holder in (("DOCKER_SOCKET", "worker"), ("TRIALYARD_API_KEY", "api")):
        assert [name for name, each in services.items() if made[private] in json.dumps(each)] == [holder]
    assert not services["phoenix"]["networks"].keys() & services["postgres"]["networks"].keys()


def test_workers_share_only_blobs_with_the_api(unstarted):
    unstarted.make_env()
    api, worker = ({each.get("source") for each in unstarted.services()[name]["volumes"]} for name in ("api", "worker"))
    assert api & worker == {"blobs", None}


def test_every_part_uses_a_database_that_is_given(unstarted):
    unstarted.make_env()
    services = unstarted.services(TRIALYARD_DATABASE_URL="postgresql://own/db")
    used = {services[name]["environment"]["TRIALYARD_DATABASE_URL"] for name in ("migrate", "api", "worker")}
    assert used == {"postgresql://own/db"}


def test_several_machines_must_name_the_blob_store_that_they_share(unstarted):
    unstarted.make_env()
    given = {"POSTGRES_ADDRESS": "10.0.0.5:5432", "TRIALYARD_DATABASE_URL": "postgresql://first/trialyard"}
    for files in (["compose.yaml", "share.yaml"], ["worker.yaml"]):
        with pytest.raises(subprocess.SubprocessError, match="TRIALYARD_BLOB_URL is missing"):
            unstarted.services(*files, **given)
        services = unstarted.services(*files, **given, TRIALYARD_BLOB_URL="s3://shared")
        daemons = services.keys() & {"api", "worker"}
        assert {services[name]["environment"]["TRIALYARD_BLOB_URL"] for name in daemons} == {"s3://shared"}


@pytest.fixture
def stack(tmp_path, engine, image):
    stack = Stack(tmp_path, engine.url)
    stack.key = stack.make_env()["TRIALYARD_API_KEY"]
    stack.env |= {"IMAGE": image, "POSTGRES_IMAGE": postgres_image(engine), "API_ADDRESS": "127.0.0.1:0"}
    yield stack
    print(logs := stack.compose("logs", "--no-log-prefix"))
    stack.compose("down", "--volumes")
    for installation in {json.loads(line)["installation"] for line in logs.splitlines() if "worker.ready" in line}:
        engine.remove_all_of(UUID(installation))


@pytest.mark.release_only
@pytest.mark.timeout(900)
def test_it_runs_a_job_through_the_replacement_of_its_worker(stack, engine, image):
    (stack.folder / "trialyard.env").write_text("TRIALYARD_WORKER_NAME=first\n")
    stack.compose("up", "--wait", "api", "worker")
    stack.compose("exec", "-T", "worker", "trialyard", "doctor")
    tasks = {
        "built": task(WAIT, "test -e /built", dockerfile="RUN touch /built"),
        "composed": task(
            passes_if="test $GIVEN = yes",
            files={"environment/docker-compose.yaml": "services: {main: {environment: {GIVEN: 'yes'}}}"},
        ),
    }
    # The engine may have a network of its own, so the published port is reached from a container.
    client = ["run", "--rm", "--interactive", "--network=host", f"--env=TRIALYARD_API_KEY={stack.key}"]
    client += [f"--env=TRIALYARD_URL=http://{stack.compose('port', 'api', '8321')}", "--entrypoint=bash", image, "-ec"]
    engine.docker(*client, "cat >t.tar; trialyard push t.tar --name b", stdin=tar(tree(tasks)))

    def api(path, body=None):
        call = f"""import httpx, os
answer = httpx.request({"POST" if body else "GET"!r}, os.environ["TRIALYARD_URL"] + "/v1/{path}", json={body!r},
    headers={{"Authorization": "Bearer " + os.environ["TRIALYARD_API_KEY"]}}, timeout=200)
print(answer.raise_for_status().text)"""
        text = engine.docker(*client, "python", stdin=call.encode())
        return text if path.endswith("logs") else json.loads(text)

    job = api("jobs", {"benchmark": "b", "agent": "oracle"})
    (built,) = (f"trials/{each['id']}" for each in api(f"jobs/{job['id']}/trials")["items"] if each["task"] == "built")
    until(lambda: "working" in api(f"{built}/logs"), "the agent to start")

    stack.compose("stop", "worker")
    assert json.loads(stack.compose("ps", "--all", "--format=json", "worker"))["ExitCode"] == 0
    (stack.folder / "trialyard.env").write_text("TRIALYARD_WORKER_NAME=second\n")
    stack.compose("up", "--wait", "--no-deps", "worker")
    engine.docker("exec", api(built)["attempts"][0]["sandbox"], "touch", "/go")

    assert api(f"jobs/{job['id']}?wait=120")["state"] == "completed"
    assert [each["reward"] for each in api(f"jobs/{job['id']}/trials")["items"]] == [1, 1]
    assert [each["worker"] for each in api(built)["attempts"]] == ["second"]
    assert api(f"{built}/logs").endswith("working"), "the API reads the blobs that a worker wrote"
    logs = stack.compose("logs")
    assert stack.key not in logs
    assert "sign-in" not in logs
