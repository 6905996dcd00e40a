"""Runs a step's command so that it survives its worker and still ends at its deadline.

`scripts/step.sh` is the other half.
"""

import math
import re
import shlex
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import IO, TypeVar

import anyio

from trialyard.domain.attempts.record import Process
from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.domain.tasks.task import MAX_BUDGET
from trialyard.sandbox.exec import inline, private_logs
from trialyard.sandbox.exec.chained import ChainedExec
from trialyard.sandbox.exec.housekeeping import Captured, explain_failure, run_checked
from trialyard.sandbox.protocol import ROOT, FileSource, RetryBudget, Sandbox, SandboxEndedError, Script, Sink
from trialyard.sandbox.script_texts import script_text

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


def state_folder(command_name: str) -> str:
    """Not under /tmp or /logs, which agents clear."""
    return f"/.trialyard/{command_name}"


def output_path(command_name: str) -> str:
    return f"{state_folder(command_name)}/output"


def is_root(user: str) -> bool:
    return user.partition(":")[0] in ("", "0", "root")


@dataclass(frozen=True)
class Command:
    name: str
    """Unique in its sandbox: a second command of this name attaches to the first."""
    line: str
    user: str
    workdir: str
    budget: float
    mark: int
    """Killing a command also kills what commands with lower marks started."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    gathers_logs: bool = False
    private_logs: str | None = None
    """A folder to which /logs/verifier leads, but not for processes that are confined or have another user or group."""
    private_group: bool = False
    """To that end it has a primary group that no other process has. If not, it has the capability that they lack."""
    confined: bool = True
    """It gives up a capability, if it is root."""
    knows_local_names: bool = False
    """The sandbox's own names resolve, and bypass any proxy."""
    disk_mb: int | None = None
    """How much it may write. The free space is watched only if this is set."""

    def script(self, action: str, cap: int = 0, unless: str = "") -> Script:
        launches = action in ("run", "launch")
        limits = [str(self.mark), str(math.ceil(self.budget * 100)), str(cap)]
        args = [action, state_folder(self.name), *limits, self.workdir, self.line if launches else unless]
        user, env = (self.user, self.env) if launches else (ROOT, {})
        if self.private_group or (self.private_logs and not is_root(self.user)):
            user = f"{user.partition(':')[0] or ROOT}:{private_logs.GROUP}"
        parts = {
            "confine": self.confined,
            "private_logs": self.private_logs,
            "local_names": self.knows_local_names,
            "disk": self.disk_mb,
        }
        text = "".join(script_text(name) for name, wanted in parts.items() if wanted) + script_text("step")
        if self.private_logs:
            text = f"trialyard_private_logs={shlex.quote(self.private_logs)}\n{text}"
        return Script(text, args, user, env, needs_lease=action not in ("resume", "expire"))

    def first_script(self, action: str, cap: int) -> Script:
        """The script of the first call. Later calls gather no logs, in case that is what broke the connection."""
        script = self.script(action, cap)
        return inline.gathering(script) if self.gathers_logs else script


@dataclass
class Exit:
    code: int | None = None
    """None if the command killed the process that would have recorded it."""
    timed_out: bool = False
    seconds_ago: float = 0
    oom_kills: int = 0
    """In the whole life of the sandbox."""
    starved: bool = False
    """Those kills were for the machine's lack of memory, and not for what the sandbox used."""
    disk_full: bool = False
    """At some time while the command ran."""
    survivors: list[Process] = field(default_factory=list)
    is_forking: bool = False
    """No survivor was seen, but some process was starting others."""
    unlinked: bool = False
    """/logs/verifier no longer led to the command's private logs when it ended."""
    logs: FileSource | None = None
    """Has /logs as the command left them, if they were asked for and could be gathered."""


@dataclass(frozen=True)
class Observers:
    """Functions that hear of a command while it runs."""

    on_start: Callable[[float], Awaitable[None]] | None = None
    """Told how long it has run, once it is first seen running."""
    on_found_tests: Callable[[], None] = lambda: None
    """Told, before `on_start`, if the sandbox had a folder of tests before the command started."""
    on_free_space: Callable[[int], None] = lambda _: None
    """Told the free MiB of the sandbox's disk, when that changes."""


async def local_names(sandbox: Sandbox) -> list[str]:
    """The names and addresses that the sandbox has for itself."""
    said = Captured()
    await sandbox.run(Script(script_text("local_names") + "local_names"), said.write, Captured().write)
    return str(said).split(",")[1:]


async def reap(sandbox: Sandbox, command: Command, *, unless: str) -> None:
    """Kill the command's process group and every escapee, and confirm it, unless that file exists."""
    await run_checked(sandbox, command.script("reap", unless=unless), "confirm that the step's processes are gone")


