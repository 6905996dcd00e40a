"""Sends spans to a collector as OTLP over HTTP, in requests that are small enough for it."""

import gzip
import re
import ssl
import zlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Protocol, Self, TypeVar
from urllib.request import getproxies_environment

import anyio
import httpx
import structlog
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.sdk.trace import ReadableSpan

from trialyard import __version__
from trialyard.domain.destinations import secret_parts
from trialyard.domain.errors import TrialyardError
from trialyard.domain.redaction.redactor import Redactor
from trialyard.domain.values import shorten
from trialyard.system.outbound import OutboundConfig, new_client, proxy_for, retry_after, tls_context
from trialyard.system.shutdown import run_with_grace
from trialyard.tracing.otlp_settings import TIMEOUT_SECONDS, OtlpSettings
from trialyard.tracing.span_tree import estimated_size, shrink_span

# Under the 1 MiB that nginx allows by default.
_PART_BYTES = 900_000
_PART_SPANS = 512
_SMALLER_VALUES = (2000, 200, 0)
_ANSWER_BYTES = 16 * 1024
_LONGEST_WAIT = 3600.0
_SHUTDOWN_GRACE_SECONDS = 2
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "gzip": partial(gzip.compress, compresslevel=6),
    "deflate": zlib.compress,
}
# The OpenTelemetry Collector answers 400, and passes on what a gRPC back end said.
_TOO_LARGE = re.compile("(body|entity|payload|message) (is )?too large|larger than max", re.IGNORECASE)
_ROUTE_PARTS = ("/v1/traces", "traces", "public")
_REJECTION_STATUSES = (400, 409, 413, 422, 500)

logger = structlog.get_logger()


