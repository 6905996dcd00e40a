"""Measures the memory of a daemon, or of reading a transcript, under a cap. It needs Linux."""

import json
import resource
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.daemon import ADMIN_KEY, PROJECT
from tests.support.waiting import WAIT_SEC

CAP = 4 * 1024**3


def memory_mb(pid, field="VmHWM"):
    """By default the peak. `VmRSS` is what it has now."""
    return int(Path(f"/proc/{pid}/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


@contextmanager
def growth(pid):
    """Yields a function that gives the MB by which the process's peak has passed what it had at the start."""
    resource.prlimit(pid, resource.RLIMIT_DATA, (CAP, CAP))
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    before = memory_mb(pid, "VmRSS")
    yield lambda: memory_mb(pid) - before


@contextmanager
def stalled(daemon, path, readers):
    """Clients that have had the start of an answer and read no more."""
    address = urlsplit(daemon.url)
    with ExitStack() as stack:
        clients = [stack.enter_context(socket.socket()) for _ in range(readers)]
        for client in clients:
            client.settimeout(WAIT_SEC)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16_384)
            client.connect((address.hostname, address.port))
            client.sendall(f"GET {path} HTTP/1.1\r\nHost: here\r\nAuthorization: Bearer {ADMIN_KEY}\r\n\r\n".encode())
            assert client.recv(12, socket.MSG_WAITALL) == b"HTTP/1.1 200"
        yield


def abandon(daemon, path, times):
    for _ in range(times):
        with stalled(daemon, path, 1):
            pass


def read_in_child(kind, path):
    """Reads, counts and writes a log as a worker does, in a fresh process. Returns what that took and found."""
    command = [sys.executable, "-m", __spec__.name, kind, path]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def _read(kind, path):
    import os

    from trialyard.formats.archives.tree import File
    from trialyard.formats.transcripts import claimed_usage, read_transcript, summarize, to_chunks

    with path.open("rb") as spool, growth(os.getpid()) as grown:
        began, files = time.process_time(), {path.name: File(spool, 0, path.stat().st_size, "", False)}
        known = {"agent": "it", "version": "1", "model": None, "instruction": "Do it."}
        trajectory = read_transcript(kind, files, **known, price=lambda *_: None)
        steps, _, end = summarize(trajectory, []).steps, claimed_usage(trajectory), b""
        for chunk in to_chunks(trajectory):
            end = end[-1000:] + chunk
        return {"mb": grown(), "cpu": time.process_time() - began, "steps": steps, "whole": b'{"last":true}' in end}


if __name__ == "__main__":
    print(json.dumps(_read(sys.argv[1], Path(sys.argv[2]))))
