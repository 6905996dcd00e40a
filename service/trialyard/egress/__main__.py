"""Runs the proxy in its own container: python -m egress ADDRESS LIFETIME_SECONDS ADDRESS_RANGES_JSON."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path

from .commands import CANARY_PORT, CONTROL_SOCKET, PORT, AddressRanges, EventLog
from .filter import DnsServer
from .proxy import ProxyServer


def _print(line: bytes) -> None:
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()


async def main(address: str, lifetime: float, ranges: AddressRanges) -> None:
    proxy = ProxyServer(EventLog(_print), Path(__file__).with_name("ca.pem").read_text, ranges)

    async def on_command(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            writer.write(json.dumps(await proxy.handle(json.loads(await reader.read()))).encode())

    resolver, servers = DnsServer(proxy.filter, address), AsyncExitStack()
    for port, serve in ((PORT, proxy.on_proxy_port), (80, proxy.on_http_port), (443, proxy.on_tls_port)):
        servers.callback((await asyncio.start_server(serve, address, port)).close)
    servers.callback((await asyncio.start_server(lambda _, writer: writer.close(), address, CANARY_PORT)).close)
    # An abstract socket belongs to this container's network namespace, which the sandbox is not in.
    servers.callback((await asyncio.start_unix_server(on_command, f"\0{CONTROL_SOCKET}")).close)
    with suppress(TimeoutError):
        async with servers, asyncio.timeout(lifetime):
            await resolver.serve()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], float(sys.argv[2]), json.loads(sys.argv[3])))
