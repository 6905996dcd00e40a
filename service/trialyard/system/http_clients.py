"""HTTP clients that use the operator's proxy and certificate authority."""

import ssl
from collections.abc import Mapping
from contextlib import AsyncExitStack
from functools import cache

import anyio
import certifi
import httpx

from trialyard import __version__
from trialyard.egress.rules import bypasses, normalize_host
from trialyard.system.outbound import OutboundConfig

_CONNECT_SECONDS = 10
# An answer that is compressed could unpack to any size.
_HEADERS = {"User-Agent": f"trialyard/{__version__}", "Accept-Encoding": "identity"}


class ClientPool:
    """Keeps one client for each scheme and proxy, until `stack` closes."""

    def __init__(self, outbound: OutboundConfig, stack: AsyncExitStack) -> None:
        self._outbound = outbound
        self._stack = stack
        self._clients: dict[tuple[str, str], httpx.AsyncClient] = {}

    async def client(self, url: httpx.URL) -> httpx.AsyncClient:
        proxy = proxy_for(url, self._outbound.proxy_env)
        if (url.scheme, proxy) not in self._clients:
            # Loading the root certificates takes long, and plain HTTP has no use for them.
            secure = url.scheme == "https" or proxy.startswith("https:")
            tls = await anyio.to_thread.run_sync(tls_context, self._outbound.ca_bundle, secure)
            self._clients[url.scheme, proxy] = await self._stack.enter_async_context(new_client(proxy, tls))
        return self._clients[url.scheme, proxy]


def proxy_for(url: httpx.URL, env: Mapping[str, str]) -> str:
    return "" if bypasses(normalize_host(url.host), env.get("no_proxy", "")) else env.get(f"{url.scheme}_proxy", "")


def new_client(proxy: str, tls: ssl.SSLContext) -> httpx.AsyncClient:
    return httpx.AsyncClient(
        headers=_HEADERS,
        proxy=_proxy(proxy, tls) if proxy else None,
        verify=tls,
        trust_env=False,
        timeout=httpx.Timeout(None, connect=_CONNECT_SECONDS),
    )


def _proxy(url: str, tls: ssl.SSLContext) -> httpx.Proxy:
    return httpx.Proxy(url if "//" in url else f"http://{url}", ssl_context=tls if url.startswith("https:") else None)


@cache
def tls_context(ca_bundle: bytes | None, with_roots: bool) -> ssl.SSLContext:
    if not with_roots:
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    return ssl.create_default_context(cadata=ca_bundle.decode("ascii", "ignore") if ca_bundle else certifi.contents())
