"""Sends traces from the outbox to the collector that the standard variables name."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING
from uuid import UUID

import anyio
import structlog

from trialyard.domain.attempts.policy import backoff
from trialyard.domain.errors import NotFoundError, TrialyardError, UnavailableError
from trialyard.domain.evaluations.episodes import Episode
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.settings import Settings
from trialyard.store.outbox.pending import TRACE, TRACE_REPLAYED, Outbox, PendingTrace
from trialyard.store.postgres import notifier
from trialyard.store.postgres.notifier import Listener, PeriodicTask
from trialyard.store.store import Store
from trialyard.system.outbound import OutboundConfig
from trialyard.tracing.otlp_settings import read_settings

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan

    from trialyard.tracing.otlp import Collector

_BATCH = 100
_SPANS_PER_SEND = 500
_POLL_SECONDS = 1.0
_FIRST_DELAY = 1.0
_DOUBLINGS = 6
_PAUSE_DOUBLINGS = 4
# A trace that has failed this often may be the cause, so it is sent by itself from then on.
_SUSPECT_FAILURES = 3
# One trace can cause a 500, but this many in a row mean that the collector is down.
_MAX_SERVER_ERRORS = 12
_CACHED_EVALUATIONS = 100

logger = structlog.get_logger()


@dataclass
class LeasedTrace:
    """A trace's row in the outbox, with its spans and how many of them the collector has acknowledged."""

    delivery: PendingTrace
    sent: int
    spans: Sequence["ReadableSpan"] = field(default_factory=list)


class LeasedTraces:
    """The traces that this sender has leased from the outbox.

    A trace is forgotten only once its progress is stored, so that a Postgres outage causes no duplicate spans.
    """

    def __init__(self, outbox: Outbox, lease_sec: float) -> None:
        self._outbox = outbox
        self._lease_sec = lease_sec
        self._traces: dict[int, LeasedTrace] = {}

    @property
    def all(self) -> list[LeasedTrace]:
        return list(self._traces.values())

    def still_leased(self, traces: Sequence[LeasedTrace]) -> list[LeasedTrace]:
        return [trace for trace in traces if trace.delivery.id in self._traces]

    async def take(self, limit: int, only: UUID | None) -> list[LeasedTrace]:
        """Release the current traces and lease new ones. Those with the fewest failures come first."""
        await self.release()
        deliveries = await self._outbox.take(TRACE, limit, self._lease_sec, only)
        self._traces = {
            each.id: LeasedTrace(each, each.progress)
            for each in sorted(deliveries, key=lambda each: (each.failures, each.id))
        }
        return self.all

    async def renew_forever(self) -> None:
        """Keep renewing the leases, so that no other harvester sends the same traces."""
        while True:
            await anyio.sleep(self._lease_sec / 3)
            if self._traces:
                with suppress(UnavailableError):
                    await self._outbox.renew(_deliveries(self.all), self._lease_sec)

    async def save(self, traces: Sequence[LeasedTrace]) -> None:
        if further := {trace.delivery: trace.sent for trace in traces if trace.sent > trace.delivery.progress}:
            await self._outbox.advance(further)

    async def acknowledge(self, traces: Sequence[LeasedTrace]) -> None:
        if traces:
            await self._outbox.acknowledge(_deliveries(traces))
            self._forget(traces)

    async def postpone(self, traces: Sequence[LeasedTrace], delay: float, error: str) -> None:
        if traces:
            await self.save(traces)
            await self._outbox.postpone(_deliveries(traces), delay, error)
            self._forget(traces)

    async def release(self) -> None:
        if traces := self.all:
            await self.save(traces)
            await self._outbox.release(_deliveries(traces))
            self._forget(traces)

    def _forget(self, traces: Sequence[LeasedTrace]) -> None:
        for trace in traces:
            trace.spans = []
            del self._traces[trace.delivery.id]


def _deliveries(traces: Sequence[LeasedTrace]) -> list[PendingTrace]:
    return [trace.delivery for trace in traces]


