"""Times for calls, from logs that record all of them, some, or none."""

from collections.abc import Iterable, Sequence
from datetime import timedelta
from itertools import pairwise
from typing import Any

from trialyard.formats.parsers.loose_json import as_datetime
from trialyard.tracing.span_tree import Moment, Node

_NO_TIME_AT_ALL = timedelta(milliseconds=20)


class CallTimes:
    """Reads a log's times. If none is within the step that wrote the log, they are moved into it or not believed."""

    def __init__(self, step: Node, logged: Iterable[Any]) -> None:
        times = [time for time in map(as_datetime, logged) if time]
        start, end = step.start.time, step.end.time
        self._shift: timedelta | None = timedelta()
        if times and not (step.start.inferred or step.end.inferred or any(start <= time <= end for time in times)):
            # Some converters stamp every step as they convert it, and a simulated world has its own calendar.
            length = max(times) - min(times)
            fits = _NO_TIME_AT_ALL < length <= end - start
            self._shift = start + (end - start - length) / 2 - min(times) if fits else None

    def read(self, logged: Any) -> Moment | None:
        if self._shift is None or not (time := as_datetime(logged)):
            return None
        return Moment(time + self._shift, inferred=bool(self._shift))


def fill(start: Moment, moments: Sequence[Moment | None], end: Moment) -> list[Moment]:
    """Those that are not known are spread evenly between their neighbours."""
    known = [(-1, start), *((index, each) for index, each in enumerate(moments) if each), (len(moments), end)]
    filled = []
    for (first, before), (last, after) in pairwise(known):
        gap = max(after.time - before.time, timedelta()) / (last - first)
        filled += [*(Moment(before.time + gap * number, inferred=True) for number in range(1, last - first)), after]
    return filled[:-1]
