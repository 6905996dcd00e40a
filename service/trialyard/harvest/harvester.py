"""Brings every job to its end: samples, the final evaluation, traces, deliveries, failover, and expiry."""

from uuid import UUID

import anyio
import structlog

from trialyard.domain.deliveries import Delivery
from trialyard.domain.errors import UnavailableError
from trialyard.harvest.samples import to_sample
from trialyard.settings import Settings
from trialyard.store.evaluations.harvest import SAMPLE_BATCH
from trialyard.store.outbox.pending import TRACE
from trialyard.store.postgres import notifier
from trialyard.store.postgres.notifier import Listener
from trialyard.store.postgres.periodic import PeriodicTask
from trialyard.store.queue.failover import fail_over
from trialyard.store.store import Store
from trialyard.tracing.sender import TraceSender, tracing_is_on

_POLL_SECONDS = 1.0
_HARVEST_SECONDS = 0.5
_LOOK_SECONDS = 0.05
_LAST_TRACE_SECONDS = 5
_LAST_DELIVERY_SECONDS = 20

logger = structlog.get_logger()


class Harvester:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._tracing = tracing_is_on()
        self._only_job: UUID | None = None
        self._watching_since: float | None = None

    async def run(self, only_job: UUID | None = None) -> None:
        self._only_job = only_job
        notifications = self._store.notifier
        with notifications.listen(notifier.HARVEST) as finished, notifications.listen(notifier.REMOVE) as deleted:
            async with anyio.create_task_group() as group:
                group.start_soon(PeriodicTask("harvest", self.harvest, finished, _HARVEST_SECONDS).run)
                group.start_soon(PeriodicTask("failover", self._fail_over, Listener(), _POLL_SECONDS).run)
                group.start_soon(PeriodicTask("deadlines", self._enforce_deadlines, Listener(), _POLL_SECONDS).run)
                group.start_soon(self._send_traces, only_job)
                if only_job is None:
                    group.start_soon(PeriodicTask("remove", self._remove, deleted, self._settings.sweep_sec).run)
                    group.start_soon(self._send_deliveries, None)

    async def harvest(self) -> bool:
        harvest, only_job = self._store.harvest, self._only_job
        if not await harvest.has_work(only_job):
            return False
        cancelled = await harvest.cancel_queued(only_job)
        filed = await harvest.file_samples(to_sample, only_job, trace=self._tracing)
        if ended := await harvest.finalize_one(only_job):
            logger.info("job.ended", job_id=str(ended[0]), state=str(ended[1]))
        return bool(cancelled or filed == SAMPLE_BATCH or ended)

    async def deliver_briefly(self, only: UUID) -> tuple[int, list[Delivery]]:
        """For a process that is about to exit. How many traces are left in the outbox, and which deliveries.

        `only` is an evaluation or a destination.
        """
        outbox, deliveries = self._store.outbox, self._store.deliveries
        async with anyio.create_task_group() as group:
            group.start_soon(self._send_traces, only)
            if await deliveries.leases.any_untried(only):
                group.start_soon(self._send_deliveries, only)
            with anyio.move_on_after(_LAST_DELIVERY_SECONDS):
                with anyio.move_on_after(_LAST_TRACE_SECONDS):
                    while self._tracing and await outbox.waiting(TRACE, only):  # noqa: ASYNC110
                        await anyio.sleep(_LOOK_SECONDS)
                while await deliveries.leases.any_untried(only):  # noqa: ASYNC110
                    await anyio.sleep(_LOOK_SECONDS)
            group.cancel_scope.cancel()
        return await outbox.waiting(TRACE, only), await deliveries.undelivered(only)

    async def _send_traces(self, only: UUID | None) -> None:
        if self._tracing:
            await TraceSender(self._store, self._settings).run(only)

    async def _send_deliveries(self, only: UUID | None) -> None:
        # Imported late: most runs have no destination.
        from trialyard.deliveries.sender import DeliverySender

        await DeliverySender(self._store, self._settings).run(only)

    async def _enforce_deadlines(self) -> bool:
        await self._store.job_control.cancel_overdue(self._only_job)
        return False

    async def _remove(self) -> bool:
        days, removal = self._settings.retention_days, self._store.removal
        await self._store.workers.forget_lost()
        expired = days is not None and await removal.expire_one(days)
        settled = await self._store.gateway.settle_abandoned(self._settings.gateway_idle_hours)
        return await removal.delete_blobs() or expired or settled

    async def _fail_over(self) -> bool:
        """Workers get a whole window to come back in, counted from when this process could see them."""
        window = self._settings.failover_sec
        try:
            await self._store.database.ping()
        except UnavailableError:
            self._watching_since = None
            raise
        self._watching_since = self._watching_since or anyio.current_time()
        if anyio.current_time() - self._watching_since < window:
            return False
        taken = await fail_over(self._store.database, window, self._settings.retry_delay_sec, self._only_job)
        for lease in taken:
            ids = {"job_id": lease.job_id, "trial_id": lease.trial_id, "attempt_id": lease.attempt_id}
            logger.warning("attempt.abandoned", **{key: str(value) for key, value in ids.items()})
        return bool(taken)
