"""Builds the trace of one episode, from its rows in the database and then from its files."""

import hashlib
import re
from bisect import bisect
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import anyio
from openinference.semconv.trace import OpenInferenceSpanKindValues as Kind
from openinference.semconv.trace import SpanAttributes
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Link, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from trialyard.domain.attempts.record import TRANSCRIPT_FILE, StepName
from trialyard.domain.attempts.rewards import Rewards
from trialyard.domain.evaluations.episodes import STATE_FILE, Episode
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.jobs.pins import EvaluationPin
from trialyard.domain.values import plural
from trialyard.formats.imports.transcripts import from_atif
from trialyard.formats.outputs.state_file import WorldCall, read_state
from trialyard.formats.parsers.loose_json import as_text
from trialyard.store.evaluations.episodes import EpisodeFile
from trialyard.store.store import Store
from trialyard.tracing.span_tree import (
    OK,
    LogClock,
    SpanNode,
    SpanTime,
    TraceBudget,
    error_status,
    interpolate,
    to_spans,
)
from trialyard.tracing.step_spans import TracedRun, cover_steps, outline_episode
from trialyard.tracing.trace_files import RelayedCall, TraceFiles, read_relayed
from trialyard.tracing.transcript_spans import add_calls, instruction

_CALLS_FILE = "model_calls.jsonl"
# A count of 0 and a gate that failed are the same number, so only the name tells them apart.
_COUNT = re.compile(
    r"^n_|(^|_)(num|number|count|total)(_|$)"
    r"|(^|_)(errors|failures|failed|skipped|warnings|violations|retries|steps|turns|calls|tokens|cost|usd|sec|seconds|ms)$"
)


async def episode_spans(
    store: Store, evaluation: Evaluation, episode: Episode, *, session_of: str | None = None
) -> list[ReadableSpan]:
    """Return an episode's spans, which are the same and in the same order on every call.

    `session_of` replaces the evaluation's id in the session id.
    """
    sample = episode.sample
    root, runs = outline_episode(evaluation, episode)
    cover_steps(root)
    details = _FileDetails(evaluation.pin)
    # The attempt that counts comes first, in case the trace fills up.
    for attempt, of_attempt in groupby(sorted(runs, key=lambda run: -(run.attempt or 0)), lambda run: run.attempt):
        files = await store.episodes.files(episode, attempt)
        if not files and await store.episodes.have_expired(episode):
            root.notes.append("Left out the calls: the trial's files have expired.")
            break
        await details.add_attempt(list(of_attempt), files)
    if sample.info.attempts and not (episode.imported or (episode.trial and episode.trial.attempts)):
        root.notes.append("Left out the steps and calls: the job that ran the trial has been deleted.")
    inputs = {"task": sample.task, "rollout": sample.rollout, "agent": evaluation.pin.agent.name, **details.inputs}
    rewards = sample.rewards or {}
    result: dict[str, Any] = {
        "reward": sample.reward,
        "failing_gates": _failing_gates(rewards),
        "rewards": sample.rewards,
    }
    if sample.info.fault:
        result["fault"] = sample.info.fault.model_dump(mode="json", exclude_none=True)
    session = f"{session_of or evaluation.id}:{sample.task}:{sample.rollout}"

    def finish() -> list[ReadableSpan]:
        root.set_io("input", inputs)
        root.set_io("output", result | details.outputs)
        return to_spans(root, _trace_id(episode), session, _links(evaluation))

    return await anyio.to_thread.run_sync(finish)


