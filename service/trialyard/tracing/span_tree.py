"""Spans while they are put together, the bounds of one trace, and how they become the SDK's."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from openinference.semconv.trace import OpenInferenceSpanKindValues as Kind
from openinference.semconv.trace import SpanAttributes
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import Link, SpanContext, Status, StatusCode, TraceFlags

from trialyard import __version__
from trialyard.domain.values import shorten, storable
from trialyard.tracing.span_values import VALUE_CHARACTERS, cut_json, cut_text, to_json

Attribute = str | int | float | bool | None

OK, UNSET = Status(StatusCode.OK), Status(StatusCode.UNSET)
EARLIEST, LATEST = datetime.fromtimestamp(0, UTC), datetime(2200, 1, 1, tzinfo=UTC)
MAX_CALLS = 10_000

_CUT = "trialyard.cut"
_TRACE_CHARACTERS = 24_000_000
_SHORT_VALUE = 200
_LABEL = 1000
_NAME = 200
_MAX_NOTES = 20
_MAX_INTEGER = 2**63 - 1
_MESSAGES = (SpanAttributes.LLM_INPUT_MESSAGES, SpanAttributes.LLM_OUTPUT_MESSAGES)
_VALUES = (SpanAttributes.INPUT_VALUE, SpanAttributes.OUTPUT_VALUE, *_MESSAGES)
_SCOPE = InstrumentationScope("trialyard", __version__)


@dataclass(frozen=True)
class Moment:
    time: datetime
    inferred: bool = False

    def assumed(self) -> "Moment":
        """The same time, for something that the log does not time."""
        return Moment(self.time, inferred=True)


@dataclass
class Node:
    key: str
    """Unique among its siblings. Its id is made of this and of its ancestors' keys."""
    name: str
    kind: Kind
    start: Moment
    end: Moment
    status: Status = UNSET
    attributes: dict[str, Attribute] = field(default_factory=dict)
    steps: list["Node"] = field(default_factory=list)
    """The children that Postgres knows of."""
    calls: list["Node"] = field(default_factory=list)
    """The children that come from files."""
    events: list[Event] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def put(self, key: str, value: Any, limit: int = VALUE_CHARACTERS) -> None:
        """Text as it is, and anything else as JSON."""
        text = value if isinstance(value, str) else to_json(value)
        if len(text) > limit:
            text = cut_text(value, limit) if isinstance(value, str) else cut_json(value, limit)
            self.mark_cut()
        self.attributes[key] = text

    def mark_cut(self) -> None:
        self.attributes[_CUT] = True

    def show(self, side: str, value: Any, limit: int = VALUE_CHARACTERS) -> None:
        """`side` is `input` or `output`."""
        self.put(f"{side}.value", value, limit)
        self.attributes[f"{side}.mime_type"] = "text/plain" if isinstance(value, str) else "application/json"

    def add_event(self, name: str, time: datetime, message: str, limit: int) -> None:
        self.events.append(Event(name, {"message": storable(cut_text(message, limit))}, _nanoseconds(time)))


class Allowance:
    """What is left of the calls and the text that one trace may have."""

    def __init__(self) -> None:
        self.calls = MAX_CALLS
        self._characters = _TRACE_CHARACTERS

    @property
    def limit(self) -> int:
        """For one value."""
        return VALUE_CHARACTERS if self._characters > 0 else _SHORT_VALUE

    def charge(self, node: Node, calls: int = 1) -> None:
        self.calls -= calls
        self._characters -= _characters(node.attributes)


def failure(message: str) -> Status:
    return Status(StatusCode.ERROR, storable(cut_text(message, _LABEL)))


def to_spans(root: Node, trace_id: int, session: str, links: Sequence[Link]) -> list[ReadableSpan]:
    """Parents come before their children, and calls last: if files expire, the other spans keep their places."""
    shared = {SpanAttributes.SESSION_ID: session, "langfuse.session.id": session}

    def add(node: Node, parent: SpanContext | None, into: list[ReadableSpan]) -> None:
        path = f"{trace_id}/{parent.span_id if parent else ''}/{node.key}"
        span_id = int.from_bytes(hashlib.sha256(path.encode()).digest()[:8])
        context = SpanContext(trace_id, span_id, is_remote=False, trace_flags=TraceFlags(TraceFlags.SAMPLED))
        start = _nanoseconds(node.start.time)
        into.append(
            ReadableSpan(
                storable(shorten(node.name, _NAME)),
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


def weight(span: ReadableSpan) -> int:
    """About its size in bytes."""
    return 200 + _characters(span.attributes or {}) + sum(_characters(each.attributes or {}) for each in span.events)


def smaller(span: ReadableSpan, limit: int) -> ReadableSpan:
    """With values of at most `limit` characters and no events. At 0 it has no messages either."""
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
        attributes | {_CUT: True},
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


def _attributes(node: Node) -> dict[str, str | int | float | bool]:
    inferred = [name for name, moment in (("start", node.start), ("end", node.end)) if moment.inferred]
    notes = [shorten(note, _LABEL) for note in node.notes[:_MAX_NOTES]]
    if len(node.notes) > _MAX_NOTES:
        notes.append(f"[… {len(node.notes) - _MAX_NOTES:,} notes cut …]")
    found: dict[str, str | int | float | bool] = {SpanAttributes.OPENINFERENCE_SPAN_KIND: node.kind.value}
    for key, value in node.attributes.items():
        if isinstance(value, str):
            found[key] = storable(value if key.startswith(_VALUES) else cut_text(value, _LABEL))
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
    """OTEL_SERVICE_NAME and OTEL_RESOURCE_ATTRIBUTES win."""
    detected = Resource.create()
    named = not str(detected.attributes[SERVICE_NAME]).startswith("unknown_service")
    return detected if named else detected.merge(Resource({SERVICE_NAME: "trialyard"}))
