"""Serves the files of /packages as a Python index and an npm registry. Run as a script, inside a container.

    /simple/NAME/    the wheels of a project         /npm/NAME    the npm package of that name
    /files/FILE      a file                          /seen        the paths that have been asked for

As an HTTPS proxy, it answers for every host itself with /tmp/server.pem, and gives the file that the URL ends in.
It prints its port when it listens, and never opens a connection.
"""

import json
import re
import ssl
import tarfile
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote

FOLDER = Path("/packages")
seen = []


def project_page(name):
    wheels = [
        path.name for path in FOLDER.glob("*.whl") if re.sub("[_.]+", "-", path.name.split("-")[0].lower()) == name
    ]
    return "".join(f'<a href="/files/{wheel}">{wheel}</a>' for wheel in wheels)


@cache
def npm_manifest(path):
    with tarfile.open(path) as tar:
        return json.load(tar.extractfile("package/package.json"))


def npm_document(name, host):
    for path in FOLDER.glob("*.tgz"):
        if (manifest := npm_manifest(path))["name"] == name:
            versions = {manifest["version"]: manifest | {"dist": {"tarball": f"http://{host}/files/{path.name}"}}}
            return json.dumps({"name": name, "dist-tags": {"latest": manifest["version"]}, "versions": versions})
    return ""


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def find(self, path):
        if path == "/seen":
            return "application/json", json.dumps(seen).encode()
        seen.extend([path] * (self.command == "GET"))
        if path.startswith("/simple/"):
            return "text/html", project_page(path.split("/")[2]).encode()
        if path.startswith("/npm/"):
            return "application/json", npm_document(path.removeprefix("/npm/"), self.headers["Host"]).encode()
        file = FOLDER / Path(path).name
        return "application/octet-stream", file.read_bytes() if file.is_file() else b""

    def do_GET(self):
        kind, body = self.find(unquote(self.path))
        self.send_response(200 if body else 404)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def do_HEAD(self):
        self.do_GET()

    def do_CONNECT(self):
        self.send_response(200)
        self.end_headers()
        (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain("/tmp/server.pem")
        Handler(tls.wrap_socket(self.connection, server_side=True), self.client_address, self.server)


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 256
    server = ThreadingHTTPServer(("0.0.0.0", 0), Handler)
    print(server.server_port, flush=True)
    server.serve_forever()
