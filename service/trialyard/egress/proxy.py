"""Serves a sandbox's connections, and carries out the worker's orders."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from urllib.parse import urlsplit

import h11

from .commands import HOST, AddressRanges, EventLog, ProxyCommand
from .dial import Dialer
from .filter import EgressFilter, read_hello
from .relay.relay import Relay
from .rules import normalize_host
from .wire import BROKEN, Peer, header

_MAX_CONNECTIONS = 512
_HELLO_SECONDS = 30
# Longer than any client keeps an idle connection, so that none finds one closed as it writes.
_IDLE_SECONDS = 900


class ProxyServer:
    def __init__(self, events: EventLog, ca_bundle: Callable[[], str], limits: AddressRanges | None = None) -> None:
        self._events = events
        self._dialer = Dialer(ca_bundle)
        self._relay: Relay | None = None
        self._opened = self._revoked = -1
        self._clients: set[Peer] = set()
        self.gate = EgressFilter(self._dialer, events, limits or AddressRanges(private=[], metadata=[], opened=[]))

    async def handle(self, order: ProxyCommand) -> dict[str, object]:
        self._dialer.upstream = order.get("upstream", self._dialer.upstream)
        if "phase" in order:
            self.gate.enter(order["phase"], order["rank"])
        stage = order.get("stage", 0)
        self._revoked = max(self._revoked, stage if "revoke" in order else -1)
        if "model" in order and stage > max(self._opened, self._revoked):
            spent = self._relay.spend_limiter.spent if self._relay else 0
            self._opened, self._relay = stage, Relay(order["model"], self._dialer, self._events)
            self._relay.spend_limiter.spent = spent
        if self._relay and "allowance" in order:
            self._relay.spend_limiter.grant(order["allowance"])
        if self._relay and "revoke" in order and stage >= self._opened:
            await self._relay.revoke(order["revoke"])
        return {"events": self._events.count, "standing": self._relay and self._relay.report()}

    def hang_up(self) -> None:
        for client in self._clients:
            client.writer.transport.abort()

    async def on_proxy_port(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._serve(reader, writer, lambda client: self._converse(client, by_host_header=False))

    async def on_http_port(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await self._serve(reader, writer, lambda client: self._converse(client, by_host_header=True))

    async def on_tls_port(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        async def serve(client: Peer) -> None:
            async with asyncio.timeout(_HELLO_SECONDS):
                name, hello = await read_hello(client)
            await self.gate.tunnel_by_hello(client, name, hello)

        await self._serve(reader, writer, serve)

    async def _serve(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, serve: Callable[[Peer], Awaitable[None]]
    ) -> None:
        with Peer(reader, writer, serving=True) as client:
            if len(self._clients) >= _MAX_CONNECTIONS:
                return
            self._clients.add(client)
            try:
                await serve(client)
            except (h11.RemoteProtocolError, ValueError):
                await client.refuse(400, "the request or its answer is not valid HTTP")
            except BROKEN:
                writer.transport.abort()
            finally:
                self._clients.remove(client)

    async def _converse(self, client: Peer, *, by_host_header: bool) -> None:
        while True:
            async with asyncio.timeout(_IDLE_SECONDS):
                request = await client.receive()
            if not isinstance(request, h11.Request):
                return None
            if request.method == b"CONNECT":
                if not await self._connect(client, request):
                    return None
                continue
            target = request.target.decode()
            if by_host_header and target.startswith("/"):
                target = f"http://{header(request.headers, b'host')}{target}"
            await self._request(client, request, target)
            if client.http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                return await _linger(client)
            client.http.start_next_cycle()

    async def _connect(self, client: Peer, request: h11.Request) -> bool:
        """Whether the tunnel leads to this proxy itself, as with clients that tunnel even plain HTTP."""
        place = urlsplit(f"//{request.target.decode()}")
        await client.receive()
        if (host := normalize_host(place.hostname or "")) != HOST:
            await self.gate.tunnel(client, host, place.port or 443)
            return False
        await client.send(h11.Response(status_code=200, headers=[]))
        if early := client.restart():
            client.http.receive_data(early)
        return True

    async def _request(self, client: Peer, request: h11.Request, target: str) -> None:
        url = urlsplit(target)
        if url.hostname not in (None, HOST):
            if url.scheme != "http":
                raise ValueError(url.scheme)
            await self.gate.forward(client, request, url)
        elif self._relay:
            await self._relay.serve(client, request, url)
        else:
            await client.refuse(401, "no model can be called now")


async def _linger(client: Peer) -> None:
    """Closing on a body that has not been read would reset the connection, and lose the answer."""
    if client.http.their_state is h11.SEND_BODY:
        with suppress(*BROKEN):
            async with asyncio.timeout(2):
                async for _ in client.body():
                    pass
