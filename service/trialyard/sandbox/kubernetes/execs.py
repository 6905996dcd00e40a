"""Runs bash text in a container.

The text travels on stdin. A command is part of the call's URL, which the cluster writes to its audit log.
"""

import json
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import IO

import aiohttp
import anyio

from trialyard.domain.faults import unwrapped
from trialyard.sandbox.kubernetes.client import ClusterClient, ClusterError, ClusterTimeoutError
from trialyard.sandbox.protocol import Sink

_PROTOCOL = "v4.channel.k8s.io"
_STDIN, _STDOUT, _STDERR, _STATUS = range(4)
_CHUNK = 256 * 1024
# Text that was cut short is not run.
_READ_AND_RUN = 'LC_ALL=C read -rN "$1" && eval "unset REPLY; $REPLY"'


@dataclass(frozen=True)
class ExecTarget:
    """A container of a pod, and the command that starts bash in it."""

    pod: str
    container: str
    bash: Sequence[str]


class PodExec:
    """A command that is running in a container, with its input and output on one WebSocket."""

    def __init__(self, client: ClusterClient, socket: aiohttp.ClientWebSocketResponse) -> None:
        self._client = client
        self._socket = socket
        self.exit_code = -1
        """Known once `read` has returned None."""

    async def send(self, data: bytes) -> None:
        with self._client.errors("send a command its input"):
            for start in range(0, len(data), _CHUNK):
                await self._socket.send_bytes(bytes([_STDIN]) + data[start : start + _CHUNK])

    async def send_file(self, file: IO[bytes]) -> None:
        """Send a file as input. A cut connection is ignored: if the command was killed, its exit code may say so."""
        file.seek(0)
        with suppress(ClusterTimeoutError):
            while chunk := file.read(_CHUNK):
                await self.send(chunk)

    async def read(self) -> tuple[bool, bytes] | None:
        """Return the next piece of output, after a flag that is true for stdout. None means that the command ended."""
        while True:
            with self._client.errors("read a command's output"):
                message = await self._socket.receive()
            if message.type is not aiohttp.WSMsgType.BINARY:
                raise ClusterTimeoutError("the connection to a running command was cut")
            channel, data = message.data[0], message.data[1:]
            if data and channel == _STATUS:
                self.exit_code = _exit_code(json.loads(data))
                return None
            if data:
                return channel == _STDOUT, data


@asynccontextmanager
async def started(client: ClusterClient, target: ExecTarget, text: str) -> AsyncIterator[PodExec]:
    data = text.encode(errors="surrogateescape")
    command = [*target.bash, "-pc", _READ_AND_RUN, "trialyard", str(len(data))]
    query = [("container", target.container), *((name, "true") for name in ("stdin", "stdout", "stderr"))]
    query += [("command", word) for word in command]
    async with client.websocket("start a command", client.path("pods", target.pod, "exec"), query, _PROTOCOL) as socket:
        execution = PodExec(client, socket)
        with client.bounded("start a command"):
            await execution.send(data)
        yield execution


async def execute(
    client: ClusterClient, target: ExecTarget, text: str, stdout: Sink, stderr: Sink, stdin: IO[bytes] | None = None
) -> int:
    """Run the text, stream its output, and return its exit code. `stdin` follows the text, and has no end of file.

    The command must read all of it. Otherwise the node resets the connection, and the exit code is often lost.
    """
    async with started(client, target, text) as execution:
        with unwrapped():
            async with anyio.create_task_group() as sending:
                if stdin:
                    sending.start_soon(execution.send_file, stdin)
                while piece := await execution.read():
                    await (stdout if piece[0] else stderr)(piece[1])
                sending.cancel_scope.cancel()
    return execution.exit_code


def _exit_code(status: dict[str, object]) -> int:
    match status:
        case {"status": "Success"}:
            return 0
        case {"details": {"causes": [{"reason": "ExitCode", "message": str(code)}]}}:
            return int(code)
    raise ClusterError(f"the cluster could not run a command: {status.get('message')}", 0)
