"""Holds a command to its disk allowance."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

import anyio

from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.exec.housekeeping import Captured
from trialyard.sandbox.protocol import Command, Sandbox, Script, state_folder
from trialyard.sandbox.script_texts import script_text

# What a command is taken to be able to write before the first sample of free space, or after the last.
_UNSEEN_MB = 2048
_BLOCKS_IN_A_MB = 2048


class DiskAllowance:
    """Counts what a command has written, which means looking at every file of the sandbox.

    So it counts only when the disk has lost enough free space, to whichever sandbox, for the allowance to be near.
    """

    def __init__(self, sandbox: Sandbox, command: Command, budget: float) -> None:
        self._sandbox = sandbox
        self._command = command
        self._allowed_mb = self._left_mb = command.disk_mb or 0
        self._budget = budget
        self._free_mb: int | None = None
        self._lost_mb = 0
        self._is_due = anyio.Event()
        self._was_passed = False

    def note_free_space(self, megabytes: int) -> None:
        self._lost_mb += _UNSEEN_MB if self._free_mb is None else max(self._free_mb - megabytes, 0)
        self._free_mb = megabytes
        if self._allowed_mb and 2 * self._lost_mb >= self._left_mb:
            self._is_due.set()

    async def enforce(self, on_passed: Callable[[], Awaitable[None]] | None) -> None:
        """End the command once it has passed its allowance. Runs until then, or until it is cancelled."""
        while not self._was_passed:
            await self._is_due.wait()
            self._is_due = anyio.Event()
            self._was_passed = await self._is_passed()
        if on_passed:
            await on_passed()
        while True:
            with suppress(InfrastructureError):
                return await self._sandbox.expire(self._command)
            await anyio.sleep(1)

    async def is_passed_at_end(self, *, disk_was_full: bool) -> bool:
        is_near = disk_was_full or 2 * (self._lost_mb + _UNSEEN_MB) >= self._left_mb
        return self._was_passed or (self._command.disk_mb is not None and is_near and await self._is_passed())

    async def _is_passed(self) -> bool:
        """Count what has been written. A count that fails is no reason to end the command, and gives what it saw."""
        counter, lost_mb = _BlockCounter(), self._lost_mb
        script = Script(script_text("written"), [f"{state_folder(self._command.name)}/began"])
        with anyio.move_on_after(self._budget), suppress(InfrastructureError):
            await self._sandbox.run(script, counter.feed, Captured().write)
        self._left_mb = self._allowed_mb - counter.blocks // _BLOCKS_IN_A_MB
        self._lost_mb -= lost_mb
        return self._left_mb < 0


class _BlockCounter:
    """Adds up what `written.sh` prints. A file with several names counts once."""

    def __init__(self) -> None:
        self.blocks = 0
        self._rest = b""
        self._linked: set[bytes] = set()

    async def feed(self, chunk: bytes) -> None:
        *lines, rest = (self._rest + chunk).split(b"\n")
        self._rest = rest[:100]
        for line in lines:
            with suppress(ValueError):
                inode, links, blocks = line[:100].split()
                if inode not in self._linked:
                    self.blocks += int(blocks)
                if links != b"1":
                    self._linked.add(inode)
