"""Sends the traces of a forwarded evaluation to the Gateway host."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from http import HTTPStatus

from opentelemetry.sdk.trace import ReadableSpan
from pydantic import Field

from trialyard.deliveries.client import PermanentError, TransientError
from trialyard.deliveries.forwarding import bodies
from trialyard.deliveries.forwarding.host import is_transient
from trialyard.domain.errors import TrialyardError
from trialyard.domain.evaluations.episodes import Episode
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.values import Value, plural
from trialyard.store.store import Store
from trialyard.tracing.otlp import Collector, CollectorError
from trialyard.tracing.spans import episode_spans

_SPANS_AT_ONCE = 500
# This many rejections in a row mean that the host is at fault, not the traces.
_MAX_REJECTIONS = 12


class TraceProgress(Value):
    """Which of an evaluation's traces a host has received."""

    until: int = -1
    """The position of the last sample that has been tried."""
    unfinished: dict[int, int] = Field(default_factory=dict)
    """For each incomplete trace up to `until`, by position, how many of its spans have arrived."""


@dataclass
class _Trace:
    position: int
    spans: Sequence[ReadableSpan]
    sent: int


@dataclass
class TraceForwarder:
    """Sends an evaluation's traces in order, and then retries the incomplete ones. A rejected trace blocks no other."""

    store: Store
    collector: Collector
    evaluation: Evaluation
    host_id: str
    progress: TraceProgress
    save: Callable[[TraceProgress], Awaitable[None]]
    _rejections: list[CollectorError] = field(default_factory=list)
    _in_a_row: int = 0

    async def send(self) -> None:
        earlier = sorted(self.progress.unfinished)
        try:
            while traces := await self._next():
                await self._send(traces)
            for position in earlier:
                episodes = await self.store.episodes.at(self.evaluation.id, [position])
                await self._send([await self._build(episode) for episode in episodes])
        except CollectorError as error:
            raise _as_delivery_error(error, "not all its spans") from None
        if self._rejections:
            raise _as_delivery_error(self._rejections[0], f"not {plural(len(self._rejections), 'trace')} of it")

    async def _next(self) -> list[_Trace]:
        traces: list[_Trace] = []
        after, spans = self.progress.until, 0
        while not traces and (episodes := await self.store.episodes.after(self.evaluation.id, after, bodies.BATCH)):
            for episode in episodes:
                after = episode.sample.position
                if episode.sample.info.trace_id and spans < _SPANS_AT_ONCE:
                    traces.append(await self._build(episode))
                    spans += len(traces[-1].spans)
        return traces

    async def _build(self, episode: Episode) -> _Trace:
        forwarded = replace(episode, sample=bodies.as_forwarded(self.evaluation, episode.sample))
        spans = await episode_spans(self.store, self.evaluation, forwarded, session_of=self.host_id)
        # It has fewer than were sent if its files have expired since.
        position = episode.sample.position
        return _Trace(position, spans, min(self.progress.unfinished.get(position, 0), len(spans)))

    async def _send(self, traces: Sequence[_Trace]) -> None:
        try:
            await self.collector.send_traces(traces, self._on_progress)
        except CollectorError as error:
            if not error.is_rejection or self._in_a_row >= _MAX_REJECTIONS:
                raise
            left = [trace for trace in traces if trace.sent < len(trace.spans)]
            if len(left) > 1:
                await self._send(left[: len(left) // 2])
                return await self._send(left[len(left) // 2 :])
            # Saved only with the next success: saving resets the back-off, which a failing host must not do.
            self._record(left[0])
            self._rejections.append(error)
            self._in_a_row += 1

    async def _on_progress(self, advanced: list[_Trace]) -> None:
        for trace in advanced:
            self._record(trace)
        self._in_a_row = 0
        await self.save(self.progress)

    def _record(self, trace: _Trace) -> None:
        unfinished = self.progress.unfinished | {trace.position: trace.sent}
        if trace.sent == len(trace.spans):
            del unfinished[trace.position]
        self.progress = TraceProgress(until=max(self.progress.until, trace.position), unfinished=unfinished)


def _as_delivery_error(error: CollectorError, missing: str) -> TrialyardError:
    message = f"The evaluation is filed, but {missing}. {error}"
    if error.status is None or is_transient(error.status):
        return TransientError(message, error.retry_after or 0)
    if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
        return PermanentError("The evaluation is filed, but there is no OTLP route; set spans_url, or turn spans off")
    return PermanentError(message)
