"""Which requests the relay takes, and what one call's ending means."""

import json
import re
import time
from dataclasses import dataclass, field
from typing import Any

import h11

from .documents import parse_table, table, tables
from .failures import Failure, read_failure
from .reading import MAX_DOCUMENT_BYTES, Reading
from .wire import Headers, Peer, end_to_end

# The key would also open files, batches and an account's settings, which no trial may spend on or read.
_METERED = re.compile(r"(?:/api)?(?:/v1)?(/messages|/chat/completions|/responses|/responses/compact)")
_FREE = {
    b"POST": re.compile(r"(?:/api)?(?:/v1)?(/messages/count_tokens|/responses/input_tokens)"),
    b"GET": re.compile(r"(?:/api)?(?:/v1)?(/models(?:/\w[\w.:-]*)*)"),
}
_NOT_SENT = (
    *(b"host", b"authorization", b"x-api-key", b"api-key", b"cookie", b"openai-organization", b"openai-project"),
    *(b"accept-encoding", b"content-length", b"transfer-encoding"),
)
# Agents take these off a model's name, and send them as options.
_SUFFIX = re.compile(r"(\[\w+\]|-(none|minimal|low|medium|high|xhigh))$")
_HELLO = [{"role": "user", "content": "Hi"}]
_COMPACTION = b'"type":"compaction_trigger"'


class RefusedError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Request:
    method: bytes
    route: str
    query: str
    headers: Headers = field(repr=False)
    body: bytes = field(repr=False)
    model: str | None = None
    """None for one that costs nothing."""

    def control(self) -> "Request":
        """The least that can be asked of the same model, with nothing of the agent's in it."""
        route = self.route.removesuffix("/compact")
        asks = {
            "/messages": {"messages": _HELLO, "max_tokens": 1},
            "/chat/completions": {"messages": _HELLO, "max_completion_tokens": 16},
            "/responses": {"input": _HELLO, "max_output_tokens": 16, "store": False},
        }
        if _COMPACTION in self.body:
            # A compatible server may answer every call but those that ask it to compact.
            asks["/responses"] = {"input": [*_HELLO, {"type": "compaction_trigger"}], "store": False}
        headers = [pair for pair in self.headers if pair[0] == b"anthropic-version"]
        body = json.dumps({"model": self.model, **asks[route]}).encode()
        return Request(b"POST", route, "", [*headers, (b"content-type", b"application/json")], body, self.model)


@dataclass(eq=False)
class Call:
    request: Request
    client: Peer | None
    began: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)
    reading: Reading = field(default_factory=lambda: Reading(streamed=False))
    status: int | None = None
    received: int = 0
    broke: str | None = None
    abandoned: bool = False
    retry_after: float | None = None
    held_back: tuple[h11.Response, bytes] | None = None
    """An error, which the agent gets only if the call is not tried again."""

    def failure(self) -> Failure | None:
        reading = self.reading
        if self.status is not None and self.status >= 300:
            return read_failure(next(iter(reading.errors), {}), self.status, self.retry_after)
        if failures := [read_failure(error) for error in reading.errors]:
            # A stream may report one error twice, and name it only once.
            return max(failures, key=lambda failure: (failure.cause is not None, bool(failure.message)))
        if self.abandoned:
            return Failure(None, "the agent's step ended first")
        if reading.ended and (reading.streamed or not self.broke):
            return None
        return Failure(None, self.broke or "it was cut off, or is not this API's")


def names_of(model: str) -> set[str]:
    return {model, _SUFFIX.sub("", model)}


async def read_request(client: Peer, head: h11.Request, path: str, query: str, only: set[str] | None) -> Request:
    """`only` has the names of the one model that may be called. Raises RefusedError."""
    body, headers = await _read_body(client), end_to_end(head.headers, *_NOT_SENT)
    if (free := _FREE.get(head.method)) and (route := free.fullmatch(path)):
        return Request(head.method, route[1], query, headers, body)
    if head.method != b"POST" or not (route := _METERED.fullmatch(path)):
        raise RefusedError(404, "only calls to a model are relayed")
    document = _parse(body)
    if document.get("background"):
        raise RefusedError(400, "a background call cannot be metered")
    if only and (others := [name for name in map(str, _models_in(document)) if name not in only]):
        raise RefusedError(400, f"under a spend limit only {max(only, key=len)} can be called, not {others[0][:100]}")
    if route[1] == "/chat/completions" and document.get("stream"):
        options = document.get("stream_options")
        document["stream_options"] = (options if isinstance(options, dict) else {}) | {"include_usage": True}
    # Written anew, so that the provider cannot read a repeated key otherwise than this did.
    body = json.dumps(document, separators=(",", ":")).encode()
    return Request(head.method, route[1], query, headers, body, document["model"])


def _models_in(document: dict[str, Any]) -> list[object]:
    """A request can also name models to fall back on, and one for an advisor tool."""
    fallbacks = document.get("fallbacks") or []
    others = [table(each).get("model") for each in fallbacks] if isinstance(fallbacks, list) else [fallbacks]
    advisors = [tool["model"] for tool in tables(document.get("tools")) if "model" in tool]
    return [document["model"], *others, *advisors, *filter(None, [document.get("models")])]


async def _read_body(client: Peer) -> bytes:
    body = bytearray()
    async for chunk in client.body():
        body += chunk
        if len(body) > MAX_DOCUMENT_BYTES:
            raise RefusedError(413, f"the request is past the limit of {MAX_DOCUMENT_BYTES:,} bytes")
    return bytes(body)


def _parse(body: bytes) -> dict[str, Any]:
    if isinstance((document := parse_table(body)).get("model"), str):
        return document
    raise RefusedError(400, "the body must be uncompressed JSON that names a model")
