"""Serves the application with uvicorn, as one service among others in a process."""

import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import anyio
import uvicorn

from trialyard.api.app import create_app
from trialyard.api.context import Context
from trialyard.domain.errors import SetupError
from trialyard.settings import Settings
from trialyard.store.blobs import READ_BYTES
from trialyard.store.store import Store

_GRACE_SECONDS = 3
_BACKLOG = 2048


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no handlers, because the command decides what a signal means."""
        yield

    def close_if_idle(self) -> bool:
        """Close at once if nothing is open. uvicorn's own shutdown sleeps for up to 0.2 s even then."""
        if not self.started or self.server_state.connections or self.server_state.tasks:
            return False
        for server in self.servers:
            server.close()
        return True


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0] if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise SetupError(f"Cannot listen on {host}:{port}: {error.strerror}") from None
    # asyncio does this only for sockets that it made itself. Without it a small answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Or the kernel takes megabytes for each client that has stopped reading.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, READ_BYTES)
    return listener


@asynccontextmanager
async def serving(store: Store, settings: Settings, listener: socket.socket) -> AsyncIterator[str]:
    """Serve the API on `listener` for the length of the block, and yield the server's URL."""
    context = Context(store, settings)
    config = uvicorn.Config(
        create_app(context),
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        backlog=_BACKLOG,
        timeout_keep_alive=75,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server, finishing = _Server(config), anyio.CancelScope(shield=True)
    host, port = listener.getsockname()[:2]

    async def serve() -> None:
        with finishing:
            await server.serve([listener])

    async with anyio.create_task_group() as group:
        group.start_soon(serve)
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{port}"
        finally:
            server.should_exit = context.closing = True
            store.notifier.notify_all()
            finishing.deadline = anyio.current_time() + (0 if server.close_if_idle() else 2 * _GRACE_SECONDS)
