"""Opens the proxy's own connections, directly or through the operator's proxy."""

import asyncio
import base64
import socket
import ssl
from collections.abc import Callable
from functools import cached_property
from urllib.parse import SplitResult, unquote, urlsplit

import h11

from .commands import Upstream
from .rules import Address, as_address, bypasses
from .wire import Headers, Peer

_CONNECT_SECONDS = 30
# A provider can think for many minutes in silence, so only the kernel can tell that it has gone.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}

Guard = Callable[[Address], bool]


class ForbiddenAddressError(OSError):
    pass


def authority(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class Dialer:
    def __init__(self, ca_bundle: Callable[[], str]) -> None:
        self._ca_bundle = ca_bundle
        self.upstream = Upstream(http_proxy="", https_proxy="", no_proxy="")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context(cadata=self._ca_bundle())

    async def tunnel(self, host: str, port: int, guard: Guard | None = None) -> Peer:
        async with asyncio.timeout(_CONNECT_SECONDS):
            if (proxy := self._proxy_for(host, self.upstream["https_proxy"])) is None:
                return await _connect(host, port, guard)
            peer, place = await self._reach(proxy), authority(host, port)
            try:
                headers = [(b"host", place.encode()), *_credentials(proxy)]
                await peer.send(h11.Request(method="CONNECT", target=place, headers=headers), h11.EndOfMessage())
                if (status := (await peer.response()).status_code) // 100 != 2:
                    raise ConnectionError(f"the operator's proxy answered {status}")
            except BaseException:
                peer.writer.close()
                raise
            return peer

    async def request(self, url: SplitResult, method: bytes, headers: Headers, guard: Guard | None = None) -> Peer:
        """Sends the head of a request on a connection of its own."""
        host, secure = url.hostname or "", url.scheme == "https"
        target = (url.path or "/") + (f"?{url.query}" if url.query else "")
        place = url.netloc.rpartition("@")[2]
        headers = [(b"host", place.encode()), *headers, (b"connection", b"close")]
        async with asyncio.timeout(_CONNECT_SECONDS):
            if secure:
                peer = await self.tunnel(host, url.port or 443, guard)
                peer.restart()
                await peer.writer.start_tls(self._tls, server_hostname=host)
            elif proxy := self._proxy_for(host, self.upstream["http_proxy"]):
                peer, target, headers = (
                    await self._reach(proxy),
                    f"http://{place}{target}",
                    headers + _credentials(proxy),
                )
            else:
                peer = await _connect(host, url.port or 80, guard)
        await peer.send(h11.Request(method=method, target=target, headers=headers))
        return peer

    def _proxy_for(self, host: str, url: str) -> SplitResult | None:
        if not url or bypasses(host, self.upstream["no_proxy"]):
            return None
        return urlsplit(url if "//" in url else f"http://{url}")

    async def _reach(self, proxy: SplitResult) -> Peer:
        secure = proxy.scheme == "https"
        peer = await _connect(proxy.hostname or "", proxy.port or (443 if secure else 80), None)
        if secure:
            await peer.writer.start_tls(self._tls, server_hostname=proxy.hostname)
        return peer


def _credentials(proxy: SplitResult) -> Headers:
    pair = f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}"
    return [(b"proxy-authorization", b"Basic " + base64.b64encode(pair.encode()))] if proxy.username else []


async def _connect(host: str, port: int, guard: Guard | None) -> Peer:
    """To the very address that was checked, so that a second lookup cannot change it."""
    found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    addresses = filter(None, (as_address(str(each[4][0])) for each in found))
    failure: OSError = ForbiddenAddressError("it leads to a loopback, private or metadata address")
    for address in sorted(filter(guard, addresses), key=lambda address: address.version):
        try:
            reader, writer = await asyncio.open_connection(str(address), port)
        except OSError as error:
            failure = error
            continue
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
        return Peer(reader, writer, serving=False)
    raise failure
