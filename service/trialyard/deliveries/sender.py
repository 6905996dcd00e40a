"""Sends the outbox's deliveries to their destinations, and schedules the retries."""

import traceback
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from uuid import UUID

import anyio
import structlog
from anyio.abc import TaskGroup

from trialyard.deliveries.client import PermanentError, TransientError, open_client
from trialyard.deliveries.forwarding.host import GatewayHost
from trialyard.deliveries.forwarding.versions import VersionForwarder
from trialyard.deliveries.webhooks import send_webhook
from trialyard.domain.destinations import MAX_FAILURES, retry_delay
from trialyard.domain.errors import TrialyardError, UnavailableError
from trialyard.domain.redaction.redactor import Redactor
from trialyard.domain.values import shorten
from trialyard.settings import Settings
from trialyard.store.outbox.pending import DeliveryLeaseLostError, LeasedDelivery
from trialyard.store.postgres import notifier
from trialyard.store.postgres.notifier import Listener, PeriodicTask
from trialyard.store.store import Store
from trialyard.system.outbound import OutboundConfig

_POLL_SECONDS = 1.0
_MAX_ERROR = 500
# Far more than is kept, because a secret can be redacted only whole.
_MAX_REDACTED = 50_000

logger = structlog.get_logger()


class DeliverySender:
    """Sends one delivery at a time to each destination, in a task of its own, so that none waits for another."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._leases = store.deliveries.leases
        self._destinations = store.deliveries.destinations
        self._outbound = OutboundConfig.from_settings(settings)
        self._versions = VersionForwarder(store.versions, settings.home)
        self._busy: set[UUID] = set()

    async def run(self, only: UUID | None = None) -> None:
        """Send deliveries until cancelled. `only` limits them to one evaluation or destination."""
        with self._store.notifier.listen(notifier.DELIVER) as due:
            async with anyio.create_task_group() as group:
                await PeriodicTask("deliveries", partial(self._dispatch, group, due, only), due, _POLL_SECONDS).run()

    async def _dispatch(self, group: TaskGroup, due: Listener, only: UUID | None) -> bool:
        for leased in await self._leases.take(self._settings.lease_sec, self._busy, only):
            self._busy.add(leased.destination_id)
            group.start_soon(self._deliver, leased, due)
        return False

    async def _deliver(self, leased: LeasedDelivery, due: Listener) -> None:
        delay = None
        try:
            async with anyio.create_task_group() as group:
                group.start_soon(self._renew_lease, leased, group.cancel_scope)
                # If the outcome cannot be stored, the lease expires and the delivery is sent again.
                with suppress(DeliveryLeaseLostError, UnavailableError):
                    delay = await self._try_once(leased)
                group.cancel_scope.cancel()
        except Exception:
            logger.exception("delivery.stalled", delivery_id=leased.id)
        except anyio.get_cancelled_exc_class():
            with anyio.CancelScope(shield=True), suppress(DeliveryLeaseLostError, UnavailableError):
                await self._leases.release(leased)
            raise
        finally:
            self._busy.remove(leased.destination_id)
            due.notify()
        if delay is not None and delay < _POLL_SECONDS:
            await anyio.sleep(delay)
            due.notify()

    async def _renew_lease(self, leased: LeasedDelivery, sending: anyio.CancelScope) -> None:
        with suppress(DeliveryLeaseLostError):
            while True:
                await anyio.sleep(self._settings.lease_sec / 3)
                with suppress(UnavailableError):
                    await self._leases.renew(leased, self._settings.lease_sec)
        sending.cancel()

    async def _try_once(self, leased: LeasedDelivery) -> float | None:
        """Try a delivery and store the outcome. Return the seconds until the next try, if there will be one."""
        log = logger.bind(delivery_id=leased.id, evaluation_id=str(leased.evaluation_id))
        secrets = list(self._outbound.passwords)
        try:
            await self._send(leased, secrets)
        except DeliveryLeaseLostError:
            raise
        except Exception as error:
            redactor = Redactor(secrets)
            known = isinstance(error, TrialyardError)
            if not known:
                log.error("delivery.crashed", exception=redactor.text(traceback.format_exc()))
            message = str(error) if known else "Trialyard failed unexpectedly; its log has the details"
            message = shorten(redactor.text(message[:_MAX_REDACTED]), _MAX_ERROR)
            if isinstance(error, PermanentError) or leased.failures + 1 >= MAX_FAILURES:
                await self._leases.end(leased, message)
                log.warning("delivery.failed", error=message)
                return None
            delay = retry_delay(leased.failures + 1, self._settings.retry_delay_sec)
            if isinstance(error, TransientError) and error.retry_after:
                delay = max(delay, error.retry_after)
                await self._destinations.pause(leased.destination_id, error.retry_after)
            await self._leases.postpone(leased, delay, message)
            log.warning("delivery.postponed", error=message, seconds=round(delay, 1))
            return delay
        await self._leases.end(leased, None)
        log.info("delivery.delivered")
        return None

    async def _send(self, leased: LeasedDelivery, secrets: list[str]) -> None:
        """Send a delivery. First add the destination's credentials to `secrets`, which are redacted from errors."""
        destination, access = await self._destinations.reveal(leased.destination_id)
        secrets += access.hidden()
        evaluation = await self._store.evaluations.get(leased.evaluation_id)
        async with open_client(self._outbound) as http:
            if destination.kind == "gateway":
                # Imported late: spans take long to load.
                from trialyard.deliveries.forwarding.evaluation import EvaluationForwarder

                host = GatewayHost(http, access)
                return await EvaluationForwarder(
                    self._store, self._versions, host, destination, access, evaluation, leased
                ).run()
            try:
                await send_webhook(http, destination, access, evaluation)
            except PermanentError as error:
                if error.status == HTTPStatus.GONE:
                    await self._destinations.disable(destination, "It answered 410 Gone")
                raise
