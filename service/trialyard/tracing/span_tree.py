"""A trace as a tree of unfinished spans, the limits on its size, and its conversion to OpenTelemetry spans."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from itertools import islice, pairwise
from typing import Any

from openinference.semconv.trace import OpenInferenceSpanKindValues as Kind
from openinference.semconv.trace import SpanAttributes
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags

from trialyard import __version__
from trialyard.domain.values import shorten, storable
from trialyard.formats.parsers.loose_json import as_datetime

Attribute = str | int | float | bool | None

OK, UNSET = Status(StatusCode.OK), Status(StatusCode.UNSET)
EARLIEST, LATEST = datetime.fromtimestamp(0, UTC), datetime(2200, 1, 1, tzinfo=UTC)
MAX_CALLS = 10_000

_CUT_ATTRIBUTE = "trialyard.cut"
_TRACE_CHARACTERS = 24_000_000
_SHORT_VALUE = 200
_LABEL_CHARACTERS = 1000
_NAME_CHARACTERS = 200
_MAX_NOTES = 20
_MAX_INTEGER = 2**63 - 1
_MESSAGES = (SpanAttributes.LLM_INPUT_MESSAGES, SpanAttributes.LLM_OUTPUT_MESSAGES)
_VALUES = (SpanAttributes.INPUT_VALUE, SpanAttributes.OUTPUT_VALUE, *_MESSAGES)
_SCOPE = InstrumentationScope("trialyard", __version__)
_SHORTEST_REAL_LOG = timedelta(milliseconds=20)
VALUE_CHARACTERS = 16_000
_MARK_CHARACTERS = 40
_SHORTEST_STRING = 64


@dataclass(frozen=True)
class SpanTime:
    """The start or end of a span, and whether it was inferred because no log recorded it."""

    time: datetime
    inferred: bool = False

    def as_inferred(self) -> "SpanTime":
        return SpanTime(self.time, inferred=True)


@dataclass
class SpanNode:
    """A span that is still being built, with its children."""

    key: str
    """Unique among its siblings. The span's id is a hash of this and of its ancestors' keys."""
    name: str
    kind: Kind
    start: SpanTime
    end: SpanTime
    status: Status = UNSET
    attributes: dict[str, Attribute] = field(default_factory=dict)
    steps: list["SpanNode"] = field(default_factory=list)
    """Children that come from the database: attempts, stages and steps."""
    calls: list["SpanNode"] = field(default_factory=list)
    """Children that come from the trial's files: model calls and tool calls."""
    events: list[Event] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def set_text(self, key: str, value: Any, limit: int = VALUE_CHARACTERS) -> None:
        """Set an attribute to a string, or to any other value as JSON, cut to `limit` characters."""
        text = value if isinstance(value, str) else to_json(value)
        if len(text) > limit:
            text = cut_text(value, limit) if isinstance(value, str) else cut_json(value, limit)
            self.mark_cut()
        self.attributes[key] = text

    def mark_cut(self) -> None:
        self.attributes[_CUT_ATTRIBUTE] = True

    def set_io(self, side: str, value: Any, limit: int = VALUE_CHARACTERS) -> None:
        """Set the span's `input` or `output`, with its media type."""
        self.set_text(f"{side}.value", value, limit)
        self.attributes[f"{side}.mime_type"] = "text/plain" if isinstance(value, str) else "application/json"

    def add_event(self, name: str, time: datetime, message: str, limit: int) -> None:
        self.events.append(Event(name, {"message": storable(cut_text(message, limit))}, _nanoseconds(time)))


class TraceBudget:
    """Counts down the calls and characters that one trace may still have."""

    def __init__(self) -> None:
        self.calls = MAX_CALLS
        self._characters = _TRACE_CHARACTERS

    @property
    def limit(self) -> int:
        """The most characters that the next value may have."""
        return VALUE_CHARACTERS if self._characters > 0 else _SHORT_VALUE

    def charge(self, node: SpanNode, calls: int = 1) -> None:
        self.calls -= calls
        self._characters -= _characters(node.attributes)


def error_status(message: str) -> Status:
    return Status(StatusCode.ERROR, storable(cut_text(message, _LABEL_CHARACTERS)))


def to_spans(root: SpanNode, trace_id: int, session: str, links: Sequence[Link]) -> list[ReadableSpan]:
    """Flatten a tree into spans, parents before children.

    Calls come last, so that the other spans keep their positions if the files expire while a trace is half sent.
    """
    shared = {SpanAttributes.SESSION_ID: session, "langfuse.session.id": session}

    def add(node: SpanNode, parent: SpanContext | None, into: list[ReadableSpan]) -> None:
        path = f"{trace_id}/{parent.span_id if parent else ''}/{node.key}"
        span_id = int.from_bytes(hashlib.sha256(path.encode()).digest()[:8])
        context = SpanContext(trace_id, span_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))
        start = _nanoseconds(node.start.time)
        into.append(
            ReadableSpan(
                storable(shorten(node.name, _NAME_CHARACTERS)),
                context,
                parent,
                _resource(),
                shared | _attributes(node),
                node.events,
                () if parent else links,
                status=node.status,
                start_time=start,
                end_time=max(start, _nanoseconds(node.end.time)),
                instrumentation_scope=_SCOPE,
            )
        )
        for child in node.steps:
            add(child, context, into)
        for child in node.calls:
            add(child, context, calls)

    steps: list[ReadableSpan] = []
    calls: list[ReadableSpan] = []
    add(root, None, steps)
    return steps + calls


def estimated_size(span: ReadableSpan) -> int:
    """Return roughly how many bytes a span takes in a request."""
    return 200 + _characters(span.attributes or {}) + sum(_characters(each.attributes or {}) for each in span.events)


