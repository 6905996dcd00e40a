"""How the daemon and its sandboxes reach the outside, through the operator's proxy and certificate authority."""

import ssl
from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from functools import cache
from typing import Self
from urllib.parse import unquote, urlsplit

import anyio
import certifi
import httpx

from trialyard import __version__
from trialyard.domain.attempts.isolation import NetworkAccess
from trialyard.domain.errors import SetupError
from trialyard.domain.values import now
from trialyard.egress import commands
from trialyard.egress.rules import bypasses, normalize_host
from trialyard.settings import Settings

PROXY_URL = f"http://{commands.HOST}:{commands.PORT}"
CA_PATH = "/etc/trialyard-ca.pem"
_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "CURL_CA_BUNDLE",
    "REQUESTS_CA_BUNDLE",
    "PIP_CERT",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
    "CARGO_HTTP_CAINFO",
)
_LOOPBACK = "localhost,127.0.0.1,::1"
_OWN_ADDRESSES = ("0.0.0.0", "127.0.0.0/8")
# For names that a command adds to /etc/hosts while it runs. The proxy would deny them in any case.
_LOCAL_DOMAINS = (".localhost", ".localdomain", ".local", ".test", ".example")
_CONNECT_SECONDS = 10
# An answer that is compressed could unpack to any size.
_HEADERS = {"User-Agent": f"trialyard/{__version__}", "Accept-Encoding": "identity"}


@dataclass(frozen=True)
class OutboundConfig:
    """The operator's proxy variables, the passwords in them, and the certificates to trust."""

    proxy_env: dict[str, str] = field(default_factory=dict, repr=False)
    passwords: list[str] = field(default_factory=list, repr=False)
    ca_bundle: bytes | None = field(default=None, repr=False)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        given = {"http_proxy": settings.http_proxy, "https_proxy": settings.https_proxy}
        env = {name: url.get_secret_value() for name, url in given.items() if url}
        passwords = [password for url in env.values() if (password := _password(url))]
        if env:
            env["no_proxy"] = ",".join(filter(None, [_LOOPBACK, settings.no_proxy]))
        bundle = None
        if settings.ca_bundle:
            added = settings.ca_bundle.read_bytes()
            if b"-----BEGIN CERTIFICATE-----" not in added or b"PRIVATE KEY-----" in added:
                raise SetupError(f"ca_bundle: {settings.ca_bundle} must hold PEM certificates and no key")
            # Most of the variables replace the public roots instead of adding to them.
            bundle = certifi.contents().encode() + b"\n" + added
        return cls(_in_both_cases(env), passwords + [unquote(password) for password in passwords], bundle)

    @property
    def ca_env(self) -> dict[str, str]:
        return dict.fromkeys(_CA_VARIABLES, CA_PATH) if self.ca_bundle else {}

    @property
    def upstream(self) -> commands.Upstream:
        http, https, bypassed = (self.proxy_env.get(name, "") for name in ("http_proxy", "https_proxy", "no_proxy"))
        return commands.Upstream(http_proxy=http, https_proxy=https, no_proxy=bypassed)

    def env(self, access: NetworkAccess, *, proxied: bool, neighbours: list[str]) -> dict[str, str]:
        """Return a sandbox's proxy and certificate variables. Only its egress proxy gets a URL with a password.

        A program that is told of a proxy sends it local names too, so a phase that needs none is told of none.
        """
        if not (public := access.public) and not (proxied and access.hosts):
            return {}
        if public and not self.proxy_env:
            return self.ca_env
        unlisted = [end for end in _LOCAL_DOMAINS if not public and not any(h.endswith(end) for h in access.hosts)]
        own = [*_OWN_ADDRESSES, *unlisted, *[commands.HOST] * proxied, *neighbours]
        bypassed = ",".join([self.proxy_env["no_proxy"] if public else _LOOPBACK, *own])
        direct = {name: url for name, url in self.proxy_env.items() if name.islower()}
        urls = direct if public and not self.passwords else dict.fromkeys(("http_proxy", "https_proxy"), PROXY_URL)
        return _in_both_cases(urls | {"no_proxy": bypassed}) | self.ca_env

    @property
    def files(self) -> dict[str, bytes]:
        """The files that make a sandbox trust the authority, by their paths from its root."""
        apt = f'Acquire::https::CAInfo "{CA_PATH}";\n'.encode()
        return {CA_PATH[1:]: self.ca_bundle, "etc/apt/apt.conf.d/99trialyard-ca": apt} if self.ca_bundle else {}


def _in_both_cases(env: dict[str, str]) -> dict[str, str]:
    return env | {name.upper(): value for name, value in env.items()}


def _password(url: str) -> str | None:
    try:
        return urlsplit(url if "//" in url else f"//{url}").password
    except ValueError:
        raise SetupError("http_proxy or https_proxy is not a URL") from None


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


def retry_after(header: str, at_most: float) -> float | None:
    """Return the seconds in a Retry-After header, which has a number or a date. Anything else gives None."""
    with suppress(ValueError, TypeError, OverflowError):
        seconds = int(header) if header.isdecimal() else (parsedate_to_datetime(header) - now()).total_seconds()
        return min(max(seconds, 0), at_most)
    return None