class TraceSender:
    """Builds the traces that wait in the outbox, and sends them to the collector."""

    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._otlp = read_settings()
        self._evaluations: dict[UUID, Evaluation] = {}
        self._leased = LeasedTraces(store.outbox, settings.lease_sec)
        self._outages = self._server_errors = 0
        self._paused_until = 0.0

    @cached_property
    def _collector(self) -> "Collector":
        # Imported late, like `spans`: most runs send no traces, and these take long to load.
        from trialyard.tracing.otlp import Collector

        return Collector.from_settings(self._otlp, OutboundConfig.from_settings(self._settings))

    async def run(self, only: UUID | None) -> None:
        """Send traces until cancelled. `only` limits them to one job or evaluation."""
        for problem in self._otlp.ignored:
            logger.warning("traces.setting_ignored", problem=problem)
        notifications = self._store.notifier
        try:
            with notifications.listen(notifier.DELIVER) as due, notifications.listen(TRACE_REPLAYED) as replayed:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._leased.renew_forever)
                    group.start_soon(self._resume_on, replayed, due)
                    await PeriodicTask("deliver", partial(self._send_batch, only), due, _POLL_SECONDS).run()
        finally:
            with anyio.CancelScope(shield=True), suppress(UnavailableError):
                await self._leased.release()

    async def _resume_on(self, replayed: Listener, due: Listener) -> None:
        """End the current pause whenever an admin replays a trace."""
        while True:
            await replayed.wait(math.inf)
            self._paused_until = 0
            due.notify()

    async def _send_batch(self, only: UUID | None) -> bool:
        """Send one batch of traces, and return whether more may be waiting."""
        if anyio.current_time() < self._paused_until or not (traces := await self._leased.take(_BATCH, only)):
            return False
        episodes = await self._episodes([trace.delivery for trace in traces])
        batch: list[LeasedTrace] = []
        for trace in traces:
            if not await self._build(trace, episodes.get((trace.delivery.subject, trace.delivery.position))):
                continue
            if trace.delivery.failures >= _SUSPECT_FAILURES:
                if not (await self._send(batch) and await self._send([trace])):
                    return False
                continue
            batch = [*self._leased.still_leased(batch), trace]
            if sum(len(each.spans) for each in batch) >= _SPANS_PER_SEND and not await self._send(batch):
                return False
        return await self._send(batch)

    async def _episodes(self, deliveries: Sequence[PendingTrace]) -> dict[tuple[UUID, int | None], Episode]:
        found: dict[tuple[UUID, int | None], Episode] = {}
        for subject in {each.subject for each in deliveries}:
            positions = [each.position or 0 for each in deliveries if each.subject == subject]
            found |= {
                (subject, each.sample.position): each for each in await self._store.episodes.at(subject, positions)
            }
        return found

    async def _evaluation(self, evaluation_id: UUID) -> Evaluation:
        """Read an evaluation through a cache. Reading a running one is costly, and spans use only its fixed parts."""
        if evaluation_id not in self._evaluations:
            if len(self._evaluations) >= _CACHED_EVALUATIONS:
                self._evaluations.clear()
            self._evaluations[evaluation_id] = await self._store.evaluations.get(evaluation_id)
        return self._evaluations[evaluation_id]

    async def _build(self, trace: LeasedTrace, episode: Episode | None) -> bool:
        """Build a trace's spans, and return whether any are left to send."""
        from trialyard.tracing.spans import episode_spans

        try:
            if episode:
                trace.spans = await episode_spans(self._store, await self._evaluation(episode.evaluation_id), episode)
        except NotFoundError:
            pass  # Its evaluation has just been deleted.
        except Exception as error:
            await self._postpone_one(trace, error)
            return False
        if trace.sent < len(trace.spans):
            return True
        await self._leased.acknowledge([trace])
        return False

    async def _send(self, traces: Sequence[LeasedTrace]) -> bool:
        """Send the traces that are still leased, and return whether the collector is up. Bisect a rejected batch."""
        from trialyard.tracing.otlp import CollectorError

        if not (traces := self._leased.still_leased(traces)):
            return True
        try:
            await self._collector.send_traces(traces, self._record_progress)
        except UnavailableError:
            raise  # Postgres is down. The next pass saves what has been acknowledged.
        except Exception as error:
            left = self._leased.still_leased(traces)
            if isinstance(error, CollectorError):
                self._server_errors += error.status == 500
                if not error.is_rejection or self._server_errors >= _MAX_SERVER_ERRORS:
                    await self._pause(left, str(error), error.retry_after or 0)
                    return False
            if len(left) > 1:
                half = len(left) // 2
                return await self._send(left[:half]) and await self._send(left[half:])
            for trace in left:
                await self._postpone_one(trace, error)
        return True

    async def _record_progress(self, advanced: list[LeasedTrace]) -> None:
        self._outages = self._server_errors = 0
        await self._leased.save([trace for trace in advanced if trace.sent < len(trace.spans)])
        await self._leased.acknowledge([trace for trace in advanced if trace.sent == len(trace.spans)])

    async def _pause(self, tried: Sequence[LeasedTrace], error: str, retry_after: float) -> None:
        """Stop sending for a while and postpone every leased trace, because the collector is down."""
        self._outages, self._server_errors = self._outages + 1, 0
        self._paused_until = anyio.current_time() + max(
            retry_after, backoff(min(self._outages, _PAUSE_DOUBLINGS), _FIRST_DELAY)
        )
        failures = min(trace.delivery.failures for trace in tried) + 1
        delay = max(retry_after, backoff(min(failures, _DOUBLINGS), _FIRST_DELAY))
        logger.warning("traces.postponed", traces=len(self._leased.all), seconds=round(delay, 1), error=error)
        await self._leased.postpone(tried, delay, error)
        await self._leased.postpone(self._leased.all, retry_after, error)

    async def _postpone_one(self, trace: LeasedTrace, error: Exception) -> None:
        delivery, expected = trace.delivery, isinstance(error, TrialyardError)
        message = str(error) if expected else f"The trace could not be made: {type(error).__name__}"
        ids = {"evaluation_id": str(delivery.subject), "position": delivery.position}
        logger.warning("trace.postponed", **ids, error=message, exc_info=None if expected else error)
        await self._leased.postpone([trace], backoff(delivery.failures + 1, _FIRST_DELAY), message)
