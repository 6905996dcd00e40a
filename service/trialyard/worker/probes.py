"""Answers a supervisor's `/healthz` and `/readyz` for a worker, which has no web framework loaded."""

import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import anyio
import structlog
from anyio.abc import SocketAttribute, SocketStream, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream

from trialyard.domain.errors import SetupError

_REQUEST_SECONDS = 5
_MAX_REQUEST_BYTES = 8192
_BAD_CLIENT = (anyio.BrokenResourceError, anyio.IncompleteRead, anyio.DelimiterNotFound, OSError)

logger = structlog.get_logger()


async def answer_probes(host: str, port: int, is_ready: Callable[[], bool], *, task_status: TaskStatus[None]) -> None:
    """Serve until cancelled. It needs no key, so an answer is a status and nothing more."""

    async def answer(stream: SocketStream) -> None:
        async with stream:
            with anyio.move_on_after(_REQUEST_SECONDS), suppress(*_BAD_CLIENT):
                head = await BufferedByteReceiveStream(stream).receive_until(b"\r\n\r\n", _MAX_REQUEST_BYTES)
                status = _status(head, is_ready)
                line = f"HTTP/1.1 {status.value} {status.phrase}"
                await stream.send(f"{line}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n".encode())

    try:
        listener = await anyio.create_tcp_listener(
            local_host=host, local_port=port, family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}:{port}: {error.strerror}") from None
    async with listener:
        logger.info("probes.listening", port=listener.extra(SocketAttribute.local_port))
        task_status.started()
        await listener.serve(answer)


def _status(head: bytes, is_ready: Callable[[], bool]) -> HTTPStatus:
    match head.split(b" ", 2):
        case [b"GET" | b"HEAD", b"/healthz", _]:
            return HTTPStatus.OK
        case [b"GET" | b"HEAD", b"/readyz", _]:
            return HTTPStatus.OK if is_ready() else HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.NOT_FOUND
