"""Runs two scripts in one call, the second only if the first succeeds, so that each can still be a step of its own.

Both must be safe to repeat: whatever goes wrong here, the caller runs them again, one after the other.
"""

from dataclasses import replace
from functools import partial

import anyio
from anyio.abc import TaskGroup

from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.protocol import Sandbox, Script, Sink

_BETWEEN = b"\x02"
_MAX_EARLY_CHUNKS = 16
# The first leaves the second nothing: no output, no variable and no argument.
_BOTH = """(set -- "${{@:{after}}}"
{first}) >/dev/null 2>&1 || exit
unset {variables}; set -- "${{@:1:{count}}}"; printf '\\2'
{second}"""


class ChainedExec:
    """One call to the engine that runs two scripts, and is followed in the background."""

    def __init__(self, sandbox: Sandbox, first: Script, second: Script, background: TaskGroup) -> None:
        count, variables = len(second.args), " ".join(first.env)
        text = _BOTH.format(first=first.text, second=second.text, count=count, after=count + 1, variables=variables)
        both = replace(second, text=text, args=[*second.args, *first.args], env={**second.env, **first.env})
        self._send, self._chunks = anyio.create_memory_object_stream[tuple[bool, bytes]]()
        self._early: list[tuple[bool, bytes]] = []
        self._scope = anyio.CancelScope()
        self._ending: int | Exception = InfrastructureError("the call was given up")
        background.start_soon(self._run, sandbox, both)

    async def first_succeeds(self) -> bool:
        async for is_stdout, chunk in self._chunks:
            # The second's stderr can overtake the byte on stdout.
            self._early.append((is_stdout, chunk.removeprefix(_BETWEEN) if is_stdout else chunk))
            if is_stdout or len(self._early) > _MAX_EARLY_CHUNKS:
                return is_stdout and chunk.startswith(_BETWEEN)
        return False

    async def follow_second(self, stdout: Sink, stderr: Sink) -> int:
        """Stream the second script's output and return its exit code, as `Sandbox.run` would."""
        try:
            for is_stdout, chunk in self._early:
                await (stdout if is_stdout else stderr)(chunk)
            async for is_stdout, chunk in self._chunks:
                await (stdout if is_stdout else stderr)(chunk)
        finally:
            self.close()
        if isinstance(self._ending, Exception):
            raise self._ending
        return self._ending

    def close(self) -> None:
        """Drop the connection. What has been launched runs on."""
        self._scope.cancel()
        self._chunks.close()

    async def _run(self, sandbox: Sandbox, script: Script) -> None:
        with self._send, self._scope:
            try:
                self._ending = await sandbox.run(script, partial(self._pass_on, True), partial(self._pass_on, False))
            except Exception as error:
                self._ending = error

    async def _pass_on(self, is_stdout: bool, chunk: bytes) -> None:
        if chunk:
            await self._send.send((is_stdout, chunk))
