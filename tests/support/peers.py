"""Servers that a sandbox or an engine talks to. Run as a script, inside a container on the engine's own network.

    registry PASSWORD REFUSALS    an image registry that serves this container's own files as team/app
    proxy ADDRESS PASSWORD        an HTTP proxy that answers for every host itself, over TLS too
    downloads                     a host that answers /N/NAME with an install script, after N answers of 503

Each prints its port when it listens. None ever opens a connection.
"""

import base64
import gzip
import hashlib
import io
import json
import platform
import re
import ssl
import subprocess
import sys
import tarfile
import threading
from collections import Counter
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from uuid import uuid4


class Handler(BaseHTTPRequestHandler):
    def answer(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def knows(self, header, password):
        return self.headers.get(header) == "Basic " + base64.b64encode(f"user:{password}".encode()).decode()

    def log_message(self, *_):
        pass


def digest(data):
    return "sha256:" + hashlib.sha256(data).hexdigest()


def small_image(architecture, runs):
    """Its programs are this machine's whatever it says, as if emulated. Without `runs` they are no machine's."""
    programs = [f"/usr/bin/{name}" for name in ("bash", "mkdir", "rm", "sleep")]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    files = {path: Path(path).read_bytes() for path in {*programs, *libraries}}
    if not runs:
        files = {path: data[:18] + b"\xfe\xff" + data[20:] for path, data in files.items()}
    files |= {"bin/bash": files["/usr/bin/bash"], "bin/sh": files["/usr/bin/bash"], "platform": architecture.encode()}
    files |= {"etc/passwd": b"root:x:0:0::/:/bin/bash\n", "etc/group": b"root:x:0:\n"}
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w") as tar:
        for path, data in files.items():
            member = tarfile.TarInfo(path.lstrip("/"))
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))
    rootfs = {"type": "layers", "diff_ids": [digest(layer.getvalue())]}
    # The label makes it an image that the engine has never seen.
    settings = {"WorkingDir": f"/{architecture}", "Labels": {"made": str(uuid4())}}
    config = json.dumps({"architecture": architecture, "os": "linux", "config": settings, "rootfs": rootfs}).encode()
    return config, gzip.compress(layer.getvalue(), 1)


def registry(password, refusals):
    served = {}

    def put(place, kind, body):
        served[f"{place}/{digest(body)}"] = (kind := f"application/vnd.docker.{kind}"), body
        return {"mediaType": kind, "size": len(body), "digest": digest(body)}

    def put_manifest(kind, **fields):
        document = {"schemaVersion": 2, "mediaType": f"application/vnd.docker.{kind}", **fields}
        return put("manifests", kind, json.dumps(document).encode())

    def image(architecture, runs=True):
        config, layer = small_image(architecture, runs)
        return put_manifest(
            "distribution.manifest.v2+json",
            config=put("blobs", "container.image.v1+json", config),
            layers=[put("blobs", "image.rootfs.diff.tar.gzip", layer)],
        ) | {"platform": {"os": "linux", "architecture": architecture}}

    def index(*images):
        return put_manifest("distribution.manifest.list.v2+json", manifests=images)

    own, other = ("amd64", "arm64") if platform.machine() == "x86_64" else ("arm64", "amd64")
    tags = {
        "1": lambda: image(own),
        "both": lambda: index(image(own), image(other)),
        "other": lambda: index(image(other)),
        "other-alone": lambda: image(other),
        "not-emulated": lambda: index(image(other, runs=False)),
        "rare": lambda: index(image("s390x")),
    }

    @cache
    def find(path):
        make = tags.get(path.removeprefix("manifests/"))
        return served.get(f"manifests/{make()['digest']}" if make else path, (None, None))

    left, making = [int(refusals)], threading.Lock()

    class Registry(Handler):
        def handle(self):
            # An engine tries TLS first, and falls back only if the answer is plainly HTTP.
            if self.rfile.peek(1)[:1] == b"\x16":
                self.wfile.write(b"HTTP/1.0 400 Bad Request\r\n\r\n")
            else:
                super().handle()

        def refuse(self, status, code, **headers):
            body = json.dumps({"errors": [{"code": code, "message": code.lower().replace("_", " ")}]}).encode()
            self.answer(status, body, Content_Type="application/json", **headers)

        def do_GET(self):
            with making:
                kind, body = find(self.path.removeprefix("/v2/team/app/"))
            if password and not self.knows("Authorization", password):
                self.refuse(401, "UNAUTHORIZED", WWW_Authenticate='Basic realm="tests"')
            elif self.path == "/v2/":
                self.answer(200)
            elif left[0] > 0:
                # One pull is one GET for an older engine, and five HEADs for the containerd store.
                left[0] -= 1 if self.command == "GET" else 0.2
                self.refuse(429, "TOOMANYREQUESTS")
            elif body is None:
                self.refuse(404, "MANIFEST_UNKNOWN")
            else:
                self.answer(200, body, Content_Type=kind, Docker_Content_Digest=digest(body))

        def do_HEAD(self):
            self.do_GET()

    return "127.0.0.1", Registry


def proxy(address, password):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("/tmp/server.pem")

    class Site(Handler):
        def do_GET(self):
            self.answer(200, b"through-the-proxy\n")

    class Proxy(Handler):
        def do_GET(self):
            self.answer(200, b"plainly\n") if self.knows("Proxy-Authorization", password) else self.answer(407)

        def do_CONNECT(self):
            if not self.knows("Proxy-Authorization", password):
                self.answer(407)
                return
            self.send_response(200)
            self.end_headers()
            Site(tls.wrap_socket(self.connection, server_side=True), self.client_address, self.server)

    return address, Proxy


def downloads():
    asked = Counter()

    class Downloads(Handler):
        def do_GET(self):
            asked[self.path] += 1
            is_up = asked[self.path] > int(self.path.split("/")[1])
            self.answer(200, b"touch /installed\n") if is_up else self.answer(503)

    return "0.0.0.0", Downloads


if __name__ == "__main__":
    host, handler = {"registry": registry, "proxy": proxy, "downloads": downloads}[sys.argv[1]](*sys.argv[2:])
    server = ThreadingHTTPServer((host, 0), handler)
    print(server.server_port, flush=True)
    server.serve_forever()
