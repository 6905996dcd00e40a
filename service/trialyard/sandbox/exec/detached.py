"""Runs a step's command so that it survives its worker and still ends at its deadline.

`scripts/step.sh` is the other half.
"""

import math
import re
import shlex
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import anyio
import tenacity

from trialyard.domain.attempts.record import Process
from trialyard.domain.faults import InfrastructureError, TaskError, unwrapped
from trialyard.domain.tasks.task import MAX_BUDGET
from trialyard.sandbox.exec import inline, private_logs
from trialyard.sandbox.exec.chained import ChainedExec
from trialyard.sandbox.exec.housekeeping import Captured, copy_file, explain_failure
from trialyard.sandbox.protocol import (
    ROOT,
    Command,
    ExecOptions,
    Exit,
    FileSource,
    Sandbox,
    SandboxEndedError,
    Script,
    Sink,
    is_root,
    output_path,
    script_text,
    state_folder,
)

# What a command is taken to be able to write before the first sample of free space, or after the last.
_UNSEEN_MB = 2048
_BLOCKS_IN_A_MB = 2048
# How long the sandbox's own watchdog gets before the worker steps in.
_BACKSTOP_SECONDS = 2
_CLOCK_SLACK = 0.25
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_MAX_REPORT_BYTES = 256 * 1024
_MAX_SURVIVORS = 50
_OUTPUT_FOLLOWS = b"\x01"
_UNKNOWN_USER = re.compile(r"unable to find (user|group)")

T = TypeVar("T")


def step_script(command: Command, action: str, cap: int = 0, unless: str = "") -> Script:
    """Return the call of `step.sh` that takes that action on the command."""
    launches = action in ("run", "launch")
    limits = [str(command.mark), str(math.ceil(command.budget * 100)), str(cap)]
    line = f"exec <{shlex.quote(stdin_path(command))}\n{command.line}" if command.stdin else command.line
    args = [action, state_folder(command.name), *limits, command.workdir, line if launches else unless]
    user, env = (command.user, command.env) if launches else (ROOT, {})
    if command.private_group or (command.private_logs and not is_root(command.user)):
        user = f"{user.partition(':')[0] or ROOT}:{private_logs.GROUP}"
    parts = {
        "confine": command.confined,
        "private_logs": command.private_logs,
        "local_names": command.knows_local_names,
        "disk": command.disk_mb,
    }
    text = "".join(script_text(name) for name, wanted in parts.items() if wanted) + script_text("step")
    if command.private_logs:
        text = f"trialyard_private_logs={shlex.quote(command.private_logs)}\n{text}"
    if command.other_marks:
        text = f"trialyard_other_marks=' {' '.join(map(str, command.other_marks))} '\n{text}"
    if command.discards and action in ("run", "await"):
        text = f"PATH=/usr/bin:/bin rm -rf -- {shlex.join(map(state_folder, command.discards))} 2>/dev/null\n{text}"
    return Script(text, args, user, env, needs_lease=action not in ("resume", "expire"))


def stdin_path(command: Command) -> str:
    return state_folder(f"{command.name}.stdin")


