"""Signs, in what a verifier printed, that it could not reach a host outside its sandbox.

A sign proves nothing, because the agent's program can print anything. It is a reason to make an experiment.
"""

import ipaddress
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

UNNAMED = ""
"""Stands for the host of a message that names none."""

_MAX_HOSTS = 20
_MAX_LINE = 2000
_HOST = r"(\[[0-9a-f:]+\]|[a-z0-9_][a-z0-9_.-]*)"
_URL = re.compile(rf"\b(?:https?|ftp|git|ssh)://(?:[^\s/@]+@)?{_HOST}")
# The usual ways in which curl, wget, git, apt, pip, uv, npm, cargo, Go and Maven name the host.
_NAMED = re.compile(
    r"(?:resolve (?:host(?:name| address)?|proxy):?|resolv(?:e|ing) (?=['\u2018])|(?:connect(?:ing)?|connection) to"
    rf"|host=|dial tcp:?(?: lookup)?|eai_again|enotfound|etimedout|econnrefused|unknownhostexception:)"
    rf" ?['\"\u2018]?(?!host\b|server\b|the\b){_HOST}"
)
# Plain words, which are found many times faster than a pattern would be. They are in lower case.
_SIGNS = (
    # Name resolution
    "could not resolve host",
    "could not resolve proxy",
    "could not resolve '",
    "couldn't resolve host",
    "unable to resolve host address",
    "temporary failure resolving",
    "temporary failure in name resolution",
    "name or service not known",
    "no such host",
    "failed to lookup address",
    "eai_again",
    "enotfound ",
    "unknownhostexception",
    # Connections
    "failed to connect to",
    "could not connect to",
    "unable to connect to",
    "failed to establish a new connection",
    "max retries exceeded with url",
    "network is unreachable",
    "no route to host",
    "connection timed out",
    "failed: connection refused",
    "read timed out",
    "dial tcp",
    "etimedout",
    "tls handshake timeout",
    *(f"curl: ({code})" for code in (18, 28, 35, 52, 55, 56, 92)),
    # Answers of a server that is in trouble, or that limits requests
    *(f"returned error: {status}" for status in (403, 429, 500, 502, 503, 504)),
    *(f"error {status}:" for status in (429, 500, 502, 503, 504)),
    "too many 5",
    "too many 429",
    # Package managers
    "failed to fetch",
    "failed to download",
    "error sending request for url",
    "unable to access 'http",
    "could not fetch url",
    "could not transfer artifact",
    "condahttperror",
    "npm err! network",
    "npm error network",
    "(from versions: none)",
    # What follows a download that failed in silence
    "uvx: command not found",
    "uv: command not found",
    "curl: command not found",
)
_DENIED_BY_A_PROXY = re.compile(r"(response|code) 403\b.*connect|connect.*response 403\b")


def failed_downloads(output: str) -> list[str]:
    """Return the outside hosts that `output` says could not be reached, with UNNAMED for a message that names none."""
    hosts: dict[str, None] = {}
    for line in _lines_with_signs(output.lower()):
        if not _DENIED_BY_A_PROXY.search(line):
            named = _NAMED.search(line) or _URL.search(line)
            hosts[_normal(named[1]) if named else UNNAMED] = None
    return [host for host in hosts if not is_loopback(host)][:_MAX_HOSTS]


def hosts_in_urls(text: str) -> list[str]:
    """Return the outside hosts of the URLs in a script."""
    hosts = dict.fromkeys(_normal(host) for host in _URL.findall(text.lower()))
    return [host for host in hosts if not is_loopback(host)][:_MAX_HOSTS]


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return (address := ipaddress.ip_address(host)).is_loopback or address.is_unspecified
    return f".{host}".endswith((".localhost", ".localhost.localdomain"))


def describe(hosts: Iterable[str]) -> str:
    return ", ".join(filter(None, hosts)) or "a host that its output does not name"


class DownloadScanner:
    """Looks for failed downloads in a stream, in flat memory."""

    def __init__(self) -> None:
        self._rest = b""
        self._hosts: list[str] = []

    def feed(self, chunk: bytes) -> None:
        lines, _, rest = (self._rest + chunk).rpartition(b"\n")
        self._rest = rest[-_MAX_LINE:]
        self._hosts = self._with(lines)

    @property
    def hosts(self) -> list[str]:
        return self._with(self._rest)

    def _with(self, lines: bytes) -> list[str]:
        return list(dict.fromkeys(self._hosts + failed_downloads(lines.decode(errors="replace"))))[:_MAX_HOSTS]


def _lines_with_signs(text: str) -> Iterator[str]:
    for sign in _SIGNS:
        at = text.find(sign)
        while at >= 0:
            before = text[max(at - _MAX_LINE, 0) : at].rpartition("\n")[2]
            rest = text[at : at + _MAX_LINE].partition("\n")[0]
            yield before + rest
            at = text.find(sign, at + len(rest))


def _normal(host: str) -> str:
    return host.strip("[].")[:255]
