"""The Docker engine that tests run on."""

import json
import os
import socket
import subprocess
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from ipaddress import ip_network
from pathlib import Path
from urllib.parse import urlencode
from uuid import uuid4

from anyio.from_thread import start_blocking_portal

from tests.support.waiting import until
from trialyard.sandbox.docker.backend import DockerBackend
from trialyard.sandbox.docker.client import EngineAddress, EngineClient, find_engine
from trialyard.settings import Settings
from trialyard.system.outbound import OutboundConfig

STOCK_IMAGE = "debian:bookworm-slim"
BASE_IMAGE = "trialyard-tests:base-1"
_WITH_TOOLS = f"""FROM {STOCK_IMAGE}
RUN command -v curl && command -v ps && python3 -m pytest --version || \\
    (apt-get update && apt-get install -y --no-install-recommends ca-certificates curl procps python3 python3-pytest)
"""


def find_test_engine():
    return None if os.environ.get("TRIALYARD_TEST_NO_ENGINE") else find_engine().url


def connect(url):
    scheme, _, place = url.partition("://")
    if scheme != "unix":
        return socket.create_connection(tuple(place.rsplit(":", 1)))
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(place)
    return connection


async def _check_isolation(url):
    """The first worker on an engine tries two sandboxes. Done here, that adds no calls to whichever test is first."""
    client, settings = EngineClient(EngineAddress(url), 60), Settings(proxy_image=BASE_IMAGE)
    backend = DockerBackend(client, settings, uuid4(), OutboundConfig.from_settings(settings), Path())
    try:
        await backend.describe()
        await backend.remove_shared(0)
    finally:
        await client.aclose()


@dataclass(frozen=True)
class Engine:
    """A Docker engine as a test sees it, apart from any worker."""

    url: str

    @classmethod
    def prepare(cls, url):
        engine = cls(url)
        if not engine.docker("images", "--quiet", BASE_IMAGE):
            engine.docker("build", "--tag", BASE_IMAGE, "-", stdin=_WITH_TOOLS.encode())
        with start_blocking_portal() as portal:
            portal.call(_check_isolation, url)
        return engine

    def docker(self, *args, stdin=b"", check=True):
        env = {"PATH": os.environ["PATH"], "HOME": os.environ.get("HOME", "/"), "DOCKER_HOST": self.url}
        done = subprocess.run(["docker", *args], input=stdin, capture_output=True, env=env, timeout=600, check=False)
        if check and done.returncode:
            raise subprocess.SubprocessError(f"docker {args[0]}: {done.stderr.decode()}")
        return done.stdout.decode().strip()

    @property
    def gateway(self):
        """The address of the engine's machine on the default bridge, where builds and Harbor's containers reach it."""
        subnet = self.docker("network", "inspect", "--format={{(index .IPAM.Config 0).Subnet}}", "bridge")
        return str(ip_network(subnet)[1])

    def push(self, image, name):
        self.docker("tag", image, name)
        self.docker("push", name)
        return name

    def listed(self, path, **filters):
        """A list from the Engine API. Every test asks for several, and a start of `docker` takes 70 ms of CPU time."""
        query = urlencode({"all": 1, "filters": json.dumps({key: [value] for key, value in filters.items()})})
        with closing(HTTPConnection("engine")) as http:
            http.sock = connect(self.url)
            http.sock.settimeout(600)
            http.request("GET", f"/{path}?{query}")
            response = http.getresponse()
            assert response.status == 200, response.read()
            return json.load(response)

    def labelled(self, kind, installation):
        """The ids of an installation's containers or networks, or the names of its volumes."""
        path = "containers/json" if kind == "container" else f"{kind}s"
        found = self.listed(path, label=f"trialyard.installation={installation}")
        if kind == "volume":
            return sorted(each["Name"] for each in found["Volumes"] or ())
        return sorted(each["Id"] for each in found)

    def remove_all_of(self, installation):
        for kind, flags in (("container", ["--force", "--volumes"]), ("network", []), ("volume", [])):
            if found := self.labelled(kind, installation):
                self.docker(kind, "rm", *flags, *found, check=False)
        images = self.listed("images/json", reference=(repository := f"trialyard-{installation.hex[:12]}"))
        if tags := [tag for image in images for tag in image["RepoTags"] if tag.startswith(repository)]:
            self.docker("rmi", *tags, check=False)

    @contextmanager
    def container(self, *args):
        started = self.docker("run", "--detach", *args)
        try:
            yield started
        finally:
            self.docker("rm", "--force", "--volumes", started, check=False)

    @contextmanager
    def peer(self, *args, setup="true", script="peers.py", image=BASE_IMAGE):
        """Runs one of the servers beside this file, and yields its port."""
        source = Path(__file__).with_name(script).read_text()
        command = ["bash", "-c", f'{setup}; exec python3 -c "$@"', "peer", source, *map(str, args)]
        with self.container("--network=host", image, *command) as started:
            yield until(lambda: self.docker("logs", started), "a peer to listen")
