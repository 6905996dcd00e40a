"""Reads the standard OTEL_* environment variables."""

import math
import os
import re
import ssl
from dataclasses import dataclass, field
from urllib.parse import unquote, urlsplit

from trialyard.domain.errors import SetupError

TIMEOUT_SECONDS = 10.0
_PREFIX = "OTEL_EXPORTER_OTLP_"
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FEWEST_MILLISECONDS = 500
# In place of 0, which the standard reads as no limit: a collector that hangs must not keep the sender for ever.
_LONGEST_TIMEOUT = 600.0
_DEFAULT_ENDPOINT = "http://localhost:4318"


@dataclass(frozen=True)
class OtlpSettings:
    """Where spans are sent, and how."""

    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    timeout: float
    compression: str
    tls: ssl.SSLContext | None
    ignored: list[str]
    """A message for each invalid variable that was replaced by its default, as the standard requires."""


def tracing_is_on() -> bool:
    """Return whether to send spans. Raise `SetupError` for unusable variables, so that a process fails at its start."""
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if not (any(name.startswith("otlp") for name in exporters) if exporters else _setting("ENDPOINT")):
        return False
    read_settings()
    return True


def read_settings() -> OtlpSettings:
    if _setting("PROTOCOL").lower() == "grpc":
        raise SetupError(
            "Spans are sent as OTLP over HTTP, not gRPC. Set OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf and "
            "the collector's HTTP endpoint (usually port 4318), or OTEL_SDK_DISABLED=true."
        )
    ignored = []
    compression = _setting("COMPRESSION").lower() or "none"
    if compression not in ("gzip", "deflate", "none"):
        ignored.append(f"{_variable('COMPRESSION')} must be gzip, deflate or none")
        compression = "none"
    if (timeout := _timeout()) is None:
        ignored.append(f"{_variable('TIMEOUT')} must be a number of milliseconds")
    return OtlpSettings(_url(), _headers(), timeout or TIMEOUT_SECONDS, compression, _tls(), ignored)


def _variable(name: str) -> str:
    own = f"{_PREFIX}TRACES_{name}"
    return own if os.environ.get(own, "").strip() else _PREFIX + name


def _setting(name: str) -> str:
    return os.environ.get(_variable(name), "").strip()


def _url() -> str:
    try:
        url = urlsplit(_setting("ENDPOINT") or _DEFAULT_ENDPOINT)
        usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise SetupError(f"{_variable('ENDPOINT')} must be an http:// or https:// URL")
    is_base = _variable("ENDPOINT") == f"{_PREFIX}ENDPOINT"
    return (url._replace(path=url.path.rstrip("/") + "/v1/traces") if is_base else url).geturl()


def _headers() -> dict[str, str]:
    """Parse the headers. The SDK's parser is not used, because it logs an invalid entry with its credentials."""
    headers = {}
    for number, entry in enumerate(filter(str.strip, _setting("HEADERS").split(",")), 1):
        name, equals, value = (unquote(part).strip() for part in entry.partition("="))
        if not (equals and _HEADER_NAME.fullmatch(name) and value.isascii() and value.isprintable()):
            raise SetupError(f"Entry {number} of {_variable('HEADERS')} must be NAME=VALUE, in printable ASCII")
        headers[name.lower()] = value
    return headers


def _timeout() -> float | None:
    """Return the timeout in seconds. The standard uses milliseconds and Python's SDK seconds, so accept both."""
    if not (text := _setting("TIMEOUT")):
        return TIMEOUT_SECONDS
    if not re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        return None
    number = float(text) or math.inf
    return min(number / 1000 if number >= _FEWEST_MILLISECONDS else number, _LONGEST_TIMEOUT)


def _tls() -> ssl.SSLContext | None:
    authority, certificate, key = map(_setting, ("CERTIFICATE", "CLIENT_CERTIFICATE", "CLIENT_KEY"))
    if key and not certificate:
        raise SetupError(f"{_variable('CLIENT_KEY')} needs {_PREFIX}CLIENT_CERTIFICATE")
    if not authority and not certificate:
        return None
    at_fault = _variable("CERTIFICATE")
    try:
        context = ssl.create_default_context(cafile=authority or None)
        if certificate:
            at_fault = f"{_variable('CLIENT_CERTIFICATE')} and its key"
            # With no password given, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(certificate, key or None, password="")
    except OSError as error:
        raise SetupError(f"Cannot load {at_fault}: {error.strerror}") from None
    return context
