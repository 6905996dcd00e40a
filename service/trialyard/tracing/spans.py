"""An episode as one trace."""

import hashlib
import re
from bisect import bisect
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import anyio
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.trace import Link, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from trialyard.domain.attempts.record import TRANSCRIPT_FILE, StepName
from trialyard.domain.attempts.rewards import Rewards
from trialyard.domain.evaluations.episodes import STATE_FILE, Episode
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.jobs.pins import EvaluationPin
from trialyard.formats.imports.transcripts import from_atif
from trialyard.formats.outputs.state_file import read_state
from trialyard.store.evaluations.episodes import EpisodeFile
from trialyard.store.store import Store
from trialyard.tracing.model_calls import RelayedCall, read_relayed
from trialyard.tracing.span_tree import Allowance, to_spans
from trialyard.tracing.state_spans import add_world_calls
from trialyard.tracing.step_spans import SpanWork, enclose, outline
from trialyard.tracing.trace_files import TraceFiles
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
    """Always the same spans in the same order. `session_of` stands for the evaluation's id in the session's."""
    sample = episode.sample
    root, works = outline(evaluation, episode)
    enclose(root)
    details = _Details(evaluation.pin)
    # The attempt that counts comes first, in case the trace fills up.
    for attempt, of_attempt in groupby(sorted(works, key=lambda work: -(work.attempt or 0)), lambda work: work.attempt):
        files = await store.episodes.files(episode, attempt)
        if not files and await store.episodes.have_expired(episode):
            root.notes.append("Left out the calls: the trial's files have expired.")
            break
        await details.add_attempt(list(of_attempt), files)
    if sample.info.attempts and not (episode.imported or (episode.trial and episode.trial.attempts)):
        root.notes.append("Left out the steps and calls: the job that ran the trial has been deleted.")
    given = {"task": sample.task, "rollout": sample.rollout, "agent": evaluation.pin.agent.name, **details.given}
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
        root.show("input", given)
        root.show("output", result | details.reported)
        return to_spans(root, _trace_id(episode), session, _links(evaluation))

    return await anyio.to_thread.run_sync(finish)


class _Details:
    """Adds what an episode's files tell, one file at a time."""

    def __init__(self, pin: EvaluationPin) -> None:
        self._model = pin.model
        self._read = partial(from_atif, agent=pin.agent, model=pin.model)
        self._allowance = Allowance()
        self.given: dict[str, str] = {}
        self.reported: dict[str, Any] = {}
        self._is_last_attempt = True

    async def add_attempt(self, works: Sequence[SpanWork], files: Mapping[str, EpisodeFile]) -> None:
        # The relay's log runs through all stages, and is kept with the last.
        paths = [path for work in works for path in (_CALLS_FILE, work.path(_CALLS_FILE)) if path in files]
        relayed = await TraceFiles(files, works[0].node.notes).parse(paths[-1], read_relayed) if paths else None
        starts = sorted(work.node.start.time for work in works)[1:]
        for number, work in enumerate(works):
            own = [call for call in relayed or () if bisect(starts, call.end) == number]
            # In a regrade the agent's files are those of another trial, whose trace has the calls.
            if not work.step(StepName.RESTORE) or work.step(StepName.AGENT):
                await self._add_transcript(work, files, own)
            await self._add_state(work, files)
        self._is_last_attempt = False

    async def _add_transcript(
        self, work: SpanWork, files: Mapping[str, EpisodeFile], relayed: list[RelayedCall]
    ) -> None:
        notes: list[str] = []
        trajectory = await TraceFiles(files, notes).transcript(work.path(TRANSCRIPT_FILE), self._read)
        if not (trajectory or relayed or notes):
            return
        agent = work.agent()
        agent.notes += notes
        await anyio.to_thread.run_sync(add_calls, agent, trajectory, relayed, self._model, self._allowance)
        if trajectory and (said := instruction(trajectory)):
            self.given.setdefault("instruction", said)

    async def _add_state(self, work: SpanWork, files: Mapping[str, EpisodeFile]) -> None:
        path, verify = work.path(STATE_FILE), work.step(StepName.VERIFY)
        notes = (verify or work.node).notes
        if (state := await TraceFiles(files, notes).parse(path, partial(read_state, path))) is None:
            return
        notes += state.notes
        if state.calls:
            await anyio.to_thread.run_sync(add_world_calls, work.agent(), state.calls, self._allowance)
        if state.case:
            self.given.setdefault("case", state.case)
        if state.report is not None and verify:
            await anyio.to_thread.run_sync(verify.show, "output", {"report": state.report}, self._allowance.limit)
        if state.report is not None and self._is_last_attempt:
            self.reported["report"] = state.report


def _failing_gates(rewards: Rewards) -> list[str]:
    """The sub-rewards that are scores from 0 to 1, and fell short of 1."""
    short = [key for key, value in rewards.items() if key != "reward" and 0 <= value < 1 and len(rewards) > 1]
    return [key for key in short if not _COUNT.search(re.sub(r"\W", "_", key.lower())) or key.startswith("no_")]


def _trace_id(episode: Episode) -> int:
    given = episode.sample.info.trace_id or ""
    if re.fullmatch("[0-9a-fA-F]{32}", given) and int(given, 16):
        return int(given, 16)
    return int.from_bytes(hashlib.sha256(f"{episode.evaluation_id}/{episode.sample.position}".encode()).digest()[:16])


def _links(evaluation: Evaluation) -> list[Link]:
    if not evaluation.traceparent:
        return []
    carried = TraceContextTextMapPropagator().extract({"traceparent": evaluation.traceparent})
    context = get_current_span(carried).get_span_context()
    return [Link(context)] if context.is_valid else []
