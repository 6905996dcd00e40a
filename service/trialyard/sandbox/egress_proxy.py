"""Runs the egress proxy: the files and arguments for a stock Python image, and a proxy inside the worker."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path
from typing import Any

import anyio
import certifi
import h11

from trialyard import egress
from trialyard.domain.tasks.hosts import METADATA_RANGES
from trialyard.egress.commands import COMMAND_VARIABLE, CONTROL_SOCKET, AddressRanges, EventLog, ProxyCommand
from trialyard.egress.proxy import ProxyServer
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.sandbox.destinations import Range, operators_hosts
from trialyard.settings import Settings

FOLDER = "/opt/trialyard"
MEMORY_MB = 2048
# A command is in a variable of this one process, so that a key is in no file and in no container's configuration.
SEND = ("python3", "-ISB", f"{FOLDER}/egress/send.py", CONTROL_SOCKET, COMMAND_VARIABLE)


@cache
def source_tar(ca_bundle: bytes | None) -> bytes:
    """Return a tar with the proxy's source, h11 and the certificates to trust."""
    source_tar = io.BytesIO()
    tar = TarWriter(source_tar)
    for name, module in (("egress", egress), ("h11", h11)):
        root = Path(module.__file__ or "").parent
        sources = {Path(FOLDER[1:], name, path.relative_to(root)): path for path in sorted(root.rglob("*.py"))}
        for folder in sorted({target.parent for target in sources}):
            tar.folder(str(folder))
        for target, path in sources.items():
            tar.data(str(target), path.read_bytes())
    tar.data(f"{FOLDER[1:]}/egress/ca.pem", ca_bundle or certifi.contents().encode())
    tar.end()
    return source_tar.getvalue()


def ranges_argument(settings: Settings, private: Iterable[Range | str]) -> str:
    """Return the argument that tells a proxy which addresses are not public."""
    metadata, opened = list(map(str, METADATA_RANGES)), operators_hosts(settings)
    return json.dumps(AddressRanges(private=list(map(str, private)), metadata=metadata, opened=opened))


def is_harmless(command: ProxyCommand) -> bool:
    """Return whether a command can be sent without the lease: it does no harm even from a replaced worker."""
    return command.keys() <= {"revoke", "stage", "allowance"}


class LocalProxy:
    """The proxy inside the worker, on loopback. It is the model relay of an agent that runs on the host."""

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
