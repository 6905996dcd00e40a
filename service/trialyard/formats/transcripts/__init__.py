"""Agents' own logs as ATIF trajectories, and what can be counted in them."""

from collections.abc import Callable, Mapping

from trialyard.domain.attempts.usage import Price
from trialyard.domain.jobs.profiles import TranscriptFormat
from trialyard.domain.values import storable
from trialyard.formats.parsers.loose_json import Content
from trialyard.formats.parsers.spool import Spool
from trialyard.formats.transcripts import claude_code, codex, goose, mini_swe_agent, own_atif
from trialyard.formats.transcripts.atif import Trajectory, TrajectoryAgent, to_chunks
from trialyard.formats.transcripts.builder import AgentRun
from trialyard.formats.transcripts.usage import claimed_usage, summarize

__all__ = ["Trajectory", "claimed_usage", "read_transcript", "summarize", "to_chunks"]
_READERS: dict[TranscriptFormat, Callable[[Mapping[str, Content], AgentRun], Trajectory | None]] = {
    "atif": own_atif.read,
    "claude-code": claude_code.read,
    "codex": codex.read,
    "goose": goose.read,
    "mini-swe-agent": mini_swe_agent.read,
}


def read_transcript(
    kind: TranscriptFormat,
    files: Mapping[str, Content],
    *,
    agent: str,
    version: str,
    model: str | None,
    instruction: str,
    price: Price,
    checkpoint: Callable[[], object] = lambda: None,
) -> Trajectory | None:
    """Return what can be read of `files`, whatever they hold, or None if none is a log of this kind.

    `files` is keyed by the path under /logs/agent. `price` is given model names as the log has them. This takes CPU
    time in proportion to their size, so call it off the event loop. `checkpoint` is called often, also while the steps
    are read later, and may raise to end the work. Raises SpoolFullError.
    """
    known = TrajectoryAgent(name=storable(agent), version=storable(version), model_name=model and storable(model))
    return _READERS[kind](files, AgentRun(known, storable(instruction), price, Spool(checkpoint)))
