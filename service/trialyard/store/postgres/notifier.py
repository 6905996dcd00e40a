"""Wakes waiters when Postgres says that something changed. A ring can be lost, so waiters also poll."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from uuid import UUID

import anyio
import asyncpg
from anyio.abc import TaskStatus

from trialyard.domain.errors import UnavailableError
from trialyard.store.postgres.database import BROKEN_CONNECTION, CHANNEL, Database

WORK = "work"
CANCEL = "cancel"
HARVEST = "harvest"
DELIVER = "deliver"
REMOVE = "remove"
SCHEMA = "schema"

_PING_SECONDS = 15
_RECONNECT_SECONDS = 0.5


def job_ended(job_id: UUID) -> str:
    return f"job:{job_id}"


class Listener:
    def __init__(self) -> None:
        self._rung = anyio.Event()

    def notify(self) -> None:
        self._rung.set()

    async def wait(self, at_most: float) -> None:
        """Returns at once if it rang since the last wait, so nothing between a look and a wait is missed."""
        with anyio.move_on_after(at_most):
            await self._rung.wait()
        self._rung = anyio.Event()


class Notifier:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._listeners: defaultdict[str, set[Listener]] = defaultdict(set)

    @contextmanager
    def listen(self, topic: str) -> Iterator[Listener]:
        listener = Listener()
        self._listeners[topic].add(listener)
        try:
            yield listener
        finally:
            self._listeners[topic].remove(listener)
            if not self._listeners[topic]:
                del self._listeners[topic]

    def notify_all(self) -> None:
        self._ring(list(self._listeners))

    def _ring(self, topics: list[str]) -> None:
        for topic in topics:
            for listener in self._listeners.get(topic, ()):
                listener.notify()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        task_status.started()
        while True:
            with suppress(UnavailableError, asyncpg.PostgresError, *BROKEN_CONNECTION):
                await self._listen_until_cut()
            await anyio.sleep(_RECONNECT_SECONDS)

    async def _listen_until_cut(self) -> None:
        connection = await self._database.connect()
        try:
            cut = Listener()
            connection.add_termination_listener(lambda _: cut.notify())
            with anyio.fail_after(_PING_SECONDS):
                await connection.add_listener(CHANNEL, lambda *given: self._ring(str(given[-1]).split()))
            self.notify_all()
            while True:
                await cut.wait(_PING_SECONDS)
                await connection.execute("SELECT 1", timeout=_PING_SECONDS)
        finally:
            connection.terminate()
