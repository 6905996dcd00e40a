"""The transcripts, token usage and times of an imported trial."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import IO, Any

from trialyard.domain.attempts.record import MAX_LOG_BYTES, StepName
from trialyard.domain.attempts.usage import Tokens, Usage
from trialyard.domain.evaluations.episodes import ImportedStep
from trialyard.domain.jobs.pins import PinnedAgent, PinnedModel
from trialyard.domain.jobs.prices import listed_price
from trialyard.domain.jobs.profiles import TranscriptFormat
from trialyard.formats.archives.tree import File
from trialyard.formats.imports.files import CLAUDE_LOG
from trialyard.formats.parsers.loose_json import Content, Object, count, money, pieces_of, spooled, string, table
from trialyard.formats.parsers.spool import SpoolFullError
from trialyard.formats.transcripts import Trajectory, read_transcript, to_chunks
from trialyard.formats.transcripts.own_atif import is_valid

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


def from_claude_logs(
    files: Mapping[str, File], agent: PinnedAgent, model: PinnedModel | None
) -> Iterator[tuple[str, Trajectory]]:
    """Yield each stage's folder and trajectory. Harbor's own conversion long counted a reply once for each line."""
    stages: defaultdict[str, dict[str, File]] = defaultdict(dict)
    for path, file in files.items():
        if found := CLAUDE_LOG.fullmatch(path):
            stages[found["stage"]][path] = file
    for stage, logs in stages.items():
        if sum(file.size for file in logs.values()) <= MAX_LOG_BYTES:
            read = {path.removeprefix(f"{stage}agent/"): file for path, file in logs.items()}
            if trajectory := _read("claude-code", read, agent, model):
                yield stage, trajectory


def from_atif(content: Content, agent: PinnedAgent, model: PinnedModel | None) -> Trajectory | None:
    return _read("atif", {"trajectory.json": content}, agent, model)


def as_valid_atif(file: File, agent: PinnedAgent, model: PinnedModel | None, spool: IO[bytes]) -> File | None:
    """Return the file itself if it is valid, or else a repaired copy in `spool`."""
    if is_valid(file):
        return file
    trajectory = from_atif(file, agent, model)
    return spooled(to_chunks(trajectory), spool) if trajectory else None


def _read(
    kind: TranscriptFormat, files: Mapping[str, Content], agent: PinnedAgent, model: PinnedModel | None
) -> Trajectory | None:
    name, price = model.name if model else None, listed_price(model)
    with suppress(SpoolFullError):
        return read_transcript(
            kind, files, agent=agent.name, version=agent.version, model=name, instruction="", price=price
        )
    return None


def recorded_usage(result: Object) -> Usage | None:
    stated = table(result, "agent_result")
    taken, cached, given = (count(stated.get(f"n_{kind}_tokens")) for kind in ("input", "cache", "output"))
    tokens = None
    if taken or given:
        tokens = Tokens(input_tokens=taken or 0, cached_tokens=cached or 0, output_tokens=given or 0)
    cost = money(stated.get("cost_usd"))
    return Usage(source="transcript", tokens=tokens, cost_usd=cost) if tokens or cost else None


class RecordedTimes:
    """Reads a trial's times as UTC. Older releases of Harbor wrote local time with no offset."""

    def __init__(self, result: Object, transcript: Content) -> None:
        # A transcript's times have offsets and begin with the agent, which gives the zone. Without one, assume UTC.
        self._behind = timedelta()
        began = _parse_time(table(result, "agent_execution").get("started_at"))
        stamps = filter(None, map(_STAMP.search, pieces_of(transcript)))
        found = next(stamps, None) if began and began.tzinfo is None else None
        if began and found and (first := _parse_time(found[1].decode())):
            behind = round((first - began.replace(tzinfo=UTC)) / _ZONE_STEP) * _ZONE_STEP
            self._behind = behind if abs(behind) <= _WIDEST_ZONE else timedelta()

    def read(self, value: Any) -> datetime | None:
        time = _parse_time(value)
        return time and (time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC) + self._behind)

    def steps(self, result: Object, stage: str | None = None) -> list[ImportedStep]:
        steps = []
        for phase, name in _PHASES.items():
            timing = table(result, phase)
            if started := self.read(timing.get("started_at")):
                finished = max(self.read(timing.get("finished_at")) or started, started)
                steps.append(ImportedStep(name=name, stage=stage, started_at=started, finished_at=finished))
        return steps


def _parse_time(value: Any) -> datetime | None:
    with suppress(ValueError):
        if value and (time := datetime.fromisoformat(string(value))).year in _YEARS:
            return time
    return None
