"""Keeps one attempt in the store, under its lease."""

from collections.abc import Awaitable, Callable
from itertools import count
from typing import IO, TypeVar

import anyio
import structlog
import tenacity

from trialyard.domain.attempts.policy import backoff
from trialyard.domain.attempts.record import AttemptRecord
from trialyard.domain.errors import NotFoundError, UnavailableError
from trialyard.store.blobs import attempt_key
from trialyard.store.queue.leases import Claim, LeaseLostError
from trialyard.store.store import Store

T = TypeVar("T")

_FIRST_PAUSE = 0.2
_DOUBLINGS = 4

logger = structlog.get_logger()


async def retry_while_unavailable(action: Callable[[], Awaitable[T]]) -> T:
    """Wait out an outage of the store. Work in a sandbox is worth more than a quick error."""

    async def call() -> T:
        return await action()

    return await tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(UnavailableError),
        wait=lambda state: backoff(min(state.attempt_number, _DOUBLINGS), _FIRST_PAUSE),
        before_sleep=_log_first_failure,
    )(call)


def _log_first_failure(state: tenacity.RetryCallState) -> None:
    if state.attempt_number == 1 and state.outcome:
        logger.warning("store.unavailable", error=str(state.outcome.exception()))


class StoreJournal:
    """The runner's `Journal`, in Postgres and the blob store. It stops the attempt if its lease is lost."""

    def __init__(self, store: Store, claim: Claim, on_lease_lost: Callable[[], None]) -> None:
        self._store = store
        self._lease = claim.lease
        self._on_lease_lost = on_lease_lost
        self._saves = count()
        self._held_until = 0.0
        self._renewed = anyio.Event()
        self.log_size = claim.log_size

    def renewed(self, until: float) -> None:
        """Note that the lease holds `until` then: on anyio's clock, counted from before Postgres was asked."""
        self._held_until = until
        self._renewed.set()
        self._renewed = anyio.Event()

    async def confirm_lease(self) -> None:
        while anyio.current_time() >= self._held_until:
            await self._renewed.wait()

    async def save(self, record: AttemptRecord | None, log_offset: int, log: bytes) -> None:
        # The runner goes on changing the record, which must not get ahead of the log that goes with it.
        snapshot = record.model_dump_json() if record else None
        number = next(self._saves)
        await self._under_lease(lambda: self._store.queue.save(self._lease, number, snapshot, log_offset, log))
        self.log_size = log_offset + len(log)

    async def top_up(self, spent: float) -> float | None:
        return await self._under_lease(lambda: self._store.queue.top_up(self._lease, spent))

    async def _under_lease(self, write: Callable[[], Awaitable[T]]) -> T:
        try:
            return await retry_while_unavailable(write)
        except LeaseLostError:
            self._on_lease_lost()
            await anyio.sleep_forever()
            raise

    async def store_files(self, kind: str, files: IO[bytes]) -> str:
        # Named by the epoch, so that a worker that wakes up late cannot overwrite its successor's.
        name = f"{kind}-{self._lease.epoch}"
        key = attempt_key(self._lease.job_id, self._lease.attempt_id, name)
        await retry_while_unavailable(lambda: self._store.blobs.put(key, files))
        return name

    async def finish(self, record: AttemptRecord, retry_delay: float) -> None:
        """Move the log to the blob store, and end the attempt. Raises LeaseLostError."""
        lease, moved = self._lease, self.log_size > 0
        try:
            if moved:
                await self._store.outputs.copy_log_to_blob(lease, self.log_size)
        except (UnavailableError, NotFoundError, OSError) as error:
            logger.warning("log.left_in_postgres", error=str(error))
            moved = False
        await retry_while_unavailable(lambda: self._store.queue.finish(lease, record, retry_delay, log_in_blob=moved))
