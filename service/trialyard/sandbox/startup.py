"""Starts a Compose task's services in their order, whichever back end runs them."""

import tempfile
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from typing import IO, Protocol

import anyio

from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.domain.tasks.compose import Project, ServiceFile
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.harbor import staging

LOG_LINES = 20_000
SIGNALLED = (137, 143)
NO_CHECK = "has no health check, and another waits for it to be healthy"


class ServiceStarter(Protocol):
    async def start(self) -> None:
        """Never a second time, not even for an adopter that finds it ended."""

    async def wait_until_ready(self, *, must_end: bool, needs_check: bool) -> str | None:
        """Waits until it is ready, or says why it will not be."""

    async def log_tail(self) -> str: ...


def unhealthy(said: str) -> str:
    return f"is unhealthy ({said.strip()[:300]})".removesuffix(" ()")


async def start_services(project: Project, starters: Mapping[str, ServiceStarter], budget: float) -> None:
    """Start each once what it depends on is ready, and wait until all are, as `up --wait` does."""
    waited_for = [dependency for service in project.services.values() for dependency in service.depends_on.items()]
    one_shots = {name for name, how in waited_for if how.condition == "service_completed_successfully"}
    checked = {name for name, how in waited_for if how.condition == "service_healthy"}
    started = {name: anyio.Event() for name in project.services}
    ready = {name: anyio.Event() for name in project.services}

    async def failure(name: str, what: str) -> TaskError:
        return TaskError(f"the service {name} {what}\n{await starters[name].log_tail()}".strip())

    async def start(name: str) -> None:
        for other, how in project.services[name].depends_on.items():
            await (started if how.condition == "service_started" else ready)[other].wait()
        await starters[name].start()
        started[name].set()
        if trouble := await starters[name].wait_until_ready(must_end=name in one_shots, needs_check=name in checked):
            raise await failure(name, trouble)
        ready[name].set()

    with anyio.move_on_after(budget):
        async with anyio.create_task_group() as group:
            for name in project.services:
                group.start_soon(start, name)
        return
    late = next((name for name in project.services if started[name].is_set() and not ready[name].is_set()), None)
    if late is None:
        raise InfrastructureError(f"the engine did not start the services within {budget:g} s")
    raise await failure(late, f"was not ready within {budget:g} s")


@asynccontextmanager
async def pack_files(files: list[ServiceFile], folders: Mapping[str, Path]) -> AsyncIterator[IO[bytes]]:
    """A tar of a service's files, and of the contents of `folders` under those paths."""

    def write(target: IO[bytes]) -> None:
        tar = TarWriter(target, time.time())
        for file in files:
            if file.source:
                staging.add_file(tar, Path(file.source), file.target.lstrip("/"), executable=file.executable)
            else:
                tar.data(file.target.lstrip("/"), file.content.encode(), executable=file.executable)
        for name, folder in folders.items():
            if folder.is_dir():
                staging.add_contents(tar, folder, name)
        tar.end()

    with tempfile.TemporaryFile() as target:
        await anyio.to_thread.run_sync(write, target)
        yield target
