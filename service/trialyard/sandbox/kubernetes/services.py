"""The services of a Compose task as containers of the sandbox's pod, and their health checks."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from typing import Any, Self

import anyio

from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.compose import MAIN, Service
from trialyard.sandbox import compose
from trialyard.sandbox.exec.housekeeping import Captured
from trialyard.sandbox.kubernetes.container import ContainerProcess, PodContainer
from trialyard.sandbox.protocol import SandboxEndedError, Sink

_DEFAULTS = {"interval": 30.0, "timeout": 30.0, "start_period": 0.0}
_LONGEST_PAUSE = 1.0
# Given to an entrypoint as its command. Under the supervisor it ends at once, so that no `kill -9 -1` can end it later.
_KEEP_ALIVE = ["bash", "-pc", "((PPID != 1)) || exit 199; exec 9<> <(:); while :; do read -r -u 9; done"]
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class HealthCheck:
    """An image's or a service's health check. A cluster ignores these, so the worker runs them."""

    command: list[str]
    retries: int
    interval: float
    timeout: float
    start_period: float

    @classmethod
    def of(cls, image: dict[str, Any], service: dict[str, Any] | None = None) -> Self | None:
        """Read it from an image's configuration, overridden by a Compose service's `healthcheck`."""
        built, given = image.get("Healthcheck") or {}, service or {}
        kind, *words = given.get("test") or built.get("Test") or ["NONE"]
        if kind == "NONE" or given.get("disable"):
            return None
        times = {
            key: given.get(key) or built.get(key.title().replace("_", ""), 0) / 1e9 or default
            for key, default in _DEFAULTS.items()
        }
        shell = (image.get("Shell") or ["/bin/sh", "-c"]) if kind == "CMD-SHELL" else []
        return cls([*shell, *words], given.get("retries") or built.get("Retries") or 3, **times)

    async def failure(self, container: PodContainer) -> str | None:
        """Run it until it passes or the process ends. Return its last output if Docker would call it unhealthy."""
        last_chance, failures = anyio.current_time() + self.start_period + self.retries * self.interval, 0
        while True:
            output, began = Captured(), anyio.current_time()
            try:
                if not await container.run_bounded(self.command, "", self.timeout, output.write):
                    return None
            except TimeoutError:
                await output.write(b"it overran")
            if (failures := failures + 1) >= self.retries and began >= last_chance:
                return str(output)
            await anyio.sleep(min(self.interval, _LONGEST_PAUSE))


def process(name: str, image: dict[str, Any], service: Service) -> ContainerProcess:
    """Return what Docker would start for the service, given its image's configuration."""
    entrypoint = (image.get("Entrypoint") or []) if service.entrypoint is None else service.entrypoint
    if name == MAIN:
        default = _KEEP_ALIVE if entrypoint else []
    else:
        default = (image.get("Cmd") or []) if service.entrypoint is None else []
    if not (command := [*entrypoint, *(default if service.command is None else service.command)]) and name != MAIN:
        raise TaskError(f"the service {name} has no command")
    restart = "no" if name == MAIN else str(service.options.get("restart", "no"))
    user, workdir = service.user or image.get("User") or "", service.working_dir or image.get("WorkingDir") or ""
    return ContainerProcess(command, user, workdir, restart)


class PodServiceContainer:
    """The container of one Compose service in a pod."""

    def __init__(self, container: PodContainer, has_memory_limit: Callable[[], Awaitable[bool]]) -> None:
        self._container = container
        self._has_memory_limit = has_memory_limit

    async def run(self, command: str, user: str, output: Sink, budget: float) -> int | None:
        try:
            return await self._container.run_bounded(["sh", "-c", command], user, budget, output)
        except SandboxEndedError:
            return None

    async def failure(self) -> str | None:
        try:
            await self._container.check()
            state = await self._container.state()
        except SandboxEndedError as error:
            if error.out_of_memory:
                return "ran out of memory"
            raise SandboxEndedError(f"has stopped: {error}", from_inside=False) from None
        if state.code in compose.SIGNALLED:
            if state.oom_kills and await self._has_memory_limit():
                return "ran out of memory"
            raise SandboxEndedError("was stopped from outside, or its node ran out of memory", from_inside=False)
        return f"ended with code {state.code}" if state.code else None

    @asynccontextmanager
    async def download(self, path: str) -> AsyncIterator[AsyncIterator[bytes] | None]:
        async with AsyncExitStack() as stack:
            try:
                chunks = await stack.enter_async_context(self._container.download(path))
            except SandboxEndedError as error:
                # With Docker its files would still be there, so this must not become the agent's 0.
                raise SandboxEndedError(f"a service's files are gone: {error}", from_inside=False) from None
            yield chunks

    async def log(self) -> str:
        return await self._container.log(compose.LOG_LINES)

    async def kill(self) -> None:
        await self._container.kill()


class PodServiceStarter:
    """Starts one service in a pod, and waits until it is ready."""

    def __init__(self, name: str, service: Service, image: dict[str, Any], container: PodContainer) -> None:
        self._name = name
        self._process = process(name, image, service)
        self._check = HealthCheck.of(image, service.healthcheck)
        self._container = container

    async def start(self) -> None:
        await self._container.release(self._process)

    async def wait_until_ready(self, *, must_end: bool, needs_check: bool) -> str | None:
        if needs_check and not self._check:
            return compose.NO_CHECK
        if self._check and not must_end and (output := await self._check.failure(self._container)) is not None:
            return compose.unhealthy(output)
        while (code := (await self._container.state()).code) is None and must_end:  # noqa: ASYNC110
            await anyio.sleep(_POLL_SECONDS)
        if code is not None and (code or self._name == MAIN or (self._check and not must_end)):
            return f"ended with code {code}"
        return None

    async def log_tail(self) -> str:
        return await self._container.log(10)
