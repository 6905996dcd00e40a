"""Stands between a worker and a real engine, and makes chosen calls misbehave."""

import json
import re
import socket
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from tests.support.engine import connect


@dataclass
class Call:
    """One request that a worker made of the engine."""

    line: str
    """The method, the path, and for an exec the script's arguments."""
    body: bytes
    head: bytes = field(repr=False)


@dataclass
class Rule:
    """A fault to inject into the calls whose line matches `pattern`, at most `times` times."""

    pattern: str
    times: float = float("inf")
    after: str | None = None
    """The rule sleeps until a call has matched this."""
    delay: float = 0
    hang: bool = False
    answer: tuple[int, str] | None = None
    rewrite: Callable[[dict], dict] | None = None
    edit: Callable[[dict], dict] | None = None
    """Changes the request, as `rewrite` does the answer."""
    cut_after: int | None = None
    hits: int = 0
    hit: threading.Event = field(default_factory=threading.Event)


class EngineProxy:
    """A proxy for the Engine API that records every call, and applies the first rule that matches it."""

    def __init__(self, engine_url):
        self._engine = engine_url
        self._folder = tempfile.TemporaryDirectory()
        self._listener = socket.socket(socket.AF_UNIX)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._open = set()
        self._execs = {}
        self.url = f"unix://{self._folder.name}/engine.sock"
        self.rules = []
        self.calls = []
        self.strip_versions = False
        """Lets the engine behind stand in for one of any API version."""

    def __enter__(self):
        self._listener.bind(self.url.removeprefix("unix://"))
        self._listener.listen(1024)
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        _shut(self._listener)
        self._listener.close()
        self.cut_all()
        self._folder.cleanup()

    def add(self, pattern, **how):
        self.rules.append(rule := Rule(pattern, **how))
        return rule

    def seen(self, pattern):
        return [call for call in list(self.calls) if re.search(pattern, call.line)]

    def deliver(self, call):
        """Sends on a call that hung, long after its caller has gone, and waits for its end."""
        with connect(self._engine) as engine:
            engine.sendall(call.head + b"\r\n\r\n" + call.body)
            assert b"".join(iter(lambda: engine.recv(65536), b"")).startswith(b"HTTP/1.1 101")

    def cut_all(self):
        for connection in list(self._open):
            _shut(connection)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client):
        self._open.add(client)
        with client, suppress(OSError, EOFError, ValueError):
            self._relay(client)
        self._open.discard(client)

    def _relay(self, client):
        head, body = _read_request(client)
        call = self._describe(head, body)
        rule = self._match(call)
        if self.strip_versions:
            head = re.sub(rb" /v[\d.]+/", b" /", head, count=1)
        if rule.edit:
            body = json.dumps(rule.edit(json.loads(body))).encode()
            head = re.sub(rb"(?i)(content-length: *)\d+", rb"\g<1>%d" % len(body), head)
        self._closed.wait(rule.delay)
        if rule.hang:
            while client.recv(65536):
                pass
            return
        if rule.answer:
            client.sendall(_response(rule.answer[0], {"message": rule.answer[1]}))
            return
        creates_exec = re.match(r"POST \S+/exec ", call.line)
        with connect(self._engine) as engine:
            if rule.rewrite or creates_exec:
                engine.sendall(head.replace(b" HTTP/1.1", b" HTTP/1.0", 1) + b"\r\n\r\n" + body)
                status, _, payload = b"".join(iter(lambda: engine.recv(65536), b"")).partition(b"\r\n\r\n")
                document = json.loads(payload)
                if creates_exec:
                    self._execs[document.get("Id")] = call.line.split(" ", 2)[2]
                client.sendall(_response(int(status[9:12]), rule.rewrite(document) if rule.rewrite else document))
                return
            # One call to a connection, so that every call is seen.
            closing = b"" if b"\r\nupgrade:" in head.lower() else b"\r\nConnection: close"
            engine.sendall(head + closing + b"\r\n\r\n" + body)
            threading.Thread(target=_pump, args=(client, engine, None), daemon=True).start()
            _pump(engine, client, rule.cut_after)
            _shut(engine)

    def _describe(self, head, body):
        method, path, _ = head.partition(b"\r\n")[0].decode().split(" ")
        about = ""
        if path.endswith("/exec"):
            about = " ".join(json.loads(body)["Cmd"][4:6])
        elif known := re.search(r"/exec/(\w+)/", path):
            about = self._execs.get(known[1], "")
        return Call(f"{method} {path} {about}", body, head)

    def _match(self, call):
        with self._lock:
            self.calls.append(call)
            for rule in list(self.rules):
                awake = rule.after is None or self.seen(rule.after)
                # The firewall's container is no part of a trial, and gets only the faults that name it.
                meant = ("firewall" in rule.pattern) or "trialyard-firewall" not in call.line
                if rule.hits < rule.times and re.search(rule.pattern, call.line) and awake and meant:
                    rule.hits += 1
                    rule.hit.set()
                    return rule
        return Rule("")


def _read_request(client):
    data = b""
    while b"\r\n\r\n" not in data:
        data += _receive(client)
    head, _, body = data.partition(b"\r\n\r\n")
    length = re.search(rb"\r\ncontent-length: *(\d+)", head, re.IGNORECASE)
    while length and len(body) < int(length[1]):
        body += _receive(client)
    return head, body


def _receive(connection):
    if data := connection.recv(65536):
        return data
    raise EOFError


def _response(status, document):
    body = json.dumps(document).encode()
    head = f"HTTP/1.1 {status} X\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\n"
    return f"{head}Connection: close\r\n\r\n".encode() + body


def _pump(source, target, limit):
    with suppress(OSError):
        while limit != 0 and (data := source.recv(min(65536, limit or 65536))):
            target.sendall(data)
            limit = None if limit is None else limit - len(data)
        target.shutdown(socket.SHUT_WR)


def _shut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
