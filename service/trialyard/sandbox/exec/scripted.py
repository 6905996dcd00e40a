"""The part of a sandbox that all back ends share: commands, built on the ability to run a bash script.

It also saves calls to the engine where it can, by `inline` and `chained`, and falls back to separate calls where it
cannot. No caller can tell the difference, except by the time.
"""

import io
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import IO

import anyio
from anyio.abc import TaskGroup

from trialyard.domain.faults import unwrapped
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.sandbox.exec import inline
from trialyard.sandbox.exec.chained import ChainedExec
from trialyard.sandbox.exec.detached import Execution, stdin_path, step_script
from trialyard.sandbox.exec.housekeeping import run_checked
from trialyard.sandbox.protocol import (
    Command,
    ExecOptions,
    Exit,
    FileSource,
    Sandbox,
    Script,
    Sink,
    is_root,
    script_text,
)

# Exit codes of `empty.sh`.
_UNPLACED = 75
_PLACED_BEFORE = 76


class ScriptedSandbox(Sandbox):
    """A base class that implements `exec` and its kin with `run`. A back end adds the rest of `Sandbox`."""

    _pipeline: tuple[TaskGroup, int] | None = None
    _chained: ChainedExec | None = None
    _gathered_logs: FileSource | None = None

    def __init__(self, handle: str, files: FileSource) -> None:
        """`files` copies paths out of the main container."""
        self.handle = handle
        self._files = files

    async def exec(self, command: Command, output: Sink, options: ExecOptions) -> Exit:
        chained, self._chained, self._gathered_logs = self._chained, None, None
        if command.stdin and options.resume_until is None:
            tar = TarWriter(packed := io.BytesIO())
            tar.data(stdin_path(command)[1:], command.stdin)
            tar.end()
            await self.upload(packed)
        execution = Execution(self, command, output, options, chained)
        ended = await execution.wait()
        self._gathered_logs = execution.logs
        return ended

    def download(self, path: str) -> AbstractAsyncContextManager[AsyncIterator[bytes] | None]:
        gathered, self._gathered_logs = self._gathered_logs, None
        return (gathered or self._files).download(path)

    def prefers_files_with_exec(self, files: IO[bytes]) -> bool:
        return inline.listing(files) is not None

    async def expire(self, command: Command) -> None:
        await run_checked(self, step_script(command, "expire"), "stop the command")

    async def reap(self, command: Command, *, unless: str) -> None:
        script = step_script(command, "reap", unless=unless)
        await run_checked(self, script, "confirm that the step's processes are gone")

    async def reset_folders(
        self, folders: list[str], *, receipt: str, files: IO[bytes] | None = None, then: Command | None = None
    ) -> None:
        self._drop_chained()
        script, purpose = Script(script_text("empty"), [receipt, *folders]), f"empty {', '.join(folders)}"
        if files is None:
            await run_checked(self, script, purpose)
            return
        script = inline.carrying(script, files)
        if then and inline.listing(files) is not None and await self._run_chained(script, then):
            return
        if await run_checked(self, script, purpose, good=(0, _UNPLACED, _PLACED_BEFORE)) == _UNPLACED:
            await self.upload(files)

    @asynccontextmanager
    async def pipelined(self, output_cap: int) -> AsyncIterator[None]:
        with unwrapped():
            async with anyio.create_task_group() as group:
                self._pipeline = group, output_cap
                try:
                    yield
                finally:
                    self._pipeline = None
                    self._drop_chained()
                    group.cancel_scope.cancel()

    async def _run_chained(self, first: Script, command: Command) -> bool:
        """Run a script and start a command in one call, if that is safe. Returns whether the script has succeeded.

        The two share a user and variables, and the script runs programs that may be the agent's. It is tried only once.
        """
        pipeline, self._pipeline = self._pipeline, None
        if not (pipeline and command.runs_alone and is_root(command.user)) or command.has_private_env or command.stdin:
            return False
        group, output_cap = pipeline
        self._chained = ChainedExec(self, first, inline.gathering(step_script(command, "run", output_cap)), group)
        if not (succeeded := await self._chained.first_succeeds()):
            self._drop_chained()
        return succeeded

    def _drop_chained(self) -> None:
        if self._chained:
            self._chained.close()
        self._chained = None
