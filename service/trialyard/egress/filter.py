"""The network filter: lets connections out and answers DNS by the current phase's rules, and logs each decision."""

import asyncio
import re
import socket
import ssl
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import SplitResult

import h11

from .commands import DNS_PORT, AddressRanges, EventLog, PhaseRules
from .connections import (
    CHUNK,
    CONNECTION_ERRORS,
    AddressFilter,
    Connection,
    Dialer,
    ForbiddenAddressError,
    end_to_end,
    splice,
)
from .rules import Address, matches, normalize_host

_DNS_HEADER = struct.Struct("!2sHHHHH")
_A = 1
_SERVER_FAILURE, _NO_SUCH_NAME = 2, 3
_QUERIES_AT_ONCE = 32
_LOOKUP_SECONDS = 5


class EgressFilter:
    """Holds the current phase's rules, and carries the connections that they allow."""

    def __init__(self, dialer: Dialer, events: EventLog, ranges: AddressRanges) -> None:
        self._dialer = dialer
        self._events = events
        self._ranges = ranges
        self._rank = -1
        self._open: dict[Connection, str] = {}
        self.phase = PhaseRules(name="start", public=False, hosts=[])

    def enter(self, phase: PhaseRules, rank: int) -> None:
        """Switch to a later phase, and cut the open connections that it does not allow."""
        if rank > self._rank:
            self.phase, self._rank = phase, rank
            for connection, host in self._open.items():
                if not self._allows(host):
                    connection.writer.transport.abort()

    def decide(self, host: str, port: int) -> bool:
        """Return whether the host is allowed, and log the decision."""
        allowed = self._allows(host)
        reason = "public" if self.phase["public"] else "on the allow-list" if allowed else "not on the allow-list"
        self._events.emit_decision("allowed" if allowed else "denied", host, port, self.phase["name"], reason)
        return allowed

    async def tunnel(self, client: Connection, host: str, port: int) -> None:
        """Serve a CONNECT request."""
        async with self._connect(
            client, host, port, lambda may_connect: self._dialer.tunnel(host, port, may_connect)
        ) as server:
            if server:
                await client.send(h11.Response(status_code=200, headers=[], reason="Connection established"))
                server.writer.write(client.restart())
                client.writer.write(server.restart())
                await splice(client, server)

    async def tunnel_by_hello(self, client: Connection, name: str | None, hello: bytes) -> None:
        """Serve a TLS client that ignores the proxy variables and was sent here by DNS."""
        host = normalize_host(name or "")
        async with self._connect(
            None, host, 443, lambda may_connect: self._dialer.tunnel(host, 443, may_connect)
        ) as server:
            if server:
                server.writer.write(hello)
                await splice(client, server)

    async def forward(self, client: Connection, request: h11.Request, url: SplitResult) -> None:
        """Forward one plain HTTP request. It is not spliced, because a second one could name another host."""

        def dial(may_connect: AddressFilter) -> Awaitable[Connection]:
            return self._dialer.request(url, request.method, end_to_end(request.headers, b"host"), may_connect)

        async with self._connect(client, normalize_host(url.hostname or ""), url.port or 80, dial) as server:
            if server:
                await _copy_body(client, server)
                response = await server.response()
                headers = end_to_end(response.headers)
                await client.send(h11.Response(status_code=response.status_code, headers=headers))
                await _copy_body(server, client)

    def _allows(self, host: str) -> bool:
        return self.phase["public"] or matches(host, self.phase["hosts"])

    def _may_lead_to(self, host: str, address: Address) -> bool:
        # Whoever owns a name can point it at this proxy, the private network or a cloud's metadata service.
        if address.is_loopback or address.is_unspecified:
            return False
        listed = [*self.phase["hosts"], *self._ranges["opened"]]
        closed = self._ranges["metadata"] + ([] if host in listed else self._ranges["private"])
        return matches(str(address), listed) or not matches(str(address), closed)

    @asynccontextmanager
    async def _connect(
        self, client: Connection | None, host: str, port: int, dial: Callable[[AddressFilter], Awaitable[Connection]]
    ) -> AsyncIterator[Connection | None]:
        """Yield a connection to the host. If it is denied or unreachable, tell `client` why and yield None."""
        status, why = 403, "not on the allow-list"
        if self.decide(host, port):
            try:
                server = await dial(partial(self._may_lead_to, host))
            except (*CONNECTION_ERRORS, UnicodeError) as error:
                forbidden, why = isinstance(error, ForbiddenAddressError), str(error) or type(error).__name__
                self._events.emit_decision("denied" if forbidden else "error", host, port, self.phase["name"], why)
                status = 403 if forbidden else 502
            else:
                self._open[server] = host
                try:
                    with server:
                        # The phase may have changed while it dialled.
                        yield server if self._allows(host) else None
                finally:
                    del self._open[server]
                return
        if client:
            await client.refuse(status, f"{host[:255]}: {why}")
        yield None


