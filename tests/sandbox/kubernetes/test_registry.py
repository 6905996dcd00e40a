"""What hosted registries do, and the test cluster's own does not. These need no cluster."""

import asyncio
import base64
import hashlib
import json
import threading
from contextlib import AsyncExitStack, contextmanager
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import UUID

import pytest

from tests.support.tasks import task
from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.sandbox.kubernetes.registry import RegistryClient
from trialyard.settings import Settings
from trialyard.store.postgres.database import Database
from trialyard.store.queue.resolved_images import ResolvedImageStore
from trialyard.system.outbound import ClientPool, OutboundConfig

LOGIN = base64.b64encode(b"me:secret").decode()
MANIFEST = json.dumps({"config": {"digest": "sha256:config"}}).encode()
CONFIG = json.dumps({"os": "linux", "architecture": "amd64", "config": {"User": "worker"}}).encode()


def index(*architectures):
    entries = [
        {"digest": f"sha256:{each}", "platform": {"os": "linux", "architecture": each}} for each in architectures
    ]
    return json.dumps({"manifests": entries}).encode()


@contextmanager
def serving(answer, calls=None):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path, self.headers.get("Authorization"), self.headers["Host"])
            if calls is not None:
                calls.append(f"{self.command} {self.path.split('/')[-2]}")
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@pytest.fixture(autouse=True)
def logins(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    return tmp_path / "config.json"


def digest(data):
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


async def resolve(host, name, job_id=None, *, known=None, lock=None):
    """As a worker that has just started."""
    settings = Settings(registry_mirror=f"http://{host}/hub")
    async with AsyncExitStack() as stack:
        registries = RegistryClient(
            ClientPool(OutboundConfig.from_settings(settings), stack), settings, known, lambda _: lock
        )
        return await registries.resolve(name, job_id)


async def test_a_login_buys_a_token_which_the_registrys_storage_never_sees(logins):
    def registry(path, authorization, host):
        if path == "/token?service=it&scope=pull":
            return (200, {}, b'{"token": "t"}') if authorization == f"Basic {LOGIN}" else (401, {}, b"")
        if authorization != "Bearer t":
            return 401, {"WWW-Authenticate": f'Bearer realm="http://{host}/token",service="it",scope="pull"'}, b""
        return {
            "manifests/3": (200, {}, both := index("arm64", "amd64")),
            f"manifests/{digest(both)}": (200, {}, both),
            "manifests/sha256:amd64": (200, {}, MANIFEST),
            "blobs/sha256:config": (307, {"Location": f"http://{storage}/config"}, b""),
        }[path.removeprefix("/v2/hub/library/python/")]

    with (
        serving(lambda _, authorization, __: (400, {}, b"") if authorization else (200, {}, CONFIG)) as storage,
        serving(registry) as host,
    ):
        logins.write_text(json.dumps({"auths": {host: {"auth": LOGIN}}}))
        found = await resolve(host, "python:3")
    assert found.reference == f"{host}/hub/library/python@{digest(MANIFEST)}"
    assert found.config == {"User": "worker"}


async def test_a_manifest_is_fetched_once_for_all_workers_and_jobs_and_a_job_keeps_its_image(site):
    daemon, calls, both = site.serve(slots=0), [], index("arm64", "amd64")
    first, second, third = (UUID(daemon.submit({"a": task()})["id"]) for _ in range(3))
    moved = MANIFEST + b" "
    served = {"3": both, digest(both): both, "sha256:amd64": MANIFEST, digest(moved): moved, "sha256:config": CONFIG}

    def registry(path, *_):
        body = served[path.rpartition("/")[2]]
        return 200, {"Docker-Content-Digest": digest(body)}, body

    database = Database(site.database_url)
    with serving(registry, calls) as host:
        ask = partial(resolve, host, known=ResolvedImageStore(database), lock=asyncio.Lock())
        (found,) = {each.reference for each in await asyncio.gather(*(ask("python:3", first) for _ in range(4)))}
        assert [call for call in calls if "HEAD" not in call] == ["GET manifests", "GET manifests", "GET blobs"]

        calls.clear()
        assert ((await ask("python:3", second)).reference, calls) == (found, ["HEAD manifests"])

        calls.clear()
        served["3"] = moved
        later = [await ask("python:3", first), await ask(found)]
        assert ([(each.reference, each.config) for each in later], calls) == ([(found, {"User": "worker"})] * 2, [])
        assert (await ask("python:3", third)).digest == digest(moved)

        nowhere = ResolvedImageStore(Database(f"postgresql:///absent?host={site.folder}"))
        assert (await ask("python:3", first, known=nowhere)).digest == digest(moved), "a trial outlives Postgres"
    await database.aclose()


@pytest.mark.parametrize(
    ("name", "status", "body", "error", "cause"),
    [
        ("a", 404, b"", TaskError, "has no a"),
        ("a", 401, b"", TaskError, "does not show it"),
        ("a", 200, index("arm64"), InfrastructureError, "no image for linux/amd64"),
        ("a/../b", 200, b"", TaskError, "not the name of an image"),
        ("a", 503, b"", InfrastructureError, "answered 503"),
        ("a", 200, b"<html>", InfrastructureError, "cannot be read"),
        ("a", 200, bytes(9 << 20), InfrastructureError, "too long"),
    ],
    ids=["absent", "private", "architecture", "name", "outage", "garbage", "size"],
)
async def test_only_what_is_wrong_with_the_image_is_the_tasks_fault(name, status, body, error, cause):
    with serving(lambda *_: (status, {}, body)) as host, pytest.raises(error, match=cause):
        await resolve(host, name)
