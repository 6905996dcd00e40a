"""The egress proxy for an agent that runs on the worker's host."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
import certifi

from trialyard.egress.commands import EventLog, ProxyCommand
from trialyard.egress.proxy import ProxyServer


class LocalProxy:
    """Runs the proxy inside the worker, on loopback, where it serves as the model relay."""

    def __init__(self, ca_bundle: bytes | None) -> None:
        self._lines: list[bytes] = []
        self._grown = anyio.Event()
        self._proxy = ProxyServer(
            EventLog(self._write), lambda: ca_bundle.decode() if ca_bundle else certifi.contents()
        )
        self._server: asyncio.Server | None = None
        self.url = ""

    async def start(self) -> None:
        self._server = await asyncio.start_server(self._proxy.on_proxy_port, "127.0.0.1", 0)
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._proxy.disconnect_clients()

    async def send(self, command: ProxyCommand) -> dict[str, Any]:
        return await self._proxy.handle(command)

    @asynccontextmanager
    async def events(self) -> AsyncIterator[AsyncIterator[bytes]]:
        yield self._follow()

    async def _follow(self) -> AsyncIterator[bytes]:
        sent = 0
        while True:
            if sent == len(self._lines):
                await self._grown.wait()
            fresh, sent = self._lines[sent:], len(self._lines)
            yield b"".join(fresh)

    def _write(self, line: bytes) -> None:
        self._lines.append(line)
        self._grown.set()
        self._grown = anyio.Event()
