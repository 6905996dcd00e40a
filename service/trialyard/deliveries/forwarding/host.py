"""Requests to a Gateway host's API."""

import base64
import json
from collections.abc import AsyncIterable, Mapping
from dataclasses import dataclass
from typing import Any

from trialyard.deliveries.client import DestinationClient, DestinationResponse, PermanentError, TransientError
from trialyard.domain.destinations import Access, check_url
from trialyard.domain.values import storable

_ROUTES = "/api/public/benchmark-containers"
_SPANS_ROUTE = "/api/public/otel/v1/traces"
_TIMEOUT = 180
_UPLOAD_TIMEOUT = 300
_SLOWEST_UPLOAD = 256 * 1024
_TRANSIENT_STATUSES = (407, 408, 425, 429)
_MAX_ID = 200


def is_transient(status: int) -> bool:
    return status >= 500 or status in _TRANSIENT_STATUSES


def encode(body: Mapping[str, object]) -> str:
    return json.dumps(body, allow_nan=False, separators=(",", ":"))


@dataclass(frozen=True)
class HostReply:
    """A host's JSON reply. `action` says what was requested, for error messages."""

    action: str
    fields: dict[str, Any]

    def get(self, key: str) -> str | None:
        value = self.fields.get(key)
        return value if isinstance(value, str) and value else None

    def __getitem__(self, key: str) -> str:
        """Return a required id or status, after checking that it is safe to store and to put in a path."""
        value = self.get(key) or ""
        if not (0 < len(value) <= _MAX_ID and value.isprintable() and value.strip(".")):
            raise TransientError(f"Asked to {self.action}, the host gave no {key}")
        return value


class GatewayHost:
    """A client of one Gateway host. Its methods raise `TransientError` or `PermanentError`."""

    def __init__(self, http: DestinationClient, access: Access) -> None:
        self.http = http
        self._url = access.url.rstrip("/")
        self.spans_url = access.spans_url or self._url + _SPANS_ROUTE
        pair = base64.b64encode(f"{access.public_key}:{access.secret_key}".encode()).decode()
        self.credentials = {"Authorization": f"Basic {pair}"}

    async def post(self, action: str, route: str, body: Mapping[str, object] | str) -> HostReply:
        content = (body if isinstance(body, str) else encode(body)).encode()
        headers = self.credentials | {"Content-Type": "application/json"}
        answer = await self.http.request("POST", f"{self._url}{_ROUTES}/{route}", headers, content, _TIMEOUT)
        fields = _fields(answer)
        _check(action, answer, _reason(fields or {}))
        if fields is None:
            raise TransientError(f"Asked to {action}, the host answered with something other than a JSON object")
        return HostReply(action, fields)

    async def upload(self, url: str, content: AsyncIterable[bytes], size: int, sha256: str) -> None:
        """Upload an archive to a signed URL. No credentials are sent, and errors do not quote the response."""
        try:
            check_url(url)
        except ValueError as error:
            raise PermanentError(f"The host's uploadUrl {error}") from None
        if self._url.lower().startswith("https:") and not url.lower().startswith("https:"):
            raise PermanentError("The host is reached by https, but its uploadUrl is not")
        headers = {"Content-Type": "application/gzip", "Content-Length": str(size), "x-amz-checksum-sha256": sha256}
        timeout_sec = _UPLOAD_TIMEOUT + size // _SLOWEST_UPLOAD
        _check("store the version", await self.http.request("PUT", url, headers, content, timeout_sec, read=False), "")


def _check(action: str, answer: DestinationResponse, reason: str) -> None:
    if not answer.ok:
        message = f"Asked to {action}, the host answered {answer}" + (f": {reason}" if reason else "")
        if is_transient(answer.status):
            raise TransientError(message, answer.retry_after)
        raise PermanentError(message, answer.status)


def _fields(answer: DestinationResponse) -> dict[str, Any] | None:
    try:
        found = json.loads(answer.body)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _reason(fields: dict[str, Any]) -> str:
    """Join the error messages in a reply. They are not cut here, since only a whole secret can be redacted."""
    details = fields.get("error")
    listed = [each for each in details[:5] if isinstance(each, dict)] if isinstance(details, list) else []
    messages = [fields.get("message"), fields.get("detail"), details]
    messages += [f"{each.get('path')}: {each.get('message')}" for each in listed]
    return storable("; ".join(each for each in messages if isinstance(each, str) and each))
