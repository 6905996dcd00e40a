"""Runs a program in a container, and streams its output."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack

import anyio
from aiodocker.execs import Exec

from trialyard.sandbox.docker.client import EngineClient, EngineError, EngineTimeoutError
from trialyard.sandbox.protocol import Sink

_STDOUT = 1
_CANNOT_START = 126
_UNKNOWN_USER = re.compile(r"unable to find (user|group).*")
_POLLS_AFTER_STREAM_END = 8


async def execute(
    client: EngineClient,
    container: str,
    command: Sequence[str],
    *,
    user: str,
    env: Mapping[str, str],
    stdout: Sink,
    stderr: Sink,
    before_start: Callable[[], Awaitable[None]] | None,
) -> int:
    async with AsyncExitStack() as stack:
        try:
            async with client.call("create a command") as docker:
                execution = await docker.containers.container(container).exec(
                    list(command), user=user, environment=dict(env), workdir="/"
                )
        except EngineError as error:
            if not (unknown := _UNKNOWN_USER.search(str(error))):
                raise
            # Newer engines refuse here what older ones report as a command that could not start.
            await stdout(f"{unknown[0]}\n".encode())
            return _CANNOT_START
        if before_start:
            await before_start()
        async with client.call("start a command"):
            stream = execution.start(detach=False)
            await stream.__aenter__()
            stack.push_async_callback(stream.close)
        while True:
            with client.errors("read a command's output"):
                message = await stream.read_out()
            if message is None:
                break
            await (stdout if message.stream == _STDOUT else stderr)(message.data)
    return await _exit_code(client, execution)


async def _exit_code(client: EngineClient, execution: Exec) -> int:
    """A cut stream looks like a clean end, and the code can lag behind the end of the process."""
    pause, polls_while_running = 0.005, 0
    async with client.call("report a command's exit code"):
        while polls_while_running < _POLLS_AFTER_STREAM_END:
            state = await execution.inspect()
            if state["Running"]:
                polls_while_running += 1
            elif state["ExitCode"] is not None:
                return int(state["ExitCode"])
            await anyio.sleep(pause)
            pause = min(2 * pause, 1)
    raise EngineTimeoutError("the connection to a running command was cut")
