"""Sends a Gateway host the traces of an evaluation that is filed there. One that it rejects holds up no other."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from opentelemetry.sdk.trace import ReadableSpan
from pydantic import Field

from trialyard.deliveries.forwarding import bodies
from trialyard.deliveries.forwarding.host import can_pass
from trialyard.deliveries.outgoing import RefusedError, UndeliveredError
from trialyard.domain.errors import TrialyardError
from trialyard.domain.evaluations.episodes import Episode
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.values import Value, plural
from trialyard.store.store import Store
from trialyard.tracing.otlp import Collector, CollectorError
from trialyard.tracing.spans import episode_spans

_SPANS_AT_ONCE = 500
# So many in a row are not about the traces.
_MOST_REJECTIONS = 12


class TraceProgress(Value):
    until: int = -1
    """The position of the last sample that has been dealt with."""
    unfinished: dict[int, int] = Field(default_factory=dict)
    """Those up to there that have not arrived whole, with how many of their spans have."""


@dataclass
class _Trace:
    position: int
    spans: Sequence[ReadableSpan]
    sent: int


@dataclass
class HostTraces:
    store: Store
    collector: Collector
    evaluation: Evaluation
    host_id: str
    at: TraceProgress
    save: Callable[[TraceProgress], Awaitable[None]]
    _rejections: list[CollectorError] = field(default_factory=list)
    _in_a_row: int = 0

    async def send(self) -> None:
        earlier = sorted(self.at.unfinished)
        try:
            while traces := await self._next():
                await self._send(traces)
            for position in earlier:
                episodes = await self.store.episodes.at(self.evaluation.id, [position])
                await self._send([await self._build(episode) for episode in episodes])
        except CollectorError as error:
            raise _explained(error, "not all its spans") from None
        if self._rejections:
            raise _explained(self._rejections[0], f"not {plural(len(self._rejections), 'trace')} of it")

    async def _next(self) -> list[_Trace]:
        traces: list[_Trace] = []
        after, spans = self.at.until, 0
        while not traces and (episodes := await self.store.episodes.after(self.evaluation.id, after, bodies.BATCH)):
            for episode in episodes:
                after = episode.sample.position
                if episode.sample.info.trace_id and spans < _SPANS_AT_ONCE:
                    traces.append(await self._build(episode))
                    spans += len(traces[-1].spans)
        return traces

    async def _build(self, episode: Episode) -> _Trace:
        there = replace(episode, sample=bodies.as_forwarded(self.evaluation, episode.sample))
        spans = await episode_spans(self.store, self.evaluation, there, session_of=self.host_id)
        # It has fewer than were sent if its files have expired since.
        position = episode.sample.position
        return _Trace(position, spans, min(self.at.unfinished.get(position, 0), len(spans)))

    async def _send(self, traces: Sequence[_Trace]) -> None:
        owners = [trace for trace in traces for _ in trace.spans[trace.sent :]]
        done = 0

        async def note(count: int) -> None:
            nonlocal done
            for owner in owners[done:count]:
                owner.sent += 1
                self._note(owner)
            done, self._in_a_row = count, 0
            await self.save(self.at)

        try:
            await self.collector.send([span for trace in traces for span in trace.spans[trace.sent :]], 0, note)
        except CollectorError as error:
            if not error.is_rejection or self._in_a_row >= _MOST_REJECTIONS:
                raise
            left = [trace for trace in traces if trace.sent < len(trace.spans)]
            if len(left) > 1:
                await self._send(left[: len(left) // 2])
                return await self._send(left[len(left) // 2 :])
            # Saved only with the next that arrives, or a host that rejects all would never be backed off from.
            self._note(left[0])
            self._rejections.append(error)
            self._in_a_row += 1

    def _note(self, trace: _Trace) -> None:
        unfinished = self.at.unfinished | {trace.position: trace.sent}
        if trace.sent == len(trace.spans):
            del unfinished[trace.position]
        self.at = TraceProgress(until=max(self.at.until, trace.position), unfinished=unfinished)


def _explained(error: CollectorError, missing: str) -> TrialyardError:
    message = f"The evaluation is filed, but {missing}. {error}"
    if error.status is None or can_pass(error.status):
        return UndeliveredError(message, error.retry_after or 0)
    if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        return RefusedError("The evaluation is filed, but there is no OTLP route; set spans_url, or turn spans off")
    return RefusedError(message)