class CollectorError(TrialyardError):
    """The collector did not acknowledge some spans. The message contains no credentials."""

    def __init__(self, message: str, status: int | None = None, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.retry_after = retry_after

    @property
    def is_rejection(self) -> bool:
        """Whether the collector is up and refused these spans, so that others may be accepted."""
        return self.status in _REJECTION_STATUSES and self.retry_after is None


class _TooLargeError(CollectorError):
    pass


class _DisconnectedError(CollectorError):
    pass


class TraceInFlight(Protocol):
    """A trace's spans, of which the first `sent` have been acknowledged."""

    spans: Sequence[ReadableSpan]
    sent: int


T = TypeVar("T", bound=TraceInFlight)


class Collector:
    """A client of one OTLP endpoint. It halves its requests whenever the endpoint finds one too large."""

    def __init__(
        self,
        url: str,
        headers: Mapping[str, str] | None = None,
        *,
        timeout: float = TIMEOUT_SECONDS,
        compression: str = "none",
        tls: ssl.SSLContext | None = None,
        proxy: str = "",
        http: httpx.AsyncClient | None = None,
    ) -> None:
        """`url` includes the path. If `http` is given, it is used in place of `tls` and `proxy`, and is left open."""
        self._url = httpx.URL(url)
        self._headers = httpx.Headers(headers)
        words = [word for value in self._headers.values() for word in value.split()]
        pair = f"{self._url.username}:{self._url.password}"
        own = {self._url.host, *_ROUTE_PARTS}
        self._redactor = Redactor([*words, pair, *(part for part in secret_parts(url) if part not in own)])
        self._headers.setdefault("User-Agent", f"trialyard/{__version__}")
        self._headers["Content-Type"] = "application/x-protobuf"
        self._compress = _COMPRESSORS.get(compression, bytes)
        if compression in _COMPRESSORS:
            self._headers["Content-Encoding"] = compression
        self._name = f"The collector at {self._url.netloc.decode()}"
        self._tls, self._proxy, self._http = tls, proxy, http
        self._part_bytes = _PART_BYTES
        self._timeout = timeout

    @classmethod
    def from_settings(cls, given: OtlpSettings, outbound: OutboundConfig) -> Self:
        """Make a client from the OTEL_* settings. If Trialyard has no proxy setting, HTTP_PROXY and the like apply."""
        usual = {f"{scheme}_proxy": value for scheme, value in getproxies_environment().items()}
        usual["no_proxy"] = "localhost,127.0.0.1,::1," + usual.get("no_proxy", "")
        return cls(
            given.url,
            given.headers,
            timeout=given.timeout,
            compression=given.compression,
            tls=given.tls or (tls_context(outbound.ca_bundle, True) if outbound.ca_bundle else None),
            proxy=proxy_for(httpx.URL(given.url), outbound.proxy_env or usual),
        )

    async def send_traces(self, traces: Sequence[T], on_progress: Callable[[list[T]], Awaitable[None]]) -> None:
        """Send the unsent spans of several traces together. After each request, report the traces that advanced."""
        owners = [trace for trace in traces for _ in trace.spans[trace.sent :]]
        done = 0

        async def advance(count: int) -> None:
            nonlocal done
            acknowledged, done = owners[done:count], count
            for trace in acknowledged:
                trace.sent += 1
            await on_progress(list({id(trace): trace for trace in acknowledged}.values()))

        await self.send([span for trace in traces for span in trace.spans[trace.sent :]], 0, advance)

    async def send(
        self, spans: Sequence[ReadableSpan], start: int, on_progress: Callable[[int], Awaitable[None]]
    ) -> None:
        """Send `spans[start:]`. After each request, call `on_progress` with how many of `spans` are acknowledged."""
        if self._http:
            return await self._send(self._http, spans, start, on_progress)
        try:
            client = new_client(self._proxy, self._tls or _default_tls())
        except (ImportError, ValueError, httpx.InvalidURL):
            raise CollectorError(f"{self._name} cannot be reached: its proxy is not an HTTP one") from None
        async with client as http:
            return await self._send(http, spans, start, on_progress)

    async def _send(
        self,
        http: httpx.AsyncClient,
        spans: Sequence[ReadableSpan],
        start: int,
        on_progress: Callable[[int], Awaitable[None]],
    ) -> None:
        async def send_part() -> None:
            nonlocal start
            part, size = self._next_part(spans[start : start + _PART_SPANS])
            try:
                await self._export(http, part)
            except _TooLargeError:
                if len(part) > 1:
                    self._part_bytes = size // 2
                    return
                await self._export_smaller(http, part[0])
            start += len(part)
            with anyio.CancelScope(shield=True):
                await on_progress(start)

        while start < len(spans):
            # A shutdown must not lose an answer that is on its way, or the part would be sent again.
            await run_with_grace(send_part, _SHUTDOWN_GRACE_SECONDS)

    def _next_part(self, spans: Sequence[ReadableSpan]) -> tuple[Sequence[ReadableSpan], int]:
        size = 0
        for count, span in enumerate(spans):
            if (more := size + estimated_size(span)) > self._part_bytes and count:
                return spans[:count], size
            size = more
        return spans, size

    async def _export_smaller(self, http: httpx.AsyncClient, span: ReadableSpan) -> None:
        for limit in _SMALLER_VALUES:
            with suppress(_TooLargeError):
                return await self._export(http, [shrink_span(span, limit)])
        # A collector that refuses everything has told us nothing about its size limit.
        self._part_bytes = _PART_BYTES
        raise CollectorError(f"{self._name} finds one span too large, even without its values", 413)

    async def _export(self, http: httpx.AsyncClient, spans: Sequence[ReadableSpan]) -> None:
        """Send one request.

        Some servers hang up on a large body. Two hang-ups count as "too large" if an empty request gets an answer.
        """
        body = await anyio.to_thread.run_sync(self._encode, spans)
        for _ in range(2):
            with suppress(_DisconnectedError):
                return await self._post(http, body)
            try:
                await self._post(http, self._encode([]))
            except CollectorError as error:
                if not error.is_rejection:
                    raise
        raise _TooLargeError(f"{self._name} hung up")

    def _encode(self, spans: Sequence[ReadableSpan]) -> bytes:
        return self._compress(encode_spans(spans).SerializeToString())

    async def _post(self, http: httpx.AsyncClient, body: bytes) -> None:
        request = http.stream(
            "POST", self._url, content=body, headers=self._headers, timeout=None, follow_redirects=False
        )
        answer = b""
        try:
            with anyio.fail_after(self._timeout):
                async with request as response:
                    # The status is the acknowledgement, even if the rest is lost.
                    with suppress(httpx.HTTPError):
                        async for chunk in response.aiter_bytes():
                            if len(answer := answer + chunk) > _ANSWER_BYTES:
                                break
        except TimeoutError:
            raise CollectorError(f"{self._name} did not answer within {self._timeout:g} s") from None
        except (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError):
            raise _DisconnectedError(f"{self._name} closed the connection without an answer") from None
        except httpx.LocalProtocolError:
            raise CollectorError(f"{self._name} cannot be sent one of its headers") from None
        except (httpx.HTTPError, OSError) as error:
            raise CollectorError(f"{self._name} cannot be reached: {self._sanitize(str(error))}") from None
        self._check(response, answer[:_ANSWER_BYTES])

    def _check(self, response: httpx.Response, answer: bytes) -> None:
        status, is_page = response.status_code, "html" in response.headers.get("Content-Type", "")
        if response.is_success and is_page:
            raise CollectorError(f"{self._name} answered with a web page, so the URL is not its OTLP endpoint")
        if response.is_success:
            with suppress(DecodeError):
                # The protocol forbids sending these again, and does not say which they were.
                if (refused := ExportTraceServiceResponse.FromString(answer).partial_success).rejected_spans:
                    reason = self._sanitize(refused.error_message)
                    logger.warning("traces.partly_rejected", spans=refused.rejected_spans, reason=reason)
            return
        text = answer.decode(errors="ignore")
        if status == 413 or _TOO_LARGE.search(text):
            raise _TooLargeError(f"{self._name} answered {status}", status)
        # An authentication error may quote the credentials in a form that the redactor does not know.
        reason = "" if is_page or status in (401, 403, 407) else self._sanitize(text)
        message = f"{self._name} answered {status}" + (f": {reason}" if reason else "")
        raise CollectorError(message, status, retry_after(response.headers.get("Retry-After", ""), _LONGEST_WAIT))

    def _sanitize(self, text: str) -> str:
        text = self._redactor.text(text)
        return shorten("".join(each if each.isprintable() else " " for each in text).strip(), 300)


@cache
def _default_tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()
