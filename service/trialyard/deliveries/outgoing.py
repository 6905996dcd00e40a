"""Requests to a destination: through the operator's proxy, bounded in time and size, and never redirected."""

from collections.abc import AsyncIterable, AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from http import HTTPStatus

import anyio
import httpx

from trialyard.domain.errors import TrialyardError
from trialyard.system.outbound import ClientPool, OutboundConfig
from trialyard.system.retries import retry_after

_MAX_ANSWER_BYTES = 1024 * 1024
_LONGEST_REST = 24 * 3600


class UndeliveredError(TrialyardError):
    """Another try may work."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class RefusedError(TrialyardError):
    """Another try would end the same way."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Answer:
    status: int
    retry_after: float
    body: bytes

    @property
    def ok(self) -> bool:
        return self.status // 100 == 2

    def __str__(self) -> str:
        phrase = next((f" {known.phrase}" for known in HTTPStatus if known == self.status), "")
        return f"{self.status}{phrase}" + (", and redirects are not followed" if self.status // 100 == 3 else "")


class Outgoing(ClientPool):
    async def request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        content: bytes | AsyncIterable[bytes],
        budget: float,
        *,
        read: bool = True,
    ) -> Answer:
        try:
            with anyio.fail_after(budget):
                client = await self.client(httpx.URL(url))
                async with client.stream(method, url, headers=headers, content=content) as response:
                    body = await _read(response) if read else b""
                    return Answer(
                        response.status_code,
                        retry_after(response.headers.get("retry-after", ""), _LONGEST_REST) or 0,
                        body,
                    )
        except TimeoutError:
            raise UndeliveredError(f"No answer within {budget:g} s") from None
        except httpx.ProtocolError:
            # The library's message would quote what was sent instead.
            raise UndeliveredError("The connection ended without an answer in HTTP") from None
        except (httpx.HTTPError, OSError) as error:
            raise UndeliveredError(f"No answer: {_cause(error)}") from None
        except (httpx.InvalidURL, UnicodeError):
            raise RefusedError("The URL cannot be used") from None


@asynccontextmanager
async def open_outgoing(outbound: OutboundConfig) -> AsyncIterator[Outgoing]:
    async with AsyncExitStack() as stack:
        yield Outgoing(outbound, stack)


async def _read(response: httpx.Response) -> bytes:
    body = bytearray()
    async for chunk in response.aiter_raw():
        body += chunk
        if len(body) >= _MAX_ANSWER_BYTES:
            break
    return bytes(body[:_MAX_ANSWER_BYTES])


def _cause(error: BaseException) -> str:
    """The innermost error knows whether it was the name, the port or the certificate."""
    inner: BaseException | None = error
    while inner is not None:
        if isinstance(inner, ConnectionRefusedError):
            return "the connection was refused"
        inner = inner.exceptions[0] if isinstance(inner, BaseExceptionGroup) else inner.__cause__ or inner.__context__
    return str(error) or type(error).__name__
