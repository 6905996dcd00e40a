"""Starts the embedded cluster for the first command on a home, and stops it after the last.

Each command holds a shared lock while it uses the cluster. The kernel drops the lock of one that is
killed, so there is no count to go stale.
"""

import fcntl
import shutil
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO
from urllib.parse import quote

import anyio
import structlog

from trialyard.domain.errors import SetupError, UnavailableError
from trialyard.settings import Settings
from trialyard.store.postgres.database import Database
from trialyard.store.postgres.embedded.layout import START_SECONDS, STOP_SECONDS, USER, ClusterLayout, Server
from trialyard.store.postgres.embedded.programs import OLDEST_VERSION, ProgramServer, find_programs

_POLL_SECONDS = 0.05
_WATCH_SECONDS = 5

logger = structlog.get_logger()


@asynccontextmanager
async def embedded_cluster(settings: Settings) -> AsyncIterator[str]:
    """Keep the cluster running for as long as the block lasts, and yield its URL."""
    layout = _layout(settings)
    layout.root.mkdir(mode=0o700, exist_ok=True)
    url = f"postgresql://{USER}@/postgres?host={quote(str(layout.sockets))}&port=5432&sslmode=disable"
    with (layout.root / "users.lock").open("a") as users:
        try:
            async with _control_lock(layout):
                fcntl.flock(users, fcntl.LOCK_SH)
                if not await _answers(url):
                    await _start(layout, settings, url)
            async with anyio.create_task_group() as background:
                background.start_soon(_keep_running, layout, settings, url)
                yield url
                background.cancel_scope.cancel()
        finally:
            with anyio.move_on_after(START_SECONDS + STOP_SECONDS, shield=True):
                async with _control_lock(layout):
                    if _try_lock(users):
                        await _stop(layout, settings)
                    fcntl.flock(users, fcntl.LOCK_UN)


def has_cluster(settings: Settings) -> bool:
    return _layout(settings).data.exists()


async def cluster_is_in_use(settings: Settings) -> bool:
    if not has_cluster(settings):
        return False
    layout = _layout(settings)
    async with _control_lock(layout):
        with (layout.root / "users.lock").open("a") as users:
            return not _try_lock(users)


async def discard_cluster(settings: Settings) -> None:
    """Delete a cluster that was made for nothing. It stays if another command has begun to use it."""
    layout = _layout(settings)
    if layout.root.is_dir():
        with (layout.root / "users.lock").open("a") as users:
            async with _control_lock(layout):
                if _try_lock(users) and not layout.is_listening():
                    shutil.rmtree(layout.sockets)
                    shutil.rmtree(layout.root)


def _layout(settings: Settings) -> ClusterLayout:
    return ClusterLayout(settings.home / "postgres")


async def _keep_running(layout: ClusterLayout, settings: Settings, url: str) -> None:
    """Start the cluster again after a crash, since nothing else would."""
    while True:
        await anyio.sleep(_WATCH_SECONDS)
        try:
            if not layout.is_listening():
                async with _control_lock(layout):
                    if not layout.is_listening():
                        logger.warning("postgres.restarting")
                        await _start(layout, settings, url)
        except (SetupError, OSError) as error:
            logger.warning("postgres.not_restarted", error=str(error))


@asynccontextmanager
async def _control_lock(layout: ClusterLayout) -> AsyncIterator[None]:
    with (layout.root / "control.lock").open("a") as control:
        while not _try_lock(control):  # noqa: ASYNC110
            await anyio.sleep(_POLL_SECONDS)
        yield


def _try_lock(file: IO[str]) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


async def _answers(url: str) -> bool:
    try:
        connection = await Database(url).connect()
    except UnavailableError:
        return False
    await connection.close()
    return True


async def _start(layout: ClusterLayout, settings: Settings, url: str) -> None:
    # A server that was left behind may be recovering, or may have lost its socket to a cleaner of /tmp.
    await _stop(layout, settings)
    server, way = await _choose(layout, settings, settings.embedded_postgres)
    (layout.root / "started-by").write_text(way)
    await server.start()
    with anyio.move_on_after(START_SECONDS):
        while not await _answers(url):  # noqa: ASYNC110
            await anyio.sleep(_POLL_SECONDS)
        return
    raise SetupError(f"The embedded Postgres did not start in {START_SECONDS} s; see {layout.log}")


async def _stop(layout: ClusterLayout, settings: Settings) -> None:
    started_by = layout.root / "started-by"
    if not started_by.exists():
        return
    try:
        server, _ = await _choose(layout, settings, started_by.read_text())
        await server.stop()
        started_by.unlink()
    except SetupError as error:
        logger.warning("postgres.not_stopped", error=str(error))


async def _choose(layout: ClusterLayout, settings: Settings, way: str) -> tuple[Server, str]:
    if way != "image":
        programs = await find_programs(settings.postgres_bin, layout.major_version)
        if programs and await (server := ProgramServer(layout, programs)).can_run():
            return server, "programs"
        if programs and way == "programs":
            raise SetupError(f"Postgres will not run as root, and no other user can reach {layout.root}")
        if way == "programs" or settings.postgres_bin:
            wanted = layout.major_version or f"{OLDEST_VERSION} or newer"
            raise SetupError(f"No programs of PostgreSQL {wanted} were found; see the postgres_bin setting")
    from trialyard.store.postgres.embedded.image import ImageServer

    return ImageServer(layout, settings), "image"
