"""What every command shares: settings, logging, signals, and errors without tracebacks."""

import atexit
import os
import resource
import select
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import NoReturn

import anyio

from trialyard.cli.logs import configure_logging
from trialyard.cli.terminal import printable
from trialyard.domain.errors import InvalidError, TrialyardError
from trialyard.domain.faults import innermost
from trialyard.settings import Settings, load_settings

GATE_FAILED = 3
INTERRUPTED = 130
_WANTED_OPEN_FILES = 65536


class Interrupts:
    """The first signal cancels the command, unless the command has a gentler way to end."""

    def __init__(self, scope: anyio.CancelScope) -> None:
        self._scope = scope
        self.gently: Callable[[], None] | None = None

    async def watch(self, *, task_status: anyio.abc.TaskStatus[None]) -> None:
        # Under nohup, SIGHUP is ignored and must stay so.
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        with anyio.open_signal_receiver(signal.SIGINT, signal.SIGTERM, *hangup) as signals:
            task_status.started()
            async for _ in signals:
                if self._scope.cancel_called:
                    # Asked again while cleaning up. Nothing is lost by being killed.
                    os._exit(INTERRUPTED)
                respond, self.gently = self.gently or self._scope.cancel, None
                respond()


Command = Callable[[Settings, Interrupts], Awaitable[int | None]]


def run(command: Command, *, daemon: bool = False, **flags: object) -> NoReturn:
    """Exits 2 for input that cannot be used, and 1 for any other error."""
    try:
        settings = load_settings(**flags)
        configure_logging(settings, daemon=daemon)
        _allow_many_files()
        code = anyio.run(_supervise, command, settings, 0 if daemon else INTERRUPTED)
    except* TrialyardError as group:
        error = innermost(group)
        findings = error.findings if isinstance(error, InvalidError) else []
        lines = [f"error: {error}", *(f"  {finding}" for finding in findings)]
        print(printable("\n".join(lines)), file=sys.stderr)
        code = 2 if isinstance(error, InvalidError) else 1
    except* BrokenPipeError:
        if not _reader_has_gone():
            raise
        code = 1
    atexit.register(_leave, code)
    sys.exit(code)


def _reader_has_gone() -> bool:
    """As under `| head`. The broken pipe could be another."""
    poll = select.poll()
    poll.register(sys.stdout, select.POLLERR)
    return bool(poll.poll(0))


def _leave(code: int) -> None:
    """Before Python takes itself apart, which is slow, and aborts if one of obstore's threads is still returning."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            code = code or 1
    os._exit(code)


async def _supervise(command: Command, settings: Settings, if_interrupted: int) -> int:
    code, scope = if_interrupted, anyio.CancelScope()
    interrupts = Interrupts(scope)
    async with anyio.create_task_group() as group:
        await group.start(interrupts.watch)
        with scope:
            code = await command(settings, interrupts) or 0
        group.cancel_scope.cancel()
    return code


def _allow_many_files() -> None:
    """Each running step holds a connection, and the usual soft limit is 256 or 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
