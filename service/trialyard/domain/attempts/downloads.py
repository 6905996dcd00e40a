"""Signs, in what a verifier printed, that it could not reach a host outside its sandbox.

A sign proves nothing, because the agent's program can print anything. It is a reason to make an experiment.
"""

import ipaddress
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from trialyard.domain.redaction.redactor import MARK

UNNAMED = ""
"""Stands for the host of a message that names none."""

_MARK = MARK.decode().lower()
_MAX_HOSTS = 20
_MAX_LINE = 2000
_HOST = r"(\[[0-9a-f:]+\]|[a-z0-9_][a-z0-9_.-]*)"
_URL = re.compile(rf"\b(?:https?|ftp|git|ssh)://(?:[^\s/@]+@)?{_HOST}")
# The usual ways in which curl, wget, git, apt, pip, uv, npm, cargo, Go and Maven name the host.
_NAMED = re.compile(
    r"(?:resolve (?:host(?:name| address)?|proxy):? ['\"\u2018]?|resolv(?:e|ing) '|host='|dial tcp:? (?:lookup )?"
    r"|(?:eai_again|enotfound|etimedout|unknownhostexception:) "
    rf"|connect(?:ing|ion)? to (?=\S+(?: port \d|:\d| \(\S+\)\|))){_HOST}"
)
# The signs are plain words in lower case, which are found many times faster than a pattern would be.
# These also come from tests that cannot reach the agent's own server, so they count only on a line that names a host.
_SIGNS_WITH_A_HOST = (
    "could not resolve",
    "couldn't resolve host",
    "unable to resolve host address",
    "temporary failure resolving",
    "no such host",
    "enotfound ",
    "unknownhostexception",
    "failed to connect to",
    "could not connect to",
    "unable to connect to",
    "max retries exceeded with url",
    "network is unreachable",
    "no route to host",
    "connection timed out",
    "failed: connection",
    "read timed out",
    "dial tcp",
    "etimedout",
    "tls handshake timeout",
    "failed to fetch",
    "failed to download",
    "error sending request for url",
    "unable to access 'http",
    "could not fetch url",
    "could not transfer artifact",
    "condahttperror",
    "while getting http",
    *(
        f"{code} {side} error"
        for side, codes in (("client", [429]), ("server", [500, 502, 503, 504]))
        for code in codes
    ),
)
_SIGNS_WITHOUT = (
    "temporary failure in name resolution",
    "eai_again",
    *(f"curl: ({code})" for code in (18, 28, 35, 52, 56, 92)),
    # A server that is in trouble, or that limits requests.
    *(form.format(code) for form in ("returned error: {}", " error {}: ") for code in (429, 500, 502, 503, 504)),
    "rpc failed; curl",
    "<urlopen error [errno -2]",
    "<urlopen error [errno 101]",
    # uv, pip and npm
    "failed to download `",
    "due to network timeout",
    "error decoding response body",
    *(f"npm {level} {code} " for level in ("error", "err!") for code in (429, 500, 502, 503, 504)),
    "after connection broken by",
    "(from versions: none)",
    "npm err! network",
    "npm error network",
    # What follows a download that failed in silence.
    *(f" {program}: command not found" for program in ("uv", "uvx", "curl")),
)
_PACKAGE_MANAGER = re.compile(
    r"\b(pip[3x]?|uvx?|poetry|(mini|micro)?(conda|mamba)|apt(-get)?|apk|dnf|yum|np[mx]|yarn|pnpm|cargo|mvn|gradlew?)\b"
)
_DENIED_BY_A_PROXY = re.compile(r"(response|code|tunnel connection failed:) 403\b")


def failed_downloads(output: str) -> list[str]:
    """Return the outside hosts that `output` says could not be reached, with UNNAMED for a message that names none."""
    hosts: dict[str, None] = {}
    text = output.lower()
    for sign in (*_SIGNS_WITH_A_HOST, *_SIGNS_WITHOUT):
        for line in _lines_with(sign, text):
            named = _NAMED.search(line) or _URL.search(line)
            # A host that is part of a secret has been redacted, and is out of reach all the same.
            if (named or sign in _SIGNS_WITHOUT or _MARK in line) and not _DENIED_BY_A_PROXY.search(line):
                hosts[_normal(named[1]) if named and not line.startswith(_MARK, named.end()) else UNNAMED] = None
    return [host for host in hosts if not is_loopback(host)][:_MAX_HOSTS]


def downloads_of(script: str) -> list[str]:
    """Return the outside hosts that a script may download from: those of its URLs, and UNNAMED for any other.

    That is a package index, or a host that has been redacted.
    """
    hosts = dict.fromkeys(_normal(host) for host in _URL.findall(script.lower()))
    outside = [host for host in hosts if not is_loopback(host)][:_MAX_HOSTS]
    return outside + [UNNAMED] * bool(_PACKAGE_MANAGER.search(script) or _MARK in script.lower())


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


def _lines_with(sign: str, text: str) -> Iterator[str]:
    at = text.find(sign)
    while at >= 0:
        before = text[max(at - _MAX_LINE, 0) : at].rpartition("\n")[2]
        rest = text[at : at + _MAX_LINE].partition("\n")[0]
        yield before + rest
        at = text.find(sign, at + len(rest))


def _normal(host: str) -> str:
    return host.strip("[].")[:255]