class Execution:
    """One command, followed through lost connections until it has ended."""

    def __init__(
        self, sandbox: Sandbox, command: Command, output: Sink, options: ExecOptions, chained: ChainedExec | None
    ) -> None:
        """`chained` is a call under way, whose second script is the command's first."""
        self._sandbox = sandbox
        self._command = command
        self._output = output
        self._options = options
        self._retry_budget = options.retry_budget
        self._deadline = options.resume_until
        self._files = options.files
        self._chained = chained
        self._disk = DiskAllowance(sandbox, command, options.retry_budget.with_silence)
        self._is_first = True
        self._delivered = 0
        self._backstop = anyio.CancelScope()
        self._connected = False
        self.logs: FileSource | None = None
        """Has /logs as the command left them, if they came with its end."""

    async def wait(self) -> Exit:
        try:
            with unwrapped():
                async with anyio.create_task_group() as group:
                    group.start_soon(self._disk.enforce, self._options.on_disk_passed)
                    ended = await self._follow_to_deadline()
                    group.cancel_scope.cancel()
        except SandboxEndedError:
            # Its last words often say why.
            with suppress(InfrastructureError):
                path = output_path(self._command.name)
                await copy_file(self._sandbox, path, self._options.output_cap + 1, self._replay())
            raise
        ended.passed_disk_allowance = await self._disk.is_passed_at_end(disk_was_full=ended.disk_full)
        return ended

    async def _follow_to_deadline(self) -> Exit:
        self._backstop.deadline = anyio.current_time() + self._retry_budget.with_silence
        if self._deadline is not None:
            self._arm_backstop(self._deadline)
        with self._backstop:
            return await self._persist(self._follow)
        if self._deadline is None:
            raise InfrastructureError(f"the command did not start within {self._retry_budget.with_silence:g} s")
        # The watchdog was killed or frozen, or the output has not all arrived yet.
        with anyio.move_on_after(self._retry_budget.with_silence):
            await self._persist(partial(self._sandbox.expire, self._command))
            return await self._persist(self._follow)
        raise InfrastructureError("the command passed its deadline, and could not be confirmed stopped")

    def _replay(self) -> Sink:
        """Return a sink for the output file from its first byte. It passes on what has not been seen."""
        position = 0

        async def deliver(chunk: bytes) -> None:
            nonlocal position
            fresh = chunk[max(self._delivered - position, 0) :]
            position += len(chunk)
            if fresh:
                self._delivered += len(fresh)
                await self._output(fresh)

        return deliver

    def _arm_backstop(self, deadline: float) -> None:
        self._backstop.deadline = max(deadline, anyio.current_time()) + _BACKSTOP_SECONDS

    async def _persist(self, action: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call that fails. The command runs on whatever happens to a connection, so giving up wastes it."""
        failures, last_contact, self._connected = 0, anyio.current_time(), False

        def is_worth_retrying(error: BaseException) -> bool:
            nonlocal failures, last_contact
            if not isinstance(error, InfrastructureError) or isinstance(error, SandboxEndedError):
                return False
            if self._connected:
                failures, last_contact = 0, anyio.current_time()
            failures, self._connected = failures + 1, False
            limit = self._retry_budget.given(error) if self._deadline is None else self._retry_budget.with_silence
            return anyio.current_time() - last_contact <= limit

        return await tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception(is_worth_retrying),
            wait=lambda _: min(_FIRST_PAUSE * 2 ** min(failures - 1, 10), _LONGEST_PAUSE),
        )(action)

    async def _follow(self) -> Exit:
        # The supervisor must be root, so a command of another user takes a call of its own.
        action = "resume" if self._deadline is not None else "run" if is_root(self._command.user) else "await"
        logs = inline.GatheredLogs(self._sandbox)
        launch, on_found_tests = self._launch if action == "await" else None, self._options.on_found_tests
        stream = _Stream(self._replay(), launch, self._started, logs, on_found_tests, self._disk.note_free_space)
        is_first, self._is_first = self._is_first, False
        script = step_script(self._command, action, self._options.output_cap)
        # Later calls gather no logs, in case that is what broke the connection.
        if gathers := is_first and self._command.runs_alone:
            script = inline.gathering(script)
        if self._files and action != "resume":
            script = inline.carrying(script, self._files)
        run = self._chained.follow_second if is_first and self._chained else partial(self._sandbox.run, script)
        exit_code = await run(stream.on_stdout, stream.on_stderr)
        if self._files and stream.unplaced:
            await self._sandbox.upload(self._files)
            self._files = None
            return await self._follow()
        if stream.unlaunched:
            raise TaskError(f"the command could not start in {self._command.workdir}; see the step's output")
        if not stream.ended:
            raise await explain_failure(self._sandbox, "follow the command", exit_code, str(stream.noise))
        if stream.exit.code is None and self._deadline is not None:
            # A command that erased its state left no word of its deadline either.
            stream.exit.timed_out |= anyio.current_time() >= self._deadline - _CLOCK_SLACK
        if gathers and logs.is_whole and not stream.exit.timed_out:
            self.logs = logs
        return stream.exit

    async def _launch(self) -> None:
        output = Captured()
        exit_code = await self._sandbox.run(await self._launch_script(), output.write, output.write)
        if _UNKNOWN_USER.search(str(output)):
            raise TaskError(f"the image has no user {self._command.user}")
        if exit_code != 0:
            raise await explain_failure(self._sandbox, "launch the command", exit_code, str(output))

    async def _launch_script(self) -> Script:
        script = step_script(self._command, "launch")
        if not self._command.private_logs:
            return script
        return await private_logs.as_user(self._sandbox, script, self._command.user, group=self._command.private_group)

    async def _started(self, seconds_run: float) -> None:
        self._connected = True
        if self._deadline is None:
            # The budget counts from here, so a slow engine takes nothing from it.
            self._deadline = anyio.current_time() + self._command.budget - seconds_run
            self._arm_backstop(self._deadline)
            if self._options.on_start:
                await self._options.on_start(seconds_run)


class _Stream:
    """Decodes one run of the supervisor: the command's output on stdout, reports on stderr."""

    def __init__(
        self,
        output: Sink,
        on_watching: Callable[[], Awaitable[None]] | None,
        on_started: Callable[[float], Awaitable[None]],
        logs: inline.GatheredLogs,
        on_found_tests: Callable[[], None],
        on_free_space: Callable[[int], None],
    ) -> None:
        self._on_found_tests = on_found_tests
        self._on_free_space = on_free_space
        self._logs = logs
        self._output = output
        self._on_watching = on_watching
        self._on_started = on_started
        self._is_output: bool | None = None
        self._partial = b""
        self.exit = Exit()
        self.ended = self.unlaunched = self.unplaced = False
        self.noise = Captured()

    async def on_stdout(self, chunk: bytes) -> None:
        # Without the supervisor's first byte, this is the engine saying why it could not start it.
        if self._is_output is None and chunk:
            self._is_output = chunk.startswith(_OUTPUT_FOLLOWS)
            chunk = chunk.removeprefix(_OUTPUT_FOLLOWS)
        await (self._output if self._is_output else self.noise.write)(chunk)

    async def on_stderr(self, chunk: bytes) -> None:
        *lines, partial = (self._partial + chunk).split(b"\n")
        self._partial = partial[:_MAX_REPORT_BYTES]
        for line in lines:
            if self._logs.take(line):
                continue
            try:
                await self._on_report(line.decode(errors="replace").split(" "))
            except ValueError:
                if not self._is_output:
                    await self.noise.write(line + b"\n")

    async def _on_report(self, words: list[str]) -> None:
        match words:
            case ["watching"]:
                if self._on_watching:
                    await self._on_watching()
            case ["started", hundredths]:
                await self._on_started(_seconds(hundredths))
            case ["unplaced"] if self._is_output is None:
                self.unplaced = True
            case ["unlaunched"]:
                self.unlaunched = True
            case ["process", pid, *command] if len(self.exit.survivors) < _MAX_SURVIVORS:
                self.exit.survivors.append(Process(pid=int(pid[:9]), command=" ".join(command)))
            case ["oom", count]:
                self.exit.oom_kills = int(count)
            case ["starved"]:
                self.exit.starved = True
            case ["full"]:
                self.exit.disk_full = True
            case ["free", megabytes]:
                self._on_free_space(int(megabytes[:12]))
            case ["found-tests"]:
                self._on_found_tests()
            case ["forking"]:
                self.exit.is_forking = True
            case ["unlinked"]:
                self.exit.unlinked = True
            case ["expired"]:
                self.exit.timed_out = True
            case ["ended", code, hundredths]:
                self.exit.code = None if code == "-" else int(code[:3])
                self.exit.seconds_ago = _seconds(hundredths)
                self.ended = True
            case _:
                raise ValueError(words)


def _seconds(hundredths: str) -> float:
    """Bounded, because the command can write to the files that these figures come from."""
    return min(max(int(hundredths), 0), MAX_BUDGET * 100) / 100


class DiskAllowance:
    """Holds a command to its disk allowance.

    Counting what it has written means looking at every file of the sandbox. So it counts only when
    the disk has lost enough free space, to whichever sandbox, for the allowance to be near.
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
        script = Script(
            script_text("written"), [f"{state_folder(self._command.disk_since or self._command.name)}/began"]
        )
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
