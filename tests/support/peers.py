"""Servers that a sandbox or an engine talks to. Run as a script, inside a container on the engine's own network.

    registry PASSWORD REFUSALS    an image registry that serves this container's own files as team/app:1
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
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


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


def small_image():
    programs = [f"/usr/bin/{name}" for name in ("bash", "mkdir", "rm", "sleep")]
    libraries = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", *programs], text=True))
    layer = io.BytesIO()
    with tarfile.open(fileobj=layer, mode="w", dereference=True) as tar:
        for path in {*programs, *libraries}:
            tar.add(path)
        tar.add("/usr/bin/bash", "bin/bash")
    architecture = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
    rootfs = {"type": "layers", "diff_ids": [digest(layer.getvalue())]}
    config = json.dumps({"architecture": architecture, "os": "linux", "config": {}, "rootfs": rootfs}).encode()
    return config, gzip.compress(layer.getvalue(), 1)


def registry(password, refusals):
    config, layer = small_image()
    kind = "application/vnd.docker.distribution.manifest.v2+json"
    parts = [("container.image.v1+json", config), ("image.rootfs.diff.tar.gzip", layer)]
    first, second = (
        {"mediaType": f"application/vnd.docker.{t}", "size": len(b), "digest": digest(b)} for t, b in parts
    )
    manifest = json.dumps({"schemaVersion": 2, "mediaType": kind, "config": first, "layers": [second]}).encode()
    served = {"manifests/1": manifest, f"manifests/{digest(manifest)}": manifest}
    served |= {f"blobs/{digest(blob)}": blob for blob in (config, layer)}
    left = [int(refusals)]

    class Registry(Handler):
        def refuse(self, status, code, **headers):
            body = json.dumps({"errors": [{"code": code, "message": code.lower().replace("_", " ")}]}).encode()
            self.answer(status, body, Content_Type="application/json", **headers)

        def do_GET(self):
            body = served.get(self.path.removeprefix("/v2/team/app/"))
            if not self.knows("Authorization", password):
                self.refuse(401, "UNAUTHORIZED", WWW_Authenticate='Basic realm="tests"')
            elif self.path == "/v2/":
                self.answer(200)
            elif left[0] > 0:
                left[0] -= self.command == "GET"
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
