"""The one place that starts programs on the host.

Each has a deadline and an explicit environment, and leads a process group that is killed when the
call ends, however it ends, or when this process is killed. A program that must outlive the call has
to leave the group, as `pg_ctl start` does. `Interpreter` is the exception: `capped` bounds its life.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.abc import ByteReceiveStream, Process

_KEPT_BYTES = 64 * 1024
_DRAIN_SECONDS = 2
_EXIT_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class ProcessResult:
    """How a program ended, with the last 64 KiB of each stream. `exit_code` is None if the deadline passed."""

    exit_code: int | None
    stdout: str
    stderr: str

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def error_text(self) -> str:
        return "it did not end in time" if self.exit_code is None else (self.stderr or self.stdout).strip()


def inherited(*names: str) -> dict[str, str]:
    """Return those of this process's environment variables that are named."""
    return {name: os.environ[name] for name in names if name in os.environ}


async def run(
    command: Sequence[str | Path],
    *,
    budget: float,
    env: Mapping[str, str],
    stdin: bytes | None = None,
    output: Callable[[bytes], Awaitable[None]] | None = None,
    user: tuple[int, int] | None = None,
    cwd: Path = Path("/"),
) -> ProcessResult:
    """Run a program for at most `budget` seconds. Raises OSError if it cannot start.

    With `output`, both streams are passed to it in order, as they arrive.
    """
    with anyio.CancelScope(shield=True):
        process = await anyio.open_process(
            [str(part) for part in command],
            stdin=subprocess.DEVNULL if stdin is None else subprocess.PIPE,
            stderr=subprocess.STDOUT if output else subprocess.PIPE,
            cwd=cwd,
            env=env,
            start_new_session=True,
            user=user[0] if user else None,
            group=user[1] if user else None,
            extra_groups=[] if user else None,
        )
    stdout, stderr = bytearray(), bytearray()
    guard = None
    try:
        with anyio.CancelScope(shield=True):
            guard = await _start_guard(process)
        async with anyio.create_task_group() as pipes:
            pipes.start_soon(_read, process.stdout, stdout, output)
            pipes.start_soon(_read, process.stderr, stderr, None)
            with anyio.move_on_after(budget):
                await _feed(process, stdin)
                await _exit(process)
            exit_code = process.returncode
            _kill_group(process)
            # A process that left the group may hold the pipes for ever.
            pipes.cancel_scope.deadline = anyio.current_time() + _DRAIN_SECONDS
    finally:
        _kill_group(process)
        if guard:
            _kill_group(guard)
        for each in filter(None, (guard, process)):
            with anyio.move_on_after(_DRAIN_SECONDS, shield=True):
                await each.aclose()
    return ProcessResult(exit_code, stdout.decode(errors="replace"), stderr.decode(errors="replace"))


class Interpreter:
    """A second Python with this one's modules. It calls `module.serve()`, with `channel`'s other end as its input."""

    def __init__(self, module: str, scratch: Path) -> None:
        self.channel, theirs = socket.socketpair()
        program = f"import sys; sys.path[:] = sys.argv[1:]; from {module} import serve; serve()"
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", program, *map(os.path.abspath, sys.path)],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                cwd="/",
                env=inherited("LD_LIBRARY_PATH", "PYTHONHOME") | {"TMPDIR": str(scratch.absolute())},
                start_new_session=True,
            )

    async def end(self) -> int:
        """Kills it unless it has ended. Returns its exit code, which is negative for a signal."""
        self.process.kill()
        self.channel.close()
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(self.process.wait)
        return self.process.returncode


async def _start_guard(process: Process) -> Process:
    """Start a shell that kills the program's group once its stdin closes, which even a SIGKILL of ours does."""
    command = ["/bin/sh", "-c", 'read -r _; kill -s KILL -- "-$0"', str(process.pid)]
    return await anyio.open_process(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/", env={}, start_new_session=True
    )


async def _exit(process: Process) -> None:
    # asyncio's wait() also waits for the pipes, which a background child can hold open.
    while process.returncode is None:
        with anyio.move_on_after(_EXIT_POLL_SECONDS):
            await process.wait()


async def _feed(process: Process, stdin: bytes | None) -> None:
    if process.stdin and stdin is not None:
        with suppress(anyio.BrokenResourceError, ConnectionError):
            await process.stdin.send(stdin)
            await process.stdin.aclose()


async def _read(
    pipe: ByteReceiveStream | None, kept: bytearray, output: Callable[[bytes], Awaitable[None]] | None
) -> None:
    if pipe is None:
        return
    async for chunk in pipe:
        kept += chunk
        del kept[:-_KEPT_BYTES]
        if output:
            await output(chunk)


def _kill_group(process: Process) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
