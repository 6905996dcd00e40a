"""Sends traces from the outbox to the collector that the standard variables name."""

import math
from collections.abc import Sequence
from contextlib import suppress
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
from trialyard.store.outbox.pending import TRACE_REPLAYED, PendingTrace
from trialyard.store.postgres import notifier
from trialyard.store.postgres.notifier import Listener
from trialyard.store.postgres.periodic import PeriodicTask
from trialyard.store.store import Store
from trialyard.system.outbound import OutboundConfig
from trialyard.tracing.leased_traces import LeasedTraces, Trace
from trialyard.tracing.otlp_settings import read_settings, tracing_is_on

if TYPE_CHECKING:
    from trialyard.tracing.otlp import Collector

__all__ = ["TraceSender", "tracing_is_on"]

_BATCH = 100
_SHARED_SPANS = 500
_POLL_SECONDS = 1.0
_FIRST_DELAY = 1.0
_DOUBLINGS = 6
_PAUSE_DOUBLINGS = 4
# One that has failed so often may be the cause, so it shares no more requests.
_SUSPECT_FAILURES = 3
# A 500 may be about one trace, but not so many times in a row.
_MOST_CRASHES = 12
_KNOWN_EVALUATIONS = 100

logger = structlog.get_logger()


class TraceSender:
    def __init__(self, store: Store, settings: Settings) -> None:
        self._store = store
        self._settings = settings
        self._otlp = read_settings()
        self._evaluations: dict[UUID, Evaluation] = {}
        self._held = LeasedTraces(store.outbox, settings.lease_sec)
        self._outages = self._crashes = 0
        self._paused_until = 0.0

    @cached_property
    def _collector(self) -> "Collector":
        # Imported late, like `spans`: most runs send no traces, and these take long to load.
        from trialyard.tracing.otlp import Collector

        return Collector.from_settings(self._otlp, OutboundConfig.from_settings(self._settings))

    async def run(self, only: UUID | None) -> None:
        """`only` is a job or an evaluation."""
        for problem in self._otlp.ignored:
            logger.warning("traces.setting_ignored", problem=problem)
        notifications = self._store.notifier
        try:
            with notifications.listen(notifier.DELIVER) as due, notifications.listen(TRACE_REPLAYED) as replayed:
                async with anyio.create_task_group() as group:
                    group.start_soon(self._held.keep_holding)
                    group.start_soon(self._resume_on, replayed, due)
                    await PeriodicTask("deliver", partial(self._send_batch, only), due, _POLL_SECONDS).run()
        finally:
            with anyio.CancelScope(shield=True), suppress(UnavailableError):
                await self._held.release()

    async def _resume_on(self, replayed: Listener, due: Listener) -> None:
        """An admin's word ends the rest that the collector has asked for."""
        while True:
            await replayed.wait(math.inf)
            self._paused_until = 0
            due.notify()

    async def _send_batch(self, only: UUID | None) -> bool:
        """Whether there may be more to send at once."""
        if anyio.current_time() < self._paused_until or not (traces := await self._held.take(_BATCH, only)):
            return False
        episodes = await self._episodes([trace.delivery for trace in traces])
        shared: list[Trace] = []
        for trace in traces:
            if not await self._build(trace, episodes.get((trace.delivery.subject, trace.delivery.position))):
                continue
            if trace.delivery.failures >= _SUSPECT_FAILURES:
                if not (await self._send(shared) and await self._send([trace])):
                    return False
                continue
            shared = [*self._held.among(shared), trace]
            if sum(len(each.spans) for each in shared) >= _SHARED_SPANS and not await self._send(shared):
                return False
        return await self._send(shared)

    async def _episodes(self, deliveries: Sequence[PendingTrace]) -> dict[tuple[UUID, int | None], Episode]:
        found: dict[tuple[UUID, int | None], Episode] = {}
        for subject in {each.subject for each in deliveries}:
            positions = [each.position or 0 for each in deliveries if each.subject == subject]
            found |= {
                (subject, each.sample.position): each for each in await self._store.episodes.at(subject, positions)
            }
        return found

    async def _evaluation(self, evaluation_id: UUID) -> Evaluation:
        """Reading a running one measures all its samples, and what spans need of it never changes."""
        if evaluation_id not in self._evaluations:
            if len(self._evaluations) >= _KNOWN_EVALUATIONS:
                self._evaluations.clear()
            self._evaluations[evaluation_id] = await self._store.evaluations.get(evaluation_id)
        return self._evaluations[evaluation_id]

    async def _build(self, trace: Trace, episode: Episode | None) -> bool:
        """Whether it has spans to send."""
        from trialyard.tracing.spans import episode_spans

        try:
            if episode:
                trace.spans = await episode_spans(self._store, await self._evaluation(episode.evaluation_id), episode)
        except NotFoundError:
            pass  # Its evaluation has just been deleted.
        except Exception as error:
            await self._set_aside(trace, error)
            return False
        if trace.sent < len(trace.spans):
            return True
        await self._held.acknowledge([trace])
        return False

    async def _send(self, traces: Sequence[Trace]) -> bool:
        """Whether the collector is up. Those that have been dealt with are passed over."""
        from trialyard.tracing.otlp import CollectorError

        if not (traces := self._held.among(traces)):
            return True
        try:
            await self._send_together(traces)
        except UnavailableError:
            raise  # It is Postgres. The next pass saves what has been acknowledged.
        except Exception as error:
            left = self._held.among(traces)
            if isinstance(error, CollectorError):
                self._crashes += error.status == 500
                if not error.is_rejection or self._crashes >= _MOST_CRASHES:
                    await self._pause(left, str(error), error.retry_after or 0)
                    return False
            if len(left) > 1:
                half = len(left) // 2
                return await self._send(left[:half]) and await self._send(left[half:])
            for trace in left:
                await self._set_aside(trace, error)
        return True

    async def _send_together(self, traces: Sequence[Trace]) -> None:
        owners = [trace for trace in traces for _ in range(trace.sent, len(trace.spans))]
        done = 0

        async def note(count: int) -> None:
            nonlocal done
            for owner in owners[done:count]:
                owner.sent += 1
            done, last = count, owners[count - 1]
            self._outages = self._crashes = 0
            if last.sent < len(last.spans):
                await self._held.save([last])
            await self._held.acknowledge(
                [trace for trace in self._held.among(traces) if trace.sent == len(trace.spans)]
            )

        await self._collector.send([span for trace in traces for span in trace.spans[trace.sent :]], 0, note)

    async def _pause(self, tried: Sequence[Trace], error: str, asked: float) -> None:
        """Building the other traces would be wasted work for now."""
        self._outages, self._crashes = self._outages + 1, 0
        self._paused_until = anyio.current_time() + max(
            asked, backoff(min(self._outages, _PAUSE_DOUBLINGS), _FIRST_DELAY)
        )
        failures = min(trace.delivery.failures for trace in tried) + 1
        delay = max(asked, backoff(min(failures, _DOUBLINGS), _FIRST_DELAY))
        logger.warning("traces.postponed", traces=len(self._held.all), seconds=round(delay, 1), error=error)
        await self._held.postpone(tried, delay, error)
        await self._held.postpone(self._held.all, asked, error)

    async def _set_aside(self, trace: Trace, error: Exception) -> None:
        delivery, expected = trace.delivery, isinstance(error, TrialyardError)
        message = str(error) if expected else f"The trace could not be made: {type(error).__name__}"
        ids = {"evaluation_id": str(delivery.subject), "position": delivery.position}
        logger.warning("trace.postponed", **ids, error=message, exc_info=None if expected else error)
        await self._held.postpone([trace], backoff(delivery.failures + 1, _FIRST_DELAY), message)
