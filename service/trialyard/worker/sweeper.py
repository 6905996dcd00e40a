"""Removes from the engine what dead attempts left, and what has gone unused."""

from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from uuid import UUID

import structlog

from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.protocol import Backend
from trialyard.store.queue.attempts import Queue

logger = structlog.get_logger()


class Sweeper:
    """Cleans one engine. Only the engine's oldest worker, called the leader, removes what sandboxes share."""

    def __init__(
        self,
        backend: Backend,
        queue: Queue,
        held: Collection[UUID],
        is_leader: Callable[[], Awaitable[bool]],
        period: float,
    ) -> None:
        self._is_leader = is_leader
        self._period = period
        self._backend = backend
        self._queue = queue
        self._held = held
        self._was_empty = False

    async def sweep(self) -> bool:
        """Make one pass. An attempt's row exists before its sandbox, so a sandbox with no running attempt is dead."""
        on_engine = await self._backend.attempts()
        leader = await self._is_leader()
        others = on_engine.difference(self._held)
        for attempt_id in others - await self._queue.still_running(others):
            # One that cannot be removed must not shield the rest.
            with suppress(InfrastructureError):
                await self._backend.sweep(attempt_id, alone=leader)
                logger.info("sandbox.swept", attempt_id=str(attempt_id))
        empty = not on_engine and not self._held
        if leader:
            await self._backend.evict()
            if empty and self._was_empty:
                await self._backend.remove_shared(self._period)
        self._was_empty = empty
        return False
