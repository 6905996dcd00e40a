"""The transcripts of an imported trial, and what it used."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import IO

from trialyard.domain.attempts.record import MAX_LOG_BYTES
from trialyard.domain.attempts.usage import Tokens, Usage
from trialyard.domain.jobs.pins import PinnedAgent, PinnedModel
from trialyard.domain.jobs.prices import listed_price
from trialyard.domain.jobs.profiles import TranscriptFormat
from trialyard.formats.archives.tree import File
from trialyard.formats.imports.files import CLAUDE_LOG
from trialyard.formats.transcripts import Trajectory, read_transcript, to_chunks
from trialyard.formats.transcripts.fields import count, money, table
from trialyard.formats.transcripts.loose_json import Content, Object, spooled
from trialyard.formats.transcripts.own_atif import is_valid
from trialyard.formats.transcripts.spool import SpoolFullError


def from_claude_logs(
    files: Mapping[str, File], agent: PinnedAgent, model: PinnedModel | None
) -> Iterator[tuple[str, Trajectory]]:
    """With the stage's folder. Harbor's own conversion long counted a reply once for each of its lines."""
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
    """Return the file itself if it is valid, or else a mended copy in `spool`."""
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
