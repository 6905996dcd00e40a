"""The traces that a sender has taken from the outbox, and that are neither acknowledged nor postponed yet."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING
from uuid import UUID

import anyio

from trialyard.domain.errors import UnavailableError
from trialyard.store.outbox.pending import TRACE, Outbox, PendingTrace

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import ReadableSpan


@dataclass
class Trace:
    delivery: PendingTrace
    sent: int
    spans: Sequence["ReadableSpan"] = field(default_factory=list)


class LeasedTraces:
    """One is let go only once Postgres knows how far it came, so an outage there has nothing sent again."""

    def __init__(self, outbox: Outbox, hold: float) -> None:
        self._outbox = outbox
        self._hold = hold
        self._traces: dict[int, Trace] = {}

    @property
    def all(self) -> list[Trace]:
        return list(self._traces.values())

    def among(self, traces: Sequence[Trace]) -> list[Trace]:
        return [trace for trace in traces if trace.delivery.id in self._traces]

    async def take(self, limit: int, only: UUID | None) -> list[Trace]:
        """Those that have failed least come first."""
        await self.release()
        deliveries = await self._outbox.take(TRACE, limit, self._hold, only)
        self._traces = {
            each.id: Trace(each, each.progress)
            for each in sorted(deliveries, key=lambda each: (each.failures, each.id))
        }
        return self.all

    async def keep_holding(self) -> None:
        """So that no other harvester sends them too."""
        while True:
            await anyio.sleep(self._hold / 3)
            if self._traces:
                with suppress(UnavailableError):
                    await self._outbox.renew(_deliveries(self.all), self._hold)

    async def save(self, traces: Sequence[Trace]) -> None:
        if further := {trace.delivery: trace.sent for trace in traces if trace.sent > trace.delivery.progress}:
            await self._outbox.advance(further)

    async def acknowledge(self, traces: Sequence[Trace]) -> None:
        if traces:
            await self._outbox.acknowledge(_deliveries(traces))
            self._let_go(traces)

    async def postpone(self, traces: Sequence[Trace], delay: float, error: str) -> None:
        if traces:
            await self.save(traces)
            await self._outbox.postpone(_deliveries(traces), delay, error)
            self._let_go(traces)

    async def release(self) -> None:
        if traces := self.all:
            await self.save(traces)
            await self._outbox.release(_deliveries(traces))
            self._let_go(traces)

    def _let_go(self, traces: Sequence[Trace]) -> None:
        for trace in traces:
            trace.spans = []
            del self._traces[trace.delivery.id]


def _deliveries(traces: Sequence[Trace]) -> list[PendingTrace]:
    return [trace.delivery for trace in traces]
