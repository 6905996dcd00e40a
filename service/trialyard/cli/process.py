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
from trialyard.cli.terminal import printable, tolerant
from trialyard.domain.errors import InvalidError, TrialyardError
from trialyard.domain.faults import innermost
from trialyard.settings import Settings, load_settings

GATE_FAILED = 3
INTERRUPTED = 130
_WANTED_OPEN_FILES = 65536
_FROM_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


class Interrupts:
    """The first signal cancels the command, unless the command has a gentler way to end.

    Only the keyboard can hurry it after that, because a closed terminal and `timeout` send their signals twice.
    """

    def __init__(self) -> None:
        self.has_lost_stdout = False
        self._gently: Callable[[], None] | None = None
        if sys.stderr:
            sys.stderr = tolerant(sys.stderr, self._on_write_error)

    def end_gently(self, how: Callable[[], None]) -> None:
        """From now on the first signal calls `how`, and so does a closed pipe."""
        self._gently = how
        self.outlive_stdout()

    def outlive_stdout(self) -> None:
        """For a command whose work must not end in a failed `print`."""

        def on_error(error: OSError) -> None:
            self.has_lost_stdout = True
            self._on_write_error(error)

        if sys.stdout:
            sys.stdout = tolerant(sys.stdout, on_error)

    def _on_write_error(self, error: OSError) -> None:
        if self._gently and isinstance(error, BrokenPipeError):
            # As a signal, since this may be any thread, and since `nohup` then covers it.
            os.kill(os.getpid(), signal.SIGHUP)

    async def watch(self, scope: anyio.CancelScope, *, task_status: anyio.abc.TaskStatus[None]) -> None:
        # Under nohup, SIGHUP is ignored and must stay so.
        hangup = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        with anyio.open_signal_receiver(*_FROM_KEYBOARD, signal.SIGTERM, *hangup) as signals:
            task_status.started()
            try:
                await anext(signals)
                (self._gently or scope.cancel)()
                async for number in signals:
                    if number in _FROM_KEYBOARD and scope.cancel_called:
                        # Asked again while cleaning up. Nothing is lost by being killed.
                        os._exit(INTERRUPTED)
                    if number in _FROM_KEYBOARD:
                        scope.cancel()
            finally:
                self._gently = None


Command = Callable[[Settings, Interrupts], Awaitable[int | None]]


def run(command: Command, *, daemon: bool = False, **flags: object) -> NoReturn:
    """Exits 2 for input that cannot be used, and 1 for any other error."""
    interrupts = Interrupts()
    if daemon:
        interrupts.outlive_stdout()
    try:
        settings = load_settings(**flags)
        configure_logging(settings, daemon=daemon)
        _allow_many_files()
        code = anyio.run(_supervise, command, settings, interrupts, 0 if daemon else INTERRUPTED)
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
    code = code or int(interrupts.has_lost_stdout)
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


async def _supervise(command: Command, settings: Settings, interrupts: Interrupts, if_interrupted: int) -> int:
    code, scope = if_interrupted, anyio.CancelScope()
    async with anyio.create_task_group() as group:
        await group.start(interrupts.watch, scope)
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
