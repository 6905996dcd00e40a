"""The child's side of `capped`: takes calls one at a time, and dies if one passes its cap."""

import gc
import os
import pickle
import resource
import signal
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import IO, Any

LOCATION_BYTES = 4096
"""The exchange file starts with the path that is being read. The call follows, and later its outcome."""
FILE_SECONDS = 2
OUT_OF_MEMORY, TOO_DEEP = 71, 72
READY, LAST = b"r", b"l"
_MAX_FILES = 16
_BUFFER_BYTES = 256 * 1024
_WATCH_SECONDS = 0.02
# After more work than this, the process probably holds memory that it cannot give back.
_REUSE_SECONDS = 1
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024

_exchange: int | None = None
_location: list[str] = []


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Names the file or folder to blame if the cap is passed. A nested path starts from the one around it."""
    _location.append(path)
    try:
        _write_location()
        yield
    except MemoryError:
        if _exchange is None:
            raise
        os._exit(OUT_OF_MEMORY)
    finally:
        _location.pop()
        _write_location()


@contextmanager
def parsing(path: str) -> Iterator[None]:
    """As `reading`, with FILE_SECONDS of CPU time for this file however much the call has. It cannot be nested."""
    with reading(path), _timer(signal.ITIMER_PROF, FILE_SECONDS) if _exchange is not None else nullcontext():
        yield


def _write_location() -> None:
    if _exchange is not None:
        os.pwrite(_exchange, "/".join(_location).encode(errors="replace")[: LOCATION_BYTES - 1] + b"\0", 0)


@contextmanager
def _timer(which: int, seconds: float) -> Iterator[None]:
    """Set an interval timer. The CPU timers' signals have no handler, so they end the process even in a C library."""
    signal.setitimer(which, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(which, 0)


def serve() -> None:
    """Run calls until the parent leaves. Standard input is a socket, on which each call arrives as open files."""
    channel, parent = socket.socket(fileno=0), os.getppid()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ConnectionError):
        while descriptors := socket.recv_fds(channel, 1, _MAX_FILES)[1]:
            if _answer(descriptors, parent) > _REUSE_SECONDS:
                channel.sendall(LAST)
                return
            channel.sendall(READY)
            gc.collect()


def _answer(descriptors: list[int], parent: int) -> float:
    """Makes one call, and returns the CPU time that it took."""
    global _exchange
    _exchange = descriptors[0]
    with os.fdopen(_exchange, "r+b") as exchange:
        exchange.seek(LOCATION_BYTES)
        call = _Call(exchange, descriptors)
        function, seconds, memory = call.load()
        began = time.process_time()
        try:
            with _timer(signal.ITIMER_VIRTUAL, seconds), _memory_limit(memory, parent), call.files:
                outcome = pickle.dumps((function(), None))
        except MemoryError:
            os._exit(OUT_OF_MEMORY)
        except RecursionError:
            os._exit(TOO_DEEP)
        except Exception as error:
            error.add_note(f"In the child process:\n{traceback.format_exc()}")
            outcome = pickle.dumps((None, error))
        exchange.seek(LOCATION_BYTES)
        exchange.write(outcome)
    return time.process_time() - began


class _Call(pickle.Unpickler):
    """Loads a call, with the parent's files opened again from their descriptors."""

    def __init__(self, exchange: IO[bytes], descriptors: list[int]) -> None:
        super().__init__(exchange)
        self._descriptors = descriptors
        self.files = ExitStack()

    def persistent_load(self, pid: Any) -> Any:
        number, mode = pid
        return self.files.enter_context(os.fdopen(self._descriptors[number], mode, _BUFFER_BYTES))


def _memory_limit(memory: int, parent: int) -> AbstractContextManager[None]:
    """Limit memory. Linux refuses allocations past it. macOS does not, so the process also polls its own peak."""
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (memory, resource.getrlimit(resource.RLIMIT_DATA)[1]))
    limit = _peak() + memory

    def check(*_: object) -> None:
        if _peak() > limit or os.getppid() != parent:
            os._exit(OUT_OF_MEMORY)

    signal.signal(signal.SIGALRM, check)
    return _timer(signal.ITIMER_REAL, _WATCH_SECONDS)


def _peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_UNIT