async def expire(sandbox: Sandbox, command: Command) -> None:
    """End the command as its deadline would."""
    await run_checked(sandbox, command.script("expire"), "stop the command")


class Execution:
    """One command, followed through lost connections until it has ended."""

    def __init__(
        self,
        sandbox: Sandbox,
        command: Command,
        *,
        output: Sink,
        cap: int,
        patience: RetryBudget,
        deadline: float | None = None,
        observers: Observers | None = None,
        files: IO[bytes] | None = None,
        head_start: ChainedExec | None = None,
    ) -> None:
        """`output` gets each byte once, up to a little past `cap`.

        `deadline`, on anyio's clock, says that the command was launched before: it is then never
        launched again.
        `files` is a tar that is unpacked before the launch, and never after it.
        `head_start` has the command's first script as its second.
        """
        self._sandbox = sandbox
        self._command = command
        self._output = output
        self._cap = cap
        self._patience = patience
        self._deadline = deadline
        self._observers = observers or Observers()
        self._files = files
        self._head_start = head_start
        self._is_first = True
        self._delivered = 0
        self._backstop = anyio.CancelScope()
        self._connected = False

    async def wait(self) -> Exit:
        self._backstop.deadline = anyio.current_time() + self._patience.with_silence
        if self._deadline is not None:
            self._arm_backstop(self._deadline)
        with self._backstop:
            return await self._persist(self._follow)
        if self._deadline is None:
            raise InfrastructureError(f"the command did not start within {self._patience.with_silence:g} s")
        # The watchdog was killed or frozen, or the output has not all arrived yet.
        with anyio.move_on_after(self._patience.with_silence):
            await self._persist(lambda: expire(self._sandbox, self._command))
            return await self._persist(self._follow)
        raise InfrastructureError("the command passed its deadline, and could not be confirmed stopped")

    def replay(self) -> Sink:
        """A sink for the output file from its first byte. It passes on what has not been seen."""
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
        """The command runs on whatever happens to a connection, so giving up early would waste it."""
        pause, last_contact = _FIRST_PAUSE, anyio.current_time()
        while True:
            self._connected = False
            try:
                return await action()
            except SandboxEndedError:
                raise
            except InfrastructureError as error:
                if self._connected:
                    pause, last_contact = _FIRST_PAUSE, anyio.current_time()
                limit = self._patience.given(error) if self._deadline is None else self._patience.with_silence
                if anyio.current_time() - last_contact > limit:
                    raise
            await anyio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _follow(self) -> Exit:
        # The supervisor must be root, so a command of another user takes a call of its own.
        action = "resume" if self._deadline is not None else "run" if is_root(self._command.user) else "await"
        logs = inline.Gathered(self._sandbox)
        stream = _Stream(
            self.replay(), self._launch if action == "await" else None, self._started, logs, self._observers
        )
        is_first, self._is_first = self._is_first, False
        script = (self._command.first_script if is_first else self._command.script)(action, self._cap)
        if self._files and action != "resume":
            script = inline.carrying(script, self._files)
        run = self._head_start.follow_second if is_first and self._head_start else partial(self._sandbox.run, script)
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
        if is_first and self._command.gathers_logs and logs.is_whole:
            stream.exit.logs = logs
        return stream.exit

    async def _launch(self) -> None:
        output = Captured()
        exit_code = await self._sandbox.run(await self._launch_script(), output.write, output.write)
        if _UNKNOWN_USER.search(str(output)):
            raise TaskError(f"the image has no user {self._command.user}")
        if exit_code != 0:
            raise await explain_failure(self._sandbox, "launch the command", exit_code, str(output))

    async def _launch_script(self) -> Script:
        script = self._command.script("launch")
        if not self._command.private_logs:
            return script
        return await private_logs.as_user(self._sandbox, script, self._command.user, group=self._command.private_group)

    async def _started(self, seconds_run: float) -> None:
        self._connected = True
        if self._deadline is None:
            # The budget counts from here, so a slow engine takes nothing from it.
            self._deadline = anyio.current_time() + self._command.budget - seconds_run
            self._arm_backstop(self._deadline)
            if self._observers.on_start:
                await self._observers.on_start(seconds_run)


class _Stream:
    """Decodes one run of the supervisor: the command's output on stdout, reports on stderr."""

    def __init__(
        self,
        output: Sink,
        on_watching: Callable[[], Awaitable[None]] | None,
        on_started: Callable[[float], Awaitable[None]],
        logs: inline.Gathered,
        observers: Observers,
    ) -> None:
        self._observers = observers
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
                self._observers.on_free_space(int(megabytes[:12]))
            case ["found-tests"]:
                self._observers.on_found_tests()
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
