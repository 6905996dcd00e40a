"""Calls a function on untrusted input in a child process, under a cap on CPU time and memory.

The cap is on CPU time, so a busy machine makes a call slower and does not make it fail. The child is killed
when the call is cancelled, and ends when this process does. It is a limit on cost, and no sandbox for code.
"""

import io
import pickle
import signal
import socket
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, TypeVar, cast

import anyio

from trialyard.domain.errors import Finding, InvalidError, TrialyardError, UnavailableError
from trialyard.system import capped_child, host
from trialyard.system.capped_child import FILE_SECONDS, LOCATION_BYTES, OUT_OF_MEMORY, READY, TOO_DEEP

T = TypeVar("T")

# Imports take longer than limit calls, so one child waits for the next call.
_idle: dict[Path, host.Interpreter] = {}


@dataclass(frozen=True)
class Cap:
    """The limits of one call."""

    cpu_seconds: float
    memory_mb: int


class PastCapError(InvalidError):
    """The input needs more time or memory than its cap allows."""


async def call(function: Callable[[], T], cap: Cap, scratch: Path) -> T:
    """Returns or raises what `function` does, or raises PastCapError.

    `function` is pickled, so it is a `partial` of a function from a module that is quick to import. Open binary
    files among its arguments are shared with the child, and are at their start before and after the call.
    The child's temporary files go in `scratch`.
    """
    with tempfile.TemporaryFile(dir=scratch) as exchange:
        exchange.write(bytes(LOCATION_BYTES))
        pickler = _Pickler(exchange)
        pickler.dump((function, cap.cpu_seconds, cap.memory_mb * 2**20))
        _rewind(pickler.files)
        child, answer = await _take(scratch), b""
        try:
            with suppress(ConnectionError):
                socket.send_fds(child.channel, [READY], [file.fileno() for file in pickler.files])
                await anyio.wait_readable(child.channel)
                answer = child.channel.recv(1)
        finally:
            if answer == READY and not _idle:
                _idle[scratch] = child
            else:
                exit_code = await child.end()
        _rewind(pickler.files)
        location = exchange.read(LOCATION_BYTES).partition(b"\0")[0].decode(errors="replace")
        if not answer:
            raise _error_for(exit_code, cap, location)
        result, error = pickle.load(exchange)
    if error:
        raise error
    return cast(T, result)


async def _take(scratch: Path) -> host.Interpreter:
    if _idle:
        its_scratch, child = _idle.popitem()
        if its_scratch == scratch and child.process.poll() is None:
            return child
        await child.end()
    return host.Interpreter(capped_child.__name__, scratch)


class _Pickler(pickle.Pickler):
    """Pickles each open file as its index in `files`. The first of those is the file that the pickle goes to."""

    def __init__(self, exchange: IO[bytes]) -> None:
        super().__init__(exchange)
        self.files = [exchange]

    def persistent_id(self, obj: Any) -> tuple[int, str] | None:
        if not isinstance(obj, io.BufferedReader | io.BufferedRandom):
            return None
        self.files.append(obj)
        return len(self.files) - 1, "r+b" if obj.writable() else "rb"


def _rewind(files: list[IO[bytes]]) -> None:
    for file in files:
        # The two processes share the position. A seek from the end also empties the buffer, which may be stale.
        file.seek(0, io.SEEK_END)
        file.seek(0)


def _error_for(exit_code: int, cap: Cap, location: str) -> TrialyardError:
    too_large = f"takes more than {cap.memory_mb:,} MiB of memory to read"
    causes = {
        -signal.SIGPROF: f"takes more than {FILE_SECONDS} s of CPU time to read, the limit for one file",
        -signal.SIGVTALRM: f"was being read when the limit of {cap.cpu_seconds:,.0f} s of CPU time in all was reached",
        OUT_OF_MEMORY: too_large,
        # What Rust does when it is refused memory.
        -signal.SIGABRT: too_large,
        TOO_DEEP: "is nested too deeply",
    }
    if exit_code not in causes:
        return UnavailableError(f"The process that was reading the input ended with the status {exit_code}")
    if not location:
        return PastCapError(f"The input {causes[exit_code]}")
    return PastCapError("The input cannot be read", [Finding(file=location, message=causes[exit_code])])
