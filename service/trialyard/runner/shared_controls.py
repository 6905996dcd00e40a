"""Lets the trials of a task that are in doubt at the same time share one control run."""

from collections.abc import Awaitable, Callable, Hashable
from datetime import datetime
from weakref import WeakValueDictionary

import anyio

from trialyard.domain.attempts.verifications import Verification
from trialyard.sandbox.images import BoundedCache


class SharedControls:
    """The latest control runs of one worker."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Hashable, anyio.Lock] = WeakValueDictionary()
        self._latest: BoundedCache[Hashable, Verification] = BoundedCache()

    async def get(self, key: Hashable, since: datetime, make: Callable[[], Awaitable[Verification]]) -> Verification:
        """Return a control run whose verifier started after `since`. An older one may have missed an outage."""
        lock = self._locks.setdefault(key, anyio.Lock())
        async with lock:
            if (latest := self._latest.get(key)) and latest.started_at >= since:
                return latest.model_copy(update={"shared": True})
            self._latest.put(key, made := await make())
            return made.model_copy()
