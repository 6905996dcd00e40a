"""The HTTP client for destinations, and the two ways in which a delivery can fail."""

from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus

import anyio
import httpx

from trialyard.domain.errors import TrialyardError
from trialyard.system.outbound import ClientPool, OutboundConfig, retry_after

_MAX_ANSWER_BYTES = 1024 * 1024
_LONGEST_RETRY_AFTER = 24 * 3600


class TransientError(TrialyardError):
    """A delivery failed, and another try may work."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class PermanentError(TrialyardError):
    """A delivery failed, and another try would fail in the same way."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class DestinationResponse:
    """A destination's HTTP response. As a string it is the status, for use in error messages."""

    status: int
    retry_after: float
    body: bytes

    @property
    def ok(self) -> bool:
        return self.status // 100 == 2

    def __str__(self) -> str:
        phrase = next((f" {known.phrase}" for known in HTTPStatus if known == self.status), "")
        return f"{self.status}{phrase}" + (", and redirects are not followed" if self.status // 100 == 3 else "")


class DestinationClient(ClientPool):
    """Sends requests through the operator's proxy, with limits on time and size. It follows no redirects."""

    async def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        content: bytes | AsyncIterable[bytes],
        timeout_sec: float,
        *,
        read: bool = True,
    ) -> DestinationResponse:
        try:
            with anyio.fail_after(timeout_sec):
                client = await self.client(httpx.URL(url))
                async with client.stream(method, url, headers=headers, content=content) as response:
                    body = await _read(response) if read else b""
                    wait = retry_after(response.headers.get("retry-after", ""), _LONGEST_RETRY_AFTER)
                    return DestinationResponse(response.status_code, wait or 0, body)
        except TimeoutError:
            raise TransientError(f"No answer within {timeout_sec:g} s") from None
        except httpx.ProtocolError:
            # The library's message would quote what was sent instead.
            raise TransientError("The connection ended without an answer in HTTP") from None
        except (httpx.HTTPError, OSError) as error:
            raise TransientError(f"No answer: {_cause(error)}") from None
        except (httpx.InvalidURL, UnicodeError):
            raise PermanentError("The URL cannot be used") from None


@asynccontextmanager
async def open_client(outbound: OutboundConfig) -> AsyncIterator[DestinationClient]:
    async with AsyncExitStack() as stack:
        yield DestinationClient(outbound, stack)


async def _read(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) >= _MAX_ANSWER_BYTES:
            break
    return bytes(body[:_MAX_ANSWER_BYTES])


def _cause(error: BaseException) -> str:
    """Describe why a connection failed. Only the innermost error says that it was refused."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, ConnectionRefusedError):
            return "the connection was refused"
        inner = inner.exceptions[0] if isinstance(inner, BaseExceptionGroup) else inner.__cause__ or inner.__context__
    return str(error) or type(error).__name__