async def _copy_body(source: Connection, target: Connection) -> None:
    async for chunk in source.body():
        await target.send(h11.Data(chunk))
    await target.send(h11.EndOfMessage())


async def read_hello(client: Connection) -> tuple[str | None, bytes]:
    """Return the server name in a TLS ClientHello, and the bytes that were read. OpenSSL does the parsing."""
    names: list[str | None] = []
    context, incoming, hello = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO(), b""
    context.sni_callback = lambda _, name, __: names.append(name)
    parser = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    while not names and len(hello) < CHUNK and (data := await client.reader.read(CHUNK)):
        hello += data
        incoming.write(data)
        try:
            with suppress(ssl.SSLWantReadError):
                parser.do_handshake()
        except ssl.SSLError:
            break
    return (names[0] if names else None), hello


class DnsServer:
    """The sandbox's only resolver. In a restricted phase, no query leaves it.

    An allowed name then gets the proxy's own address, so that programs that ignore the proxy variables arrive here too.
    """

    def __init__(self, egress_filter: EgressFilter, address: str) -> None:
        self._filter = egress_filter
        self._address = address
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind((address, DNS_PORT))

    async def serve(self) -> None:
        loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(_QUERIES_AT_ONCE)

        async def reply(query: bytes, sender: tuple[str, int]) -> None:
            with suppress(OSError, ValueError, IndexError, struct.error):
                self._socket.sendto(await self._answer(query), sender)
            slots.release()

        async with asyncio.TaskGroup() as group:
            while await slots.acquire():
                group.create_task(reply(*await loop.sock_recvfrom(self._socket, 4096)))

    async def _answer(self, query: bytes) -> bytes:
        labels, at = [], _DNS_HEADER.size
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode("ascii", "replace").lower())
            at += length + 1
        name, (kind, _), question = ".".join(labels), struct.unpack_from("!HH", query, at + 1), query[: at + 5]
        if not self._filter.phase["public"]:
            if not self._filter.decide(name, DNS_PORT):
                return _dns_response(question, code=_NO_SUCH_NAME)
            return _dns_response(question, *([self._address] if kind == _A else []))
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                # Addresses come from the C library, which also knows the operator's extra hosts.
                return _dns_response(question, *await _addresses(name)) if kind == _A else await _forward_query(query)
        except OSError as error:
            return _dns_response(question, code=_NO_SUCH_NAME if error.errno == socket.EAI_NONAME else _SERVER_FAILURE)


def _dns_response(question: bytes, *addresses: str, code: int = 0) -> bytes:
    """Build an answer with a TTL of 0, because the next phase may answer differently."""
    records = [struct.pack("!HHHIH", 0xC00C, _A, 1, 0, 4) + socket.inet_aton(address) for address in addresses[:12]]
    header = _DNS_HEADER.pack(question[:2], 0x8180 | code, 1, len(records), 0, 0)
    return header + question[_DNS_HEADER.size :] + b"".join(records)


async def _addresses(name: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, family=socket.AF_INET, type=socket.SOCK_STREAM)
    return [str(each[4][0]) for each in found]


def _own_resolver() -> str:
    named = re.search(r"^nameserver\s+([\d.]+)\s*$", Path("/etc/resolv.conf").read_text(), re.MULTILINE)
    return named[1] if named else "127.0.0.1"


async def _forward_query(query: bytes) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as upstream:
        upstream.setblocking(False)
        upstream.connect((_own_resolver(), DNS_PORT))
        upstream.send(query)
        return await asyncio.get_running_loop().sock_recv(upstream, 65535)
