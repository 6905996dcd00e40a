"""What a back end gives the runner. Every call is bounded, safe to repeat, and fails with a FaultError."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, Protocol
from uuid import UUID

from trialyard.domain.attempts.record import Engine, Image, Installed
from trialyard.domain.faults import InfrastructureError
from trialyard.domain.tasks.compose import Build, Project
from trialyard.egress.commands import ProxyCommand

Sink = Callable[[bytes], Awaitable[None]]
Fill = Callable[[], Awaitable[None]]

ROOT = "0"
AGENT_FOLDER = "/opt/trialyard/agent"
MACHINES = {"amd64": "x86_64", "arm64": "aarch64"}
# Docker 26. Before it, an internal network gives a default route, and its resolver can pass lookups on.
API_WITH_CLOSED_NETWORKS = "1.45"

_SCRIPT_VARIABLE = "TRIALYARD_SCRIPT"


class SandboxEndedError(InfrastructureError):
    """The sandbox no longer runs, or can no longer run anything."""

    def __init__(self, message: str, *, from_inside: bool, out_of_memory: bool = False) -> None:
        super().__init__(message)
        self.from_inside = from_inside
        """True only with evidence that neither the engine nor an operator ended it."""
        self.out_of_memory = out_of_memory


class UnreachableError(InfrastructureError):
    """The engine gave no answer. The sandbox may well be running."""


class NoRoomError(InfrastructureError):
    """It cannot start yet. Ask again after `wait`, which has no bound of its own."""

    def __init__(self, message: str, wait: Callable[[], Awaitable[None]], *, is_queue: bool = False) -> None:
        super().__init__(message)
        self.wait = wait
        self.is_queue = is_queue
        """It is known to fit once others have ended."""


class Begin(Protocol):
    def __call__(self, *, is_tasks: bool = True) -> None:
        """Gives the wait for an image a fresh budget. Without `is_tasks`, the task cannot be what makes it slow."""


@dataclass(frozen=True)
class RetryBudget:
    """For how many seconds to keep trying."""

    with_silence: float
    with_errors: float

    def given(self, error: Exception) -> float:
        return self.with_silence if isinstance(error, UnreachableError) else self.with_errors


@dataclass(frozen=True)
class ImageSpec:
    source: str | Build
    """A prebuilt image's name, or what to build."""
    digest: str
    """Of all that goes into a build."""
    scope: UUID
    """A build that the task fails is not tried again within this scope."""
    patience: float
    """How long to keep trying while a registry refuses for its rate limit."""
    platform: str = ""
    """Such as linux/amd64, if the task asks for one."""
    prefers_native: bool = False
    """It is not to be emulated for the sake of the worker's default platform."""


class ResolvedImages(Protocol):
    """What registries have told any worker of the installation."""

    async def pinned(self, job_id: UUID, name: str) -> str | None:
        """Return the digest that the name stands for in that job."""

    async def pin(self, job_id: UUID, name: str, digest: str) -> str:
        """Return the digest that counts, which is the first that was pinned."""

    async def get(self, reference: str, architecture: str) -> dict[str, Any] | None:
        """Return what was put for `repository@digest`."""

    async def put(self, reference: str, architecture: str, image: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Platform:
    machine: str
    """As `uname -m` has it."""
    musl: bool = False
    python: str = ""


@dataclass(frozen=True)
class InstallSpec:
    job_id: UUID
    attempt_id: UUID
    key: str
    """The same key means the same files."""
    platform: str
    fetch: Callable[[Path], Awaitable[Path]]
    """Given an empty folder, returns a tar, compressed or not, with the files under `package/`."""
    tools: Image
    path: Sequence[str]
    warm_up: str | None


@dataclass(frozen=True)
class ProxySpec:
    image: Image
    filters_dns: bool


@dataclass(frozen=True)
class VerifierSpec:
    cpus: float | None
    memory_mb: int | None
    gpus: int
    proxied: bool


@dataclass(frozen=True)
class SandboxSpec:
    trial_id: UUID
    attempt_id: UUID
    lifetime: float
    public: bool
    confirm_lease: Callable[[], Awaitable[None]]
    """Awaited just before each change, so that a worker that was frozen cannot disturb its successor."""
    hosts: Sequence[str] = ()
    """What its job names. A public phase reaches these even at private addresses."""
    cpus: float | None = None
    memory_mb: int | None = None
    gpus: int = 0
    services: Mapping[str, Image] = field(default_factory=dict)
    """Of a Compose task, `main` included."""
    service_env: Mapping[str, str] = field(default_factory=dict)
    part: str = ""
    """Tells an attempt's other sandboxes from its first."""
    verifiers: Sequence[VerifierSpec] = ()
    """The sandboxes that will have to start beside it, one at a time."""
    proxy: ProxySpec | None = None
    installed: Installed | None = None
    """Appears read-only at AGENT_FOLDER."""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)

    @property
    def handle(self) -> str:
        return f"trialyard-{self.attempt_id.hex}{self.part}"


