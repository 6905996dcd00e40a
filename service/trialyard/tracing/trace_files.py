"""Reads the files that a trace is built from: transcripts, and the relay's log of model calls."""

import io
import posixpath
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import TypeVar

import anyio

from trialyard.domain.errors import NotFoundError
from trialyard.formats.parsers.json_stream import weight
from trialyard.formats.parsers.loose_json import as_datetime, count, money, parse, string, table
from trialyard.formats.transcripts import Trajectory
from trialyard.formats.transcripts.atif import StepMetrics, TrajectoryStep, steps_as_json
from trialyard.formats.transcripts.usage import token_metrics
from trialyard.settings import MIB
from trialyard.store.evaluations.episodes import EpisodeFile

_Parsed = TypeVar("_Parsed")
TranscriptParser = Callable[[bytes], Trajectory | None]

_MAX_BYTES = 32 * MIB
# Limits on the steps that are kept in memory. A trace is full long before either is reached.
_MAX_STEPS = 30_000
_MAX_WEIGHT = 96 * MIB
_MAX_LINKED = 50
_TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
_LONGEST_CALL = 86_400


class TraceFiles:
    """Reads an attempt's files within one memory limit. A broken or huge file adds to `notes` and raises nothing."""

    def __init__(self, files: Mapping[str, EpisodeFile], notes: list[str]) -> None:
        self._files = files
        self._notes = notes
        self._bytes_left = _MAX_BYTES
        self._steps_left, self._weight_left = _MAX_STEPS, _MAX_WEIGHT
        self._linked: set[str] = set()

    async def parse(self, path: str, parse: Callable[[bytes], _Parsed]) -> _Parsed | None:
        if (file := self._files.get(path)) is None:
            return None
        data = io.BytesIO()
        try:
            async for chunk in file.chunks():
                data.write(chunk[: self._bytes_left - data.tell()])
                if data.tell() >= self._bytes_left:
                    break
        except NotFoundError:
            self._notes.append(f"Skipped {path}: it is no longer in the blob store.")
            return None
        if file.stored.size > self._bytes_left:
            self._notes.append(f"Read only the first {self._bytes_left:,} of the {file.stored.size:,} bytes of {path}.")
        self._bytes_left -= data.tell()
        return await anyio.to_thread.run_sync(parse, data.getvalue())

    async def transcript(self, path: str, read: TranscriptParser) -> Trajectory | None:
        """Read a transcript, with the continuations and subagents that it keeps in other files."""
        self._linked.add(path)
        trajectory = await self.parse(path, read)
        if trajectory is None:
            if path in self._files:
                self._notes.append(f"No step could be read in {path}.")
            return None
        trajectory = await anyio.to_thread.run_sync(self._in_memory, trajectory)
        if self._is_full:
            self._notes.append(f"Read only as many steps of {path} as a trace can hold.")
        steps, subagents = trajectory.steps, list(trajectory.subagent_trajectories or ())
        embedded = {subagent.trajectory_id for subagent in subagents}
        refs = [ref for step in steps for result in step.results for ref in result.subagent_trajectory_ref or ()]
        for name in dict.fromkeys(ref.trajectory_path for ref in refs if ref.trajectory_id not in embedded):
            if subagent := await self._follow(path, name, read):
                subagents.append(subagent.model_copy(update={"trajectory_id": name}))
        if rest := await self._follow(path, trajectory.continued_trajectory_ref, read):
            steps, subagents = [*steps, *rest.steps], [*subagents, *(rest.subagent_trajectories or ())]
        return trajectory.model_copy(update={"steps": steps, "subagent_trajectories": subagents})

    @property
    def _is_full(self) -> bool:
        return self._steps_left <= 0 or self._weight_left <= 0

    def _in_memory(self, trajectory: Trajectory) -> Trajectory:
        """Load as many of a trajectory's steps into a list as the limits allow."""
        steps = []
        for data in steps_as_json(trajectory):
            if self._is_full:
                break
            steps.append(TrajectoryStep.model_validate_json(data))
            self._steps_left -= 1
            self._weight_left -= weight(data.decode())
        subagents = [self._in_memory(each) for each in trajectory.subagent_trajectories or () if not self._is_full]
        # No span shows these, and they can be large.
        agent = trajectory.agent.model_copy(update={"extra": None, "tool_definitions": None})
        unused = {"agent": agent, "extra": None, "final_metrics": None}
        return trajectory.model_copy(update=unused | {"steps": steps, "subagent_trajectories": subagents})

    async def _follow(self, origin: str, name: str | None, read: TranscriptParser) -> Trajectory | None:
        if not name:
            return None
        path = posixpath.normpath(posixpath.join(posixpath.dirname(origin), name.removeprefix("/logs/agent/")))
        if path in self._linked:
            return None
        if path not in self._files:
            self._notes.append(f"Skipped {name}, which {origin} refers to: there is no such file.")
        elif len(self._linked) > _MAX_LINKED:
            self._notes.append(f"Skipped {path}: a transcript may refer to {_MAX_LINKED} files.")
        else:
            return await self.transcript(path, read)
        return None


@dataclass(frozen=True, eq=False)
class RelayedCall:
    """One model call, as the relay logged it."""

    start: datetime
    end: datetime
    model: str
    status: int | None
    error: str
    metrics: StepMetrics | None


def read_relayed(data: bytes) -> list[RelayedCall]:
    """Parse `model_calls.jsonl`, leaving out the calls that the relay made itself."""
    calls = []
    for line in data.decode(errors="replace").split("\n"):
        call = table(parse(line))
        if (end := as_datetime(call.get("time"))) and not call.get("control"):
            start = end - timedelta(seconds=min(money(call.get("seconds")) or 0, _LONGEST_CALL))
            metrics = token_metrics(*map(table(call, "tokens").get, _TOKENS))
            metrics = metrics and metrics.model_copy(update={"cost_usd": money(call.get("cost_usd"))})
            model, status, error = string(call.get("model")), count(call.get("status")), string(call.get("error"))
            calls.append(RelayedCall(start, end, model, status, error, metrics))
    return calls


def match_replies(replies: Sequence[TrajectoryStep], calls: Sequence[RelayedCall]) -> dict[int, RelayedCall]:
    """Map the `id()` of each reply to its call: by prompt size, and the rest in order if their numbers are equal."""
    answered = [call for call in calls if not call.error]
    by_prompt: dict[int | None, deque[RelayedCall]] = defaultdict(deque)
    # An agent may keep the start of a reply whose stream broke, and its tokens must not count twice.
    for call in [*answered, *(call for call in calls if call.error)]:
        by_prompt[call.metrics.prompt_tokens if call.metrics else None].append(call)
    matched = {}
    for reply in replies:
        if reply.metrics and reply.metrics.prompt_tokens and (same := by_prompt[reply.metrics.prompt_tokens]):
            matched[id(reply)] = same.popleft()
    taken = set(matched.values())
    other_replies = [id(reply) for reply in replies if id(reply) not in matched]
    other_calls = [call for call in answered if call not in taken]
    return matched | dict(
        zip(other_replies, other_calls, strict=True) if len(other_replies) == len(other_calls) else ()
    )
