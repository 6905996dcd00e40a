"""HTTP/1.1 on asyncio streams, and the proxy's outgoing connections, direct or through the operator's proxy."""

import asyncio
import base64
import json
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from functools import cached_property
from typing import Self
from urllib.parse import SplitResult, unquote, urlsplit

import h11

from .commands import Upstream
from .rules import Address, as_address, bypasses

Headers = list[tuple[bytes, bytes]]

CHUNK = 64 * 1024
CONNECTION_ERRORS = (OSError, EOFError, h11.ProtocolError)
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"expect"),
    *(b"proxy-authorization", b"proxy-authenticate", b"proxy-connection"),
}
_CONNECT_SECONDS = 30
# A provider can think for many minutes in silence, so only the kernel can tell that it has gone.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}

AddressFilter = Callable[[Address], bool]


class Connection:
    """One end of a TCP connection, with its HTTP state."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, serving: bool) -> None:
        self.reader = reader
        self.writer = writer
        self._role = h11.SERVER if serving else h11.CLIENT
        self.http = h11.Connection(self._role, CHUNK)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.writer.close()

    @property
    def has_disconnected(self) -> bool:
        return self.reader.at_eof() or self.reader.exception() is not None

    def restart(self) -> bytes:
        """Reset the HTTP state after a CONNECT, and return the bytes that arrived behind it."""
        early, _ = self.http.trailing_data
        self.http = h11.Connection(self._role, CHUNK)
        return early

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if self.http.they_are_waiting_for_100_continue:
                await self.send(h11.InformationalResponse(status_code=100, headers=[]))
            self.http.receive_data(await self.reader.read(CHUNK))
        return event

    async def response(self) -> h11.Response:
        while not isinstance(event := await self.receive(), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise EOFError("the connection was closed with no answer")
        return event

    async def body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.receive(), h11.Data):
            yield bytes(event.data)

    async def send(self, *events: h11.Event) -> None:
        self.writer.write(b"".join(self.http.send(event) or b"" for event in events))
        await self.writer.drain()

    async def refuse(self, status: int, message: str) -> None:
        """Send an error, in a shape that the clients of every model API can show."""
        error = {"type": "error", "error": {"type": "trialyard_proxy", "message": f"Trialyard: {message}"}}
        body = json.dumps(error).encode()
        headers = [("content-type", "application/json"), ("content-length", str(len(body))), ("connection", "close")]
        with suppress(*CONNECTION_ERRORS):
            await self.send(h11.Response(status_code=status, headers=headers), h11.Data(body), h11.EndOfMessage())


def end_to_end(headers: Iterable[tuple[bytes, bytes]], *without: bytes) -> Headers:
    """Return the headers that a proxy passes on, less those named in `without`."""
    return [(name, value) for name, value in headers if name not in _HOP_BY_HOP and name not in without]


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> str:
    return next((value.decode("latin-1") for key, value in headers if key == name), "")


async def splice(one: Connection, other: Connection) -> None:
    """Copy bytes both ways until both directions have ended, or one has broken."""
    async with asyncio.TaskGroup() as group:
        group.create_task(_pump(one, other))
        group.create_task(_pump(other, one))


async def _pump(source: Connection, target: Connection) -> None:
    try:
        while data := await source.reader.read(CHUNK):
            target.writer.write(data)
            await target.writer.drain()
        if target.writer.can_write_eof():
            target.writer.write_eof()
        else:
            target.writer.close()
    except OSError:
        source.writer.transport.abort()
        target.writer.transport.abort()


class ForbiddenAddressError(OSError):
    """A host resolves only to addresses that the sandbox may not reach."""


class Dialer:
    """Opens outgoing connections. `may_connect` decides which of a host's addresses can be used."""

    def __init__(self, ca_bundle: Callable[[], str]) -> None:
        self._ca_bundle = ca_bundle
        self.upstream = Upstream(http_proxy="", https_proxy="", no_proxy="")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cadata=self._ca_bundle())

    async def tunnel(self, host: str, port: int, may_connect: AddressFilter | None = None) -> Connection:
        async with asyncio.timeout(_CONNECT_SECONDS):
            if (proxy := self._proxy_for(host, self.upstream["https_proxy"])) is None:
                return await _connect(host, port, may_connect)
            connection = await self._connect_to_proxy(proxy)
            host_port = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            try:
                headers = [(b"host", host_port.encode()), *_credentials(proxy)]
                await connection.send(
                    h11.Request(method="CONNECT", target=host_port, headers=headers), h11.EndOfMessage()
                )
                if (status := (await connection.response()).status_code) // 100 != 2:
                    raise ConnectionError(f"the operator's proxy answered {status}")
            except BaseException:
                connection.writer.close()
                raise
            return connection

    async def request(
        self, url: SplitResult, method: bytes, headers: Headers, may_connect: AddressFilter | None = None
    ) -> Connection:
        """Open a new connection and send the head of a request on it."""
        host, secure = url.hostname or "", url.scheme == "https"
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        host_port = url.netloc.rpartition("@")[2]
        headers = [(b"host", host_port.encode()), *headers, (b"connection", b"close")]
        async with asyncio.timeout(_CONNECT_SECONDS):
            if secure:
                connection = await self.tunnel(host, url.port or 443, may_connect)
                connection.restart()
                await connection.writer.start_tls(self._tls, server_hostname=host)
            elif proxy := self._proxy_for(host, self.upstream["http_proxy"]):
                connection = await self._connect_to_proxy(proxy)
                target, headers = f"http://{host_port}{target}", headers + _credentials(proxy)
            else:
                connection = await _connect(host, url.port or 80, may_connect)
        await connection.send(h11.Request(method=method, target=target, headers=headers))
        return connection

    def _proxy_for(self, host: str, url: str) -> SplitResult | None:
        if not url or bypasses(host, self.upstream["no_proxy"]):
            return None
        return urlsplit(url if "//" in url else f"http://{url}")

    async def _connect_to_proxy(self, proxy: SplitResult) -> Connection:
        secure = proxy.scheme == "https"
        connection = await _connect(proxy.hostname or "", proxy.port or (443 if secure else 80), None)
        if secure:
            await connection.writer.start_tls(self._tls, server_hostname=proxy.hostname)
        return connection


def _credentials(proxy: SplitResult) -> Headers:
    pair = f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}"
    return [(b"proxy-authorization", b"Basic " + base64.b64encode(pair.encode()))] if proxy.username else []


async def _connect(host: str, port: int, may_connect: AddressFilter | None) -> Connection:
    """Connect to the very address that was checked, so that a second lookup cannot change it."""
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = filter(None, (as_address(str(each[4][0])) for each in found))
    failure: OSError = ForbiddenAddressError("it leads to a loopback, private or metadata address")
    for address in sorted(filter(may_connect, addresses), key=lambda address: address.version):
        try:
            reader, writer = await asyncio.open_connection(str(address), port)
        except OSError as error:
            failure = error
            continue
        raw = writer.get_extra_info("socket")
        raw.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                raw.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return Connection(reader, writer, serving=False)
    raise failure