class _FileDetails:
    """Adds spans from an episode's files, one file at a time, and gathers the root span's inputs and outputs."""

    def __init__(self, pin: EvaluationPin) -> None:
        self._model = pin.model
        self._read = partial(from_atif, agent=pin.agent, model=pin.model)
        self._budget = TraceBudget()
        self.inputs: dict[str, str] = {}
        self.outputs: dict[str, Any] = {}
        self._is_last_attempt = True

    async def add_attempt(self, runs: Sequence[TracedRun], files: Mapping[str, EpisodeFile]) -> None:
        # The relay's log runs through all stages, and is kept with the last.
        paths = [path for run in runs for path in (_CALLS_FILE, run.path(_CALLS_FILE)) if path in files]
        relayed = await TraceFiles(files, runs[0].node.notes).parse(paths[-1], read_relayed) if paths else None
        starts = sorted(run.node.start.time for run in runs)[1:]
        for number, run in enumerate(runs):
            own = [call for call in relayed or () if bisect(starts, call.end) == number]
            # In a regrade the agent's files are those of another trial, whose trace has the calls.
            if not run.step(StepName.RESTORE) or run.step(StepName.AGENT):
                await self._add_transcript(run, files, own)
            await self._add_state(run, files)
        self._is_last_attempt = False

    async def _add_transcript(
        self, run: TracedRun, files: Mapping[str, EpisodeFile], relayed: list[RelayedCall]
    ) -> None:
        notes: list[str] = []
        trajectory = await TraceFiles(files, notes).transcript(run.path(TRANSCRIPT_FILE), self._read)
        if not (trajectory or relayed or notes):
            return
        agent = run.agent()
        agent.notes += notes
        await anyio.to_thread.run_sync(add_calls, agent, trajectory, relayed, self._model, self._budget)
        if trajectory and (text := instruction(trajectory)):
            self.inputs.setdefault("instruction", text)

    async def _add_state(self, run: TracedRun, files: Mapping[str, EpisodeFile]) -> None:
        path, verify = run.path(STATE_FILE), run.step(StepName.VERIFY)
        notes = (verify or run.node).notes
        if (state := await TraceFiles(files, notes).parse(path, partial(read_state, path))) is None:
            return
        notes += state.notes
        if state.calls:
            await anyio.to_thread.run_sync(add_world_calls, run.agent(), state.calls, self._budget)
        if state.case:
            self.inputs.setdefault("case", state.case)
        if state.report is not None and verify:
            await anyio.to_thread.run_sync(verify.set_io, "output", {"report": state.report}, self._budget.limit)
        if state.report is not None and self._is_last_attempt:
            self.outputs["report"] = state.report


def _failing_gates(rewards: Rewards) -> list[str]:
    """Return the keys of the sub-rewards that are scores from 0 to 1, and fell short of 1."""
    short = [key for key, value in rewards.items() if key != "reward" and 0 <= value < 1 and len(rewards) > 1]
    return [key for key in short if not _COUNT.search(re.sub(r"\W", "_", key.lower())) or key.startswith("no_")]


def _trace_id(episode: Episode) -> int:
    recorded = episode.sample.info.trace_id or ""
    if re.fullmatch("[0-9a-fA-F]{32}", recorded) and int(recorded, 16):
        return int(recorded, 16)
    return int.from_bytes(hashlib.sha256(f"{episode.evaluation_id}/{episode.sample.position}".encode()).digest()[:16])


def _links(evaluation: Evaluation) -> list[Link]:
    if not evaluation.traceparent:
        return []
    carried = TraceContextTextMapPropagator().extract({"traceparent": evaluation.traceparent})
    context = get_current_span(carried).get_span_context()
    return [Link(context)] if context.is_valid else []


def add_world_calls(agent: SpanNode, calls: Sequence[WorldCall], budget: TraceBudget) -> None:
    """Add a TOOL span for each call in `state.json`. They are grouped, since the transcript may show them too."""
    kept = calls[: max(budget.calls, 0)]
    clock = LogClock(agent, [call.timestamp for call in kept])
    times = interpolate(agent.start, [clock.read(call.timestamp) for call in kept], agent.end)
    group = SpanNode("world", "audited calls", Kind.CHAIN, agent.start.as_inferred(), agent.end.as_inferred(), OK)
    for index, (call, time) in enumerate(zip(kept, times, strict=True)):
        group.calls.append(node := _world_call_span(index, call, time, budget.limit))
        budget.charge(node)
    if left_out := len(calls) - len(kept):
        group.notes.append(f"Left out the last {plural(left_out, 'call')}: the trace is full.")
    agent.calls.append(group)


def _world_call_span(index: int, call: WorldCall, time: SpanTime, limit: int) -> SpanNode:
    name = call.tool if call.seq is None else f"{call.seq:02d} {call.tool}"
    status = error_status(as_text(call.error)) if call.error else OK
    node = SpanNode(str(index), name, Kind.TOOL, time, time.as_inferred(), status)
    node.attributes = {
        SpanAttributes.TOOL_NAME: call.tool,
        "audit.seq": call.seq,
        "audit.args_hash": call.args_hash or None,
        "audit.result_hash": call.result_hash or None,
        "audit.at": as_text(call.timestamp) or None,
    }
    if call.arguments is not None or call.args_hash:
        node.set_io("input", {"args_hash": call.args_hash} if call.arguments is None else call.arguments, limit)
    if call.error:
        node.set_io("output", {"error": call.error}, limit)
    elif call.preview is not None or call.result_hash:
        node.set_io("output", {"result_hash": call.result_hash} if call.preview is None else call.preview, limit)
    return node
