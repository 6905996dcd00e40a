"""A worker's health: whether it should claim trials, and its answers to a supervisor's probes."""

import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus

import anyio
import structlog
from anyio.abc import SocketAttribute, SocketStream, TaskStatus
from anyio.streams.buffered import BufferedByteReceiveStream

from trialyard.domain.attempts.policy import Outcome, backoff
from trialyard.domain.attempts.record import Engine, StepName
from trialyard.domain.errors import SetupError
from trialyard.domain.faults import FaultKind, InfrastructureError
from trialyard.sandbox.protocol import Backend

_TRUSTED_SECONDS = 1.0
_FAULTS_BEFORE_RESTING = 5
_LONGEST_REST = 30.0
_REQUEST_SECONDS = 5
_MAX_REQUEST_BYTES = 8192
_BAD_CLIENT = (anyio.BrokenResourceError, anyio.IncompleteRead, anyio.DelimiterNotFound, OSError)

logger = structlog.get_logger()


class EngineHealth:
    """Tracks whether the worker's engine answers, has disk space and lets attempts succeed."""

    def __init__(self, backend: Backend, retry_delay: float) -> None:
        self._backend = backend
        self._retry_delay = retry_delay
        self._trusted_until = 0.0
        self._must_describe = True
        self._disk_was_full = False
        self._faults_in_a_row = 0
        self._resting_until = 0.0
        self.engine: Engine | None = None
        self.problem: str | None = None

    def note(self, outcome: Outcome) -> None:
        fault = outcome.own_fault
        if fault is None or fault.kind is not FaultKind.INFRASTRUCTURE:
            self._faults_in_a_row = 0
            return
        self._must_describe = True
        self._disk_was_full |= fault.is_full_disk
        # One job's registry says nothing about the engine.
        if fault.is_full_disk or fault.step not in (StepName.PREPARE, StepName.IMAGE, StepName.INSTALL):
            self._faults_in_a_row += 1
        excess = self._faults_in_a_row - (0 if fault.is_full_disk else _FAULTS_BEFORE_RESTING - 1)
        if excess > 0 and anyio.current_time() >= self._resting_until:
            self._resting_until = anyio.current_time() + min(backoff(excess, self._retry_delay), _LONGEST_REST)
            self.problem = f"{self._faults_in_a_row} attempts in a row failed, the last because {fault.message}"

    async def reach(self) -> Engine:
        """Return the engine once it has answered, which is enough for adopting. Raises InfrastructureError."""
        try:
            if self._must_describe or self.engine is None:
                self.engine = await self._backend.describe()
                self._must_describe = False
            elif anyio.current_time() >= self._trusted_until:
                await self._backend.ping()
            else:
                return self.engine
        except InfrastructureError as error:
            self._must_describe, self.problem = True, str(error)
            raise
        self._trusted_until = anyio.current_time() + _TRUSTED_SECONDS
        return self.engine

    async def can_start_more(self) -> bool:
        """Return whether to claim new trials. Raises InfrastructureError while the disk is full."""
        if anyio.current_time() < self._resting_until:
            return False
        if self._disk_was_full:
            try:
                await self._backend.check_disk()
            except InfrastructureError as error:
                self.problem = f"the engine's disk is full: {error}"
                self._resting_until = anyio.current_time() + 5 * self._retry_delay
                raise InfrastructureError(self.problem) from None
            self._disk_was_full = False
        self.problem = None
        return True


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
