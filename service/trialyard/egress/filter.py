"""Lets connections out by the rules of the phase, and logs each decision."""

import ssl
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from urllib.parse import SplitResult

import h11

from .commands import AddressRanges, EventLog, PhaseRules
from .dial import Dialer, ForbiddenAddressError, Guard
from .rules import Address, matches, normalize_host
from .wire import BROKEN, CHUNK, Peer, end_to_end, splice


class EgressFilter:
    def __init__(self, dialer: Dialer, events: EventLog, limits: AddressRanges) -> None:
        self._dialer = dialer
        self._events = events
        self._limits = limits
        self._rank = -1
        self._open: dict[Peer, str] = {}
        self.phase = PhaseRules(name="start", public=False, hosts=[])

    def enter(self, phase: PhaseRules, rank: int) -> None:
        """What was open under the phase before, and is not allowed now, is cut."""
        if rank > self._rank:
            self.phase, self._rank = phase, rank
            for peer, host in self._open.items():
                if not self._allows(host):
                    peer.writer.transport.abort()

    def decide(self, host: str, port: int) -> bool:
        allowed = self._allows(host)
        reason = "public" if self.phase["public"] else "on the allow-list" if allowed else "not on the allow-list"
        self._events.decide("allowed" if allowed else "denied", host, port, self.phase["name"], reason)
        return allowed

    async def tunnel(self, client: Peer, host: str, port: int) -> None:
        """For a CONNECT."""
        async with self._passage(client, host, port, lambda guard: self._dialer.tunnel(host, port, guard)) as server:
            if server:
                await client.send(h11.Response(status_code=200, headers=[], reason="Connection established"))
                server.writer.write(client.restart())
                client.writer.write(server.restart())
                await splice(client, server)

    async def tunnel_by_hello(self, client: Peer, name: str | None, hello: bytes) -> None:
        """For a TLS client that knows of no proxy, and came here by DNS."""
        host = normalize_host(name or "")
        async with self._passage(None, host, 443, lambda guard: self._dialer.tunnel(host, 443, guard)) as server:
            if server:
                server.writer.write(hello)
                await splice(client, server)

    async def forward(self, client: Peer, request: h11.Request, url: SplitResult) -> None:
        """One plain request. It is not spliced: a second one on the connection could name another host."""

        def dial(guard: Guard) -> Awaitable[Peer]:
            return self._dialer.request(url, request.method, end_to_end(request.headers, b"host"), guard)

        async with self._passage(client, normalize_host(url.hostname or ""), url.port or 80, dial) as server:
            if server:
                await _copy_body(client, server)
                response = await server.response()
                headers = end_to_end(response.headers)
                await client.send(h11.Response(status_code=response.status_code, headers=headers))
                await _copy_body(server, client)

    def _allows(self, host: str) -> bool:
        return self.phase["public"] or matches(host, self.phase["hosts"])

    def _may_lead_to(self, host: str, address: Address) -> bool:
        """Whoever owns a name can point it at this proxy, the private network or a cloud's metadata service."""
        if address.is_loopback or address.is_unspecified:
            return False
        listed = [*self.phase["hosts"], *self._limits["opened"]]
        closed = self._limits["metadata"] + ([] if host in listed else self._limits["private"])
        return matches(str(address), listed) or not matches(str(address), closed)

    @asynccontextmanager
    async def _passage(
        self, client: Peer | None, host: str, port: int, dial: Callable[[Guard], Awaitable[Peer]]
    ) -> AsyncIterator[Peer | None]:
        """Yields None, having told `client` why, if there is no way through."""
        status, why = 403, "not on the allow-list"
        if self.decide(host, port):
            try:
                server = await dial(partial(self._may_lead_to, host))
            except (*BROKEN, UnicodeError) as error:
                forbidden, why = isinstance(error, ForbiddenAddressError), str(error) or type(error).__name__
                self._events.decide("denied" if forbidden else "error", host, port, self.phase["name"], why)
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


async def _copy_body(source: Peer, target: Peer) -> None:
    async for chunk in source.body():
        await target.send(h11.Data(chunk))
    await target.send(h11.EndOfMessage())


async def read_hello(client: Peer) -> tuple[str | None, bytes]:
    """The server name in a TLS client's first message, and the bytes read. OpenSSL does the parsing."""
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
