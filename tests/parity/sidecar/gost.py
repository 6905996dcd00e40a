#!/usr/bin/python3
"""A stand-in for gost, the transparent proxy in Harbor's sidecar. It passes connections to allowed addresses only.

Names are not read from the connection, because the engine has no uplink and so no allowed name resolves.
"""

import socket
import socketserver
import threading
from contextlib import suppress
from pathlib import Path

# Harbor's firewall rules send connections to this port, and let those with this mark out.
PORT, MARK = 12345, 114514
ALLOWED = Path("/opt/egress-sidecar/allowlist.txt")
SO_ORIGINAL_DST = 80


def copy(source, target):
    with suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


class Handler(socketserver.BaseRequestHandler):
    def handle(self):
        wanted = self.request.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
        address, port = socket.inet_ntoa(wanted[4:8]), int.from_bytes(wanted[2:4], "big")
        if address in ALLOWED.read_text().split():
            with socket.socket() as upstream:
                upstream.setsockopt(socket.SOL_SOCKET, socket.SO_MARK, MARK)
                upstream.connect((address, port))
                threading.Thread(target=copy, args=(self.request, upstream), daemon=True).start()
                copy(upstream, self.request)


if __name__ == "__main__":
    socketserver.ThreadingTCPServer(("0.0.0.0", PORT), Handler).serve_forever()
