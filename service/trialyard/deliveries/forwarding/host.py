"""A Gateway host, as its client sees it."""

import base64
import json
from collections.abc import AsyncIterable, Mapping
from dataclasses import dataclass
from typing import Any

from trialyard.deliveries.outgoing import Answer, Outgoing, RefusedError, UndeliveredError
from trialyard.domain.destinations import Access, check_url
from trialyard.domain.values import storable

_ROUTES = "/api/public/benchmark-containers"
_SPANS_ROUTE = "/api/public/otel/v1/traces"
_BUDGET = 180
_UPLOAD_BUDGET = 300
_SLOWEST_UPLOAD = 256 * 1024
_PASSING = (407, 408, 425, 429)
_MAX_ID = 200


def can_pass(status: int) -> bool:
    return status >= 500 or status in _PASSING


def encode(body: Mapping[str, object]) -> str:
    return json.dumps(body, allow_nan=False, separators=(",", ":"))


@dataclass(frozen=True)
class Said:
    """An answer in JSON."""

    doing: str
    fields: dict[str, Any]

    def get(self, key: str) -> str | None:
        value = self.fields.get(key)
        return value if isinstance(value, str) and value else None

    def __getitem__(self, key: str) -> str:
        """An id or a status, which is fit to store and to put into a path."""
        value = self.get(key) or ""
        if not (0 < len(value) <= _MAX_ID and value.isprintable() and value.strip(".")):
            raise UndeliveredError(f"Asked to {self.doing}, the host gave no {key}")
        return value


class GatewayHost:
    def __init__(self, outgoing: Outgoing, access: Access) -> None:
        self.outgoing = outgoing
        self._url = access.url.rstrip("/")
        self.spans_url = access.spans_url or self._url + _SPANS_ROUTE
        pair = base64.b64encode(f"{access.public_key}:{access.secret_key}".encode()).decode()
        self.credentials = {"Authorization": f"Basic {pair}"}

    async def post(self, doing: str, route: str, body: Mapping[str, object] | str) -> Said:
        content = (body if isinstance(body, str) else encode(body)).encode()
        headers = self.credentials | {"Content-Type": "application/json"}
        answer = await self.outgoing.request("POST", f"{self._url}{_ROUTES}/{route}", headers, content, _BUDGET)
        fields = _fields(answer)
        _check(doing, answer, _reason(fields or {}))
        if fields is None:
            raise UndeliveredError(f"Asked to {doing}, the host answered with something other than a JSON object")
        return Said(doing, fields)

    async def upload(self, url: str, content: AsyncIterable[bytes], size: int, sha256: str) -> None:
        """The URL is signed, so it gets no credentials, and its answer is not quoted."""
        try:
            check_url(url)
        except ValueError as error:
            raise RefusedError(f"The host's uploadUrl {error}") from None
        if self._url.lower().startswith("https:") and not url.lower().startswith("https:"):
            raise RefusedError("The host is reached by https, but its uploadUrl is not")
        headers = {"Content-Type": "application/gzip", "Content-Length": str(size), "x-amz-checksum-sha256": sha256}
        budget = _UPLOAD_BUDGET + size // _SLOWEST_UPLOAD
        _check("store the version", await self.outgoing.request("PUT", url, headers, content, budget, read=False), "")


def _check(doing: str, answer: Answer, reason: str) -> None:
    if not answer.ok:
        message = f"Asked to {doing}, the host answered {answer}" + (f": {reason}" if reason else "")
        if can_pass(answer.status):
            raise UndeliveredError(message, answer.retry_after)
        raise RefusedError(message, answer.status)


def _fields(answer: Answer) -> dict[str, Any] | None:
    try:
        found = json.loads(answer.body)
    except (ValueError, RecursionError):
        return None
    return found if isinstance(found, dict) else None


def _reason(fields: dict[str, Any]) -> str:
    """Uncut, because a secret that it repeats can be redacted only whole."""
    details = fields.get("error")
    listed = [each for each in details[:5] if isinstance(each, dict)] if isinstance(details, list) else []
    said = [fields.get("message"), fields.get("detail"), details]
    said += [f"{each.get('path')}: {each.get('message')}" for each in listed]
    return storable("; ".join(each for each in said if isinstance(each, str) and each))