@dataclass(frozen=True)
class Script:
    """Bash text of Trialyard's own. Anything from a task or a user goes in `args` or `env`."""

    text: str
    args: Sequence[str] = ()
    user: str = ROOT
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    needs_lease: bool = True
    """False for what is harmless twice over, and must go on while Postgres is away."""
    wrapper: Sequence[str] = ()
    """A program and its arguments, which start bash."""

    @property
    def command(self) -> list[str]:
        """The text travels in a variable, so that no `pkill -f` matches it. -p keeps the image's BASH_ENV out."""
        text = f'eval "unset {_SCRIPT_VARIABLE};${_SCRIPT_VARIABLE}"'
        return [*self.wrapper, "bash", "-pc", text, "trialyard", *self.args]

    @property
    def variables(self) -> dict[str, str]:
        return {**self.env, _SCRIPT_VARIABLE: self.text}


class Proxy(Protocol):
    """An egress proxy. The sandbox knows it as `orders.HOST`."""

    async def start(self) -> None: ...

    async def send(self, command: ProxyCommand) -> dict[str, Any]:
        """Raises SandboxEndedError if the proxy has died."""

    def events(self) -> AbstractAsyncContextManager[AsyncIterator[bytes]]:
        """Its log from the first line, and on as it grows. It may end at any point."""


class FileSource(Protocol):
    def download(self, path: str) -> AbstractAsyncContextManager[AsyncIterator[bytes] | None]:
        """A tar whose names start with the last part of `path`, or None. Works after `kill` too."""


class ServiceSandbox(FileSource, Protocol):
    async def run(self, command: str, user: str, output: Sink, budget: float) -> int | None:
        """With sh. None if the service does not run. Past the budget, kills its group and raises TimeoutError."""

    async def failure(self) -> str | None:
        """How it ended, if it failed by itself. Raises SandboxEndedError if it was ended from outside."""

    async def log(self) -> str:
        """The end of it."""

    async def kill(self) -> None: ...


class Sandbox(FileSource, Protocol):
    @property
    def proxy(self) -> Proxy | None:
        """Start it first."""

    @property
    def handle(self) -> str:
        """Names the sandbox to an operator. It is known before anything is created."""

    async def start(
        self, image: Image, files: IO[bytes] | None, project: Project | None = None, fill: Fill | None = None
    ) -> None:
        """`files` is a tar that is unpacked at the root before anything runs. A project waits for `up`.

        With no project, `fill` is awaited before that, and can download and upload.
        Raises NoRoomError, as a proxy's `start` and the back end's `platform` can.
        """

    async def up(self, project: Project, budget: float) -> None:
        """Start the services in their order, and wait until all are ready."""

    def service(self, name: str) -> ServiceSandbox: ...

    async def await_health(self) -> None:
        """Wait for the image's own health check. The caller bounds the wait."""

    async def run(self, script: Script, stdout: Sink, stderr: Sink) -> int:
        """Stream a script's output and return its exit code. The caller bounds the script itself."""

    async def upload(self, tar: IO[bytes]) -> None:
        """Unpack at the root."""

    def original(self, image: Image) -> AbstractAsyncContextManager[FileSource]:
        """The files of `image`, as they are before anything has run. Raises NoRoomError."""

    async def set_public(self, public: bool) -> None:
        """Whether it can reach anything but its proxy."""

    async def set_paused(self, paused: bool) -> None:
        """While it is paused, only files can be copied out."""

    async def check(self) -> None:
        """Raise SandboxEndedError unless it runs."""

    async def kill(self) -> None:
        """End every process, and confirm it. Files stay, and so does the proxy."""

    async def remove(self) -> None: ...


class Backend(Protocol):
    async def describe(self) -> Engine: ...

    async def ping(self) -> None:
        """Cheap enough to ask before every claim."""

    async def check_disk(self) -> None:
        """Raise unless the engine has room for a sandbox."""

    @property
    def has_room(self) -> bool:
        """False while another trial could only join those that wait."""

    @property
    def waiting(self) -> int:
        """How many are in the wait of a NoRoomError."""

    def check(self, *, restricted: bool = False, project: Project | None = None) -> None:
        """Raise TaskError, naming the cause, unless it can run a sandbox with such a network, or such services."""

    async def image(self, spec: ImageSpec, output: Sink, begin: Begin) -> Image:
        """Pull or build, once however many callers wait.

        `begin` is called when this caller starts to wait for the work, and again if it takes the work on.
        """

    async def platform(self, image: Image, attempt_id: UUID, *, with_python: bool) -> Platform: ...

    async def install(self, spec: InstallSpec, output: Sink) -> Installed:
        """Once for each engine and key, however many callers wait."""

    def sandbox(self, spec: SandboxSpec) -> Sandbox:
        """The same spec gives the same sandbox, whichever worker asks."""

    async def attempts(self) -> set[UUID]:
        """The attempts of this installation that have anything on the engine."""

    async def sweep(self, attempt_id: UUID, *, alone: bool) -> None:
        """Remove what carries the attempt's label. `alone`: no other worker may be doing the same."""

    async def evict(self) -> None:
        """Bring built images and installed agents within their budgets."""

    async def remove_shared(self, unused_for: float) -> None:
        """Remove what sandboxes share, if none uses it. Only one worker of an engine may at a time."""
