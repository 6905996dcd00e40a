"""A real S3 server on loopback."""

import os
import random
import signal
import socket
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import httpx

from tests.support.tools import tool
from tests.support.waiting import until

_PARTS = ("master", "volume", "filer", "s3")


def _free_ports():
    """Below the range that the system hands out, where another test could get one while the server is down."""
    for port in random.SystemRandom().sample(range(20_000, 32_000), 1000):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


class Seaweed:
    def __init__(self, folder):
        self._program = tool("seaweedfs/bin/weed")
        self._folder = folder
        folder.mkdir()
        free = islice(_free_ports(), 2 * len(_PARTS))
        self._ports = dict(zip([f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")], free, strict=True))
        self._url = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": self._url,
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": "tests-secret",
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self):
        flags = [f"-{name}={port}" for name, port in self._ports.items()]
        flags += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none", "-dir=."]
        flags += [
            "-s3",
            "-s3.port.iceberg=0",
            # Room for a whole test: in its first seconds the server adds no second volume, and fails the write.
            "-master.volumeSizeLimitMB=4096",
            "-volume.max=40",
            "-volume.minFreeSpace=0",
        ]
        with (self._folder / "log").open("ab") as log:
            env = {"HOME": str(self._folder), "PATH": os.environ["PATH"]} | self.env
            self._process = subprocess.Popen(
                [self._program, "server", *flags], cwd=self._folder, env=env, stdout=log, stderr=log
            )
        until(self._works, "SeaweedFS to start")

    def stop(self):
        self._process.send_signal(signal.SIGKILL)
        self._process.wait()

    def keys(self, prefix=""):
        store = self._store()
        return [each["path"] for each in store.list(prefix).collect()]

    @contextmanager
    def failing(self, times):
        """The environment for a way in that answers 500 this often to the first blob that is asked for."""
        port, refused, lock = self._ports["s3.port"], [], threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def relay(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                with lock:
                    if "?" not in self.path and len(refused) < times and self.path in (refused or [self.path]):
                        refused.append(self.path)
                        return self.send_error(500)
                with closing(HTTPConnection("127.0.0.1", port)) as s3:
                    s3.request(self.command, self.path, body, dict(self.headers))
                    answer = s3.getresponse()
                    self.send_response_only(answer.status)
                    for name, value in answer.getheaders():
                        if name.lower() != "transfer-encoding":
                            self.send_header(name, value)
                    self.end_headers()
                    return self.wfile.write(answer.read())

            do_GET = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

            def log_message(self, *_):
                pass

        with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            try:
                yield self.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
            finally:
                server.shutdown()
        assert len(refused) == times

    def _store(self):
        from obstore.store import S3Store

        options = {"client_options": {"allow_http": True}, "retry_config": {"max_retries": 0}}
        return S3Store("blobs", endpoint=self._url, access_key_id="tests", secret_access_key="tests-secret", **options)

    def _works(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        with suppress(Exception):
            httpx.post(f"http://127.0.0.1:{self._ports['filer.port']}/buckets/blobs/", trust_env=False)
            self._store().put("ready", b"yes")
            return self._store().get("ready").bytes() == b"yes"
        return False