def shrink_span(span: ReadableSpan, limit: int) -> ReadableSpan:
    """Copy a span without its events, and with values cut to `limit` characters. At 0, drop its messages too."""
    attributes = {
        key: _cut_again(value, limit) if isinstance(value, str) and key.startswith(_VALUES) else value
        for key, value in (span.attributes or {}).items()
        if limit or not key.startswith(_MESSAGES)
    }
    return ReadableSpan(
        span.name,
        span.context,
        span.parent,
        span.resource,
        attributes | {_CUT_ATTRIBUTE: True},
        links=span.links,
        status=span.status,
        start_time=span.start_time,
        end_time=span.end_time,
        instrumentation_scope=span.instrumentation_scope,
    )


def _cut_again(text: str, limit: int) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict | list):
            return cut_json(value, limit)
    return cut_text(text, limit)


def _attributes(node: SpanNode) -> dict[str, str | int | float | bool]:
    inferred = [name for name, time in (("start", node.start), ("end", node.end)) if time.inferred]
    notes = [shorten(note, _LABEL_CHARACTERS) for note in node.notes[:_MAX_NOTES]]
    if len(node.notes) > _MAX_NOTES:
        notes.append(f"[… {len(node.notes) - _MAX_NOTES:,} notes cut …]")
    found: dict[str, str | int | float | bool] = {SpanAttributes.OPENINFERENCE_SPAN_KIND: node.kind.value}
    for key, value in node.attributes.items():
        if isinstance(value, str):
            found[key] = storable(value if key.startswith(_VALUES) else cut_text(value, _LABEL_CHARACTERS))
        elif value is not None:
            found[key] = float(value) if isinstance(value, int) and abs(value) > _MAX_INTEGER else value
    if inferred:
        found["trialyard.inferred_times"] = " and ".join(inferred)
    if notes:
        found["trialyard.notes"] = storable("\n".join(notes))
    return found


def _characters(attributes: Mapping[str, object]) -> int:
    return sum(len(key) + 12 + (len(value) if isinstance(value, str) else 0) for key, value in attributes.items())


def _nanoseconds(time: datetime) -> int:
    return (min(max(time, EARLIEST), LATEST) - EARLIEST) // timedelta(microseconds=1) * 1000


@cache
def _resource() -> Resource:
    """Describe this service. OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES override the defaults."""
    detected = Resource.create()
    named = not str(detected.attributes[SERVICE_NAME]).startswith("unknown_service")
    return detected if named else detected.merge(Resource({SERVICE_NAME: "trialyard"}))


class LogClock:
    """Reads a log's timestamps. If none falls within the step that wrote the log, it shifts or ignores them all."""

    def __init__(self, step: SpanNode, logged: Iterable[Any]) -> None:
        times = [time for time in map(as_datetime, logged) if time]
        start, end = step.start.time, step.end.time
        self._shift: timedelta | None = timedelta()
        if times and not (step.start.inferred or step.end.inferred or any(start <= time <= end for time in times)):
            # Some converters stamp every step as they convert it, and a simulated world has its own calendar.
            length = max(times) - min(times)
            fits = _SHORTEST_REAL_LOG < length <= end - start
            self._shift = start + (end - start - length) / 2 - min(times) if fits else None

    def read(self, logged: Any) -> SpanTime | None:
        if self._shift is None or not (time := as_datetime(logged)):
            return None
        return SpanTime(time + self._shift, inferred=bool(self._shift))


def interpolate(start: SpanTime, times: Sequence[SpanTime | None], end: SpanTime) -> list[SpanTime]:
    """Replace each missing time with one that is spaced evenly between its known neighbours."""
    known = [(-1, start), *((index, each) for index, each in enumerate(times) if each), (len(times), end)]
    filled = []
    for (first, before), (last, after) in pairwise(known):
        gap = max(after.time - before.time, timedelta()) / (last - first)
        filled += [*(SpanTime(before.time + gap * number, inferred=True) for number in range(1, last - first)), after]
    return filled[:-1]


def cut_text(text: str, limit: int) -> str:
    """Cut out the middle of a long text, and say how much went. The end stays, as a command's result comes last."""
    if len(text) <= max(limit, _MARK_CHARACTERS):
        return text
    kept = max(limit - _MARK_CHARACTERS, 0)
    head, tail = text[: kept - kept // 3], text[len(text) - kept // 3 :]
    return f"{head}[… {len(text) - kept:,} characters cut …]{tail}"


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def cut_json(value: Any, limit: int) -> str:
    """Return a value as valid JSON of about `limit` characters, cutting long strings and long collections."""
    text = whole = to_json(value)
    characters = items = limit * 9 // 10
    while len(text) > limit and items:
        text = to_json(_clipped(value, characters, items))
        characters, items = max(characters // 2, _SHORTEST_STRING), items // 2
    return text if len(text) <= limit else to_json({"…": f"[… {len(whole):,} characters cut …]"})


def _clipped(value: Any, characters: int, items: int) -> Any:
    if isinstance(value, str):
        return cut_text(value, characters)
    if isinstance(value, list):
        kept = [_clipped(item, characters, items) for item in value[:items]]
        return kept if len(value) <= items else [*kept, f"[… {len(value) - items:,} items cut …]"]
    if isinstance(value, dict):
        fields = {
            cut_text(key, characters): _clipped(item, characters, items) for key, item in islice(value.items(), items)
        }
        return fields if len(value) <= len(fields) else fields | {"…": f"[… {len(value) - len(fields):,} keys cut …]"}
    return value
