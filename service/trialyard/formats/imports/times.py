"""A trial's recorded times. Older releases of Harbor wrote local time with no offset."""

import re
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from trialyard.domain.attempts.record import StepName
from trialyard.domain.evaluations.episodes import ImportedStep
from trialyard.formats.transcripts.fields import string, table
from trialyard.formats.transcripts.loose_json import Content, Object, pieces_of

_PHASES = {
    "environment_setup": StepName.START,
    "agent_setup": StepName.AGENT_SETUP,
    "agent_execution": StepName.AGENT,
    "verifier": StepName.VERIFY,
}
_STAMP = re.compile(rb'"timestamp": ?"([0-9T:.-]{19,32}(?:Z|[+-]\d\d:\d\d))"')
_ZONE_STEP = timedelta(minutes=15)
_WIDEST_ZONE = timedelta(hours=14)
# What a span can hold.
_YEARS = range(1971, 2500)


class RecordedTimes:
    def __init__(self, result: Object, transcript: Content) -> None:
        """A transcript has offsets, and begins when the agent does, which gives the zone away. Else it is UTC."""
        self._behind = timedelta()
        began = _parse(table(result, "agent_execution").get("started_at"))
        stamps = filter(None, map(_STAMP.search, pieces_of(transcript)))
        found = next(stamps, None) if began and began.tzinfo is None else None
        if began and found and (first := _parse(found[1].decode())):
            behind = round((first - began.replace(tzinfo=UTC)) / _ZONE_STEP) * _ZONE_STEP
            self._behind = behind if abs(behind) <= _WIDEST_ZONE else timedelta()

    def read(self, value: Any) -> datetime | None:
        time = _parse(value)
        return time and (time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC) + self._behind)

    def steps(self, result: Object, stage: str | None = None) -> list[ImportedStep]:
        steps = []
        for phase, name in _PHASES.items():
            timing = table(result, phase)
            if started := self.read(timing.get("started_at")):
                finished = max(self.read(timing.get("finished_at")) or started, started)
                steps.append(ImportedStep(name=name, stage=stage, started_at=started, finished_at=finished))
        return steps


def _parse(value: Any) -> datetime | None:
    with suppress(ValueError):
        if value and (time := datetime.fromisoformat(string(value))).year in _YEARS:
            return time
    return None
