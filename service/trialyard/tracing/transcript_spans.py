"""Turns a transcript into OpenInference spans: LLM for a model call, TOOL for a tool call, AGENT for a subagent."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from openinference.semconv.trace import MessageAttributes, SpanAttributes, ToolCallAttributes
from openinference.semconv.trace import OpenInferenceSpanKindValues as Kind

from trialyard.domain.jobs.pins import PinnedModel
from trialyard.domain.values import plural
from trialyard.formats.parsers.loose_json import count, table
from trialyard.formats.transcripts.atif import (
    LOGGED_AT,
    ContentPart,
    Extensible,
    Result,
    StepMetrics,
    ToolCall,
    Trajectory,
    TrajectoryStep,
)
from trialyard.formats.transcripts.usage import cache_writes
from trialyard.tracing.span_tree import OK, UNSET, LogClock, SpanNode, SpanTime, TraceBudget, error_status, interpolate
from trialyard.tracing.trace_files import RelayedCall, match_replies

_MAX_EVENTS = 10
_MAX_LISTED = 40
# A span's messages together may be as long as this many values.
_VALUES_PER_SPAN = 4


@dataclass(frozen=True)
class _Message:
    role: str
    content: str
    call_id: str | None = None
    name: str | None = None


@dataclass(frozen=True)
class _TimedStep:
    step: TrajectoryStep
    start: SpanTime
    replied: SpanTime
    end: SpanTime
    """When its last tool result arrived."""


def instruction(trajectory: Trajectory) -> str:
    """Return the last user message before the model's first reply. Some agents put messages of their own before it."""
    text = ""
    for step in trajectory.steps:
        if table(step.extra).get("is_sidechain"):
            continue
        if step.source == "agent":
            break
        text = content_text(step.message) if step.source == "user" else text
    return text


def add_calls(
    agent: SpanNode,
    trajectory: Trajectory | None,
    relayed: Sequence[RelayedCall],
    model: PinnedModel | None,
    budget: TraceBudget,
) -> None:
    """Add a span under `agent` for each model call and tool call.

    The relay's times, tokens and cost override the transcript's. A relayed call that left no reply gets a span too.
    """
    steps = list(trajectory.all_steps()) if trajectory else []
    matched = match_replies([step for step in steps if step.model_calls], relayed)
    taken = set(matched.values())
    others = [call for call in relayed if call not in taken]
    clock = LogClock(agent, (step.timestamp for step in steps))
    # A reply with no match may be one of the other calls, whose tokens would then be counted twice.
    builder = _CallSpanBuilder(clock, matched, model, budget, trust_usage=all(call.error for call in others))
    if trajectory:
        builder.add_conversation(agent, trajectory)
    for index, call in enumerate(others):
        if builder.has_room():
            node = SpanNode(f"relayed/{index}", "", Kind.LLM, SpanTime(call.start), SpanTime(call.end))
            builder.add_relayed(node, call)
            builder.add_call(agent, node)
    if builder.left_out:
        agent.notes.append(f"Left out the last {plural(builder.left_out, 'call')}: the trace is full.")


class _CallSpanBuilder:
    def __init__(
        self,
        clock: LogClock,
        matched: Mapping[int, RelayedCall],
        model: PinnedModel | None,
        budget: TraceBudget,
        *,
        trust_usage: bool,
    ) -> None:
        self._clock = clock
        self._matched = matched
        self._model = model
        self._budget = budget
        self._trust_usage = trust_usage
        self.left_out = 0

    def has_room(self) -> bool:
        self.left_out += self._budget.calls <= 0
        return self._budget.calls > 0

    def add_call(self, parent: SpanNode, node: SpanNode) -> None:
        parent.calls.append(node)
        self._budget.charge(node)

    def add_conversation(self, agent: SpanNode, trajectory: Trajectory) -> None:
        subagents = {each.trajectory_id: each for each in trajectory.subagent_trajectories or ()}
        new_messages: list[_Message] = []
        trailing: list[_TimedStep] = []
        for number, timed in enumerate(self._timeline(agent, trajectory)):
            step = timed.step
            if step.model_calls:
                if self.has_room():
                    self.add_call(agent, self._llm_span(str(number), timed, new_messages, trajectory))
                new_messages, trailing = [], []
            elif text := content_text(step.message):
                new_messages.append(_Message("assistant" if step.source == "agent" else step.source, text))
                trailing.append(timed)
            answers = _results_by_call(step)
            for index, call in enumerate(step.calls):
                results = answers.pop(call.tool_call_id, [])
                if self.has_room():
                    self.add_call(agent, tool := self._tool_span(f"{number}/{index}", timed, call, results))
                    for key in _subagent_keys(results):
                        if key in subagents:
                            self._add_subagent(tool, subagents.pop(key))
                new_messages += [
                    _Message("tool", content_text(each.content), call.tool_call_id, call.function_name)
                    for each in results
                ]
            new_messages += [
                _Message("tool", content_text(each.content))
                for left in answers.values()
                for each in left
                if each.content
            ]
        for subagent in subagents.values():
            self._add_subagent(agent, subagent)
        self._summarize(agent, trajectory, trailing)

    def add_relayed(self, node: SpanNode, call: RelayedCall) -> None:
        _set_model(node, call.model, self._model)
        node.status = error_status(call.error) if call.error else OK
        node.attributes["http.response.status_code"] = call.status
        if call.metrics:
            _add_usage(node, call.metrics)

    def _summarize(self, agent: SpanNode, trajectory: Trajectory, trailing: Sequence[_TimedStep]) -> None:
        """Set the agent span's input and output. Messages after the last model call, such as errors, become events."""
        limit = self._budget.limit
        if given := instruction(trajectory):
            agent.set_io("input", given, limit)
        texts = (content_text(step.message) for step in reversed(trajectory.steps) if step.source == "agent")
        if answer := next(filter(None, texts), ""):
            agent.set_io("output", answer, limit)
        for timed in trailing[-_MAX_EVENTS:]:
            agent.add_event(f"{timed.step.source} message", timed.replied.time, content_text(timed.step.message), limit)
        if len(trailing) > _MAX_EVENTS:
            agent.mark_cut()
        if trajectory.notes:
            agent.notes.append(trajectory.notes)

    def _add_subagent(self, parent: SpanNode, trajectory: Trajectory) -> None:
        key = trajectory.trajectory_id
        node = SpanNode(f"subagent/{key}", f"subagent {key}", Kind.AGENT, parent.start, parent.end, OK)
        timeline = self._timeline(node, trajectory)
        if timeline:
            node.start, node.end = timeline[0].start, timeline[-1].end
        if has_room := self._budget.calls > 0:
            self._budget.calls -= 1
            parent.calls.append(node)
        self.add_conversation(node, trajectory)
        if has_room:
            self._budget.charge(node, calls=0)

    def _timeline(self, agent: SpanNode, trajectory: Trajectory) -> list[_TimedStep]:
        steps = [step for step in trajectory.steps if not step.is_copied_context]
        logged = [self._step_times(step) for step in steps]
        filled = iter(interpolate(agent.start, [time for times in logged for time in times], agent.end))
        timeline, before = [], agent.start.as_inferred()
        for step, known in zip(steps, logged, strict=True):
            times = [next(filled) for _ in known] or [before]
            relayed = self._matched.get(id(step))
            # No transcript records when a request was sent, so assume that it followed the previous step at once.
            start = SpanTime(relayed.start) if relayed else before if step.model_calls else times[0]
            start = SpanTime(min(start.time, times[0].time), start.inferred)
            timeline.append(_TimedStep(step, start, times[0], times[-1]))
            before = times[-1].as_inferred()
        return timeline

    def _step_times(self, step: TrajectoryStep) -> list[SpanTime | None]:
        """Return when a step's message was sent and, if it called tools, when the last of them answered."""
        relayed = self._matched.get(id(step))
        sent = SpanTime(relayed.end) if relayed else self._logged(step) or self._clock.read(step.timestamp)
        if step.calls:
            answered = filter(None, map(self._logged, step.results))
            return [sent, max(answered, key=lambda time: time.time, default=None)]
        return [sent] if sent or step.model_calls else []

    def _logged(self, part: Extensible) -> SpanTime | None:
        return self._clock.read(table(part.extra).get(LOGGED_AT))

    def _llm_span(
        self, key: str, timed: _TimedStep, new_messages: Sequence[_Message], trajectory: Trajectory
    ) -> SpanNode:
        step, limit = timed.step, self._budget.limit
        node = SpanNode(key, "", Kind.LLM, timed.start, timed.replied, OK)
        relayed = self._matched.get(id(step))
        if step.metrics and (relayed or self._trust_usage):
            _add_usage(node, step.metrics)
        if relayed:
            self.add_relayed(node, relayed)
        _set_model(node, step.model_name or (relayed and relayed.model) or trajectory.agent.model_name, self._model)
        node.attributes["trialyard.transcript.step"] = step.step_id
        node.attributes["trialyard.model_calls"] = step.model_calls if step.model_calls > 1 else None
        _add_input(node, new_messages, limit)
        _add_output(node, step, limit)
        return node

    def _tool_span(self, key: str, timed: _TimedStep, call: ToolCall, results: Sequence[Result]) -> SpanNode:
        start = self._logged(call) or timed.replied.as_inferred()
        end = (self._logged(results[-1]) if results else None) or timed.end.as_inferred()
        node = SpanNode(key, call.function_name, Kind.TOOL, start, end, OK if results else UNSET)
        node.attributes = {SpanAttributes.TOOL_NAME: call.function_name, SpanAttributes.TOOL_ID: call.tool_call_id}
        node.set_io("input", call.arguments, self._budget.limit)
        if not results:
            node.notes.append("The log has no result of this call.")
            return node
        output = "\n".join(content_text(result.content) for result in results)
        node.set_io("output", output, self._budget.limit)
        # Harbor's older conversions flag the step.
        if any(result.failed for result in results) or table(timed.step.extra).get("tool_result_is_error") is True:
            node.status = error_status(output or "the tool reported an error")
        return node


def _results_by_call(step: TrajectoryStep) -> dict[Any, list[Result]]:
    """Group a step's results by call id. Those with no id go to the unanswered calls in order, or all to the last."""
    answers: dict[str | None, list[Result]] = defaultdict(list)
    for result in step.results:
        answers[result.source_call_id].append(result)
    waiting = [call.tool_call_id for call in step.calls if call.tool_call_id not in answers]
    if waiting and (unnamed := answers.pop(None, None)):
        in_order = len(unnamed) == len(waiting)
        for index, result in enumerate(unnamed):
            answers[waiting[index if in_order else -1]].append(result)
    return answers


def _subagent_keys(results: Sequence[Result]) -> Iterator[str | None]:
    for result in results:
        for ref in result.subagent_trajectory_ref or ():
            yield from (ref.trajectory_id, ref.trajectory_path)


def content_text(content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(f"[{part.type} {part.source.path}]" if part.source else part.text or "" for part in content)


def _set_model(node: SpanNode, logged: str | None, pinned: PinnedModel | None) -> None:
    """Name the span after its model, without the provider, because viewers look up prices by that name."""
    provider, name = (pinned.provider, logged or pinned.name) if pinned else (None, logged)
    if logged and "/" in logged and (not provider or logged.startswith(f"{provider}/")):
        provider, _, name = logged.partition("/")
    node.name = name or "model call"
    node.attributes |= {SpanAttributes.LLM_MODEL_NAME: name, SpanAttributes.LLM_PROVIDER: provider}


def _add_usage(node: SpanNode, metrics: StepMetrics) -> None:
    prompt, completion = metrics.prompt_tokens, metrics.completion_tokens
    extra = table(metrics.extra)
    node.attributes |= {
        SpanAttributes.LLM_TOKEN_COUNT_PROMPT: prompt,
        SpanAttributes.LLM_TOKEN_COUNT_COMPLETION: completion,
        SpanAttributes.LLM_TOKEN_COUNT_TOTAL: None if prompt is None or completion is None else prompt + completion,
        SpanAttributes.LLM_TOKEN_COUNT_PROMPT_DETAILS_CACHE_READ: metrics.cached_tokens,
        SpanAttributes.LLM_TOKEN_COUNT_PROMPT_DETAILS_CACHE_WRITE: cache_writes(metrics),
        SpanAttributes.LLM_TOKEN_COUNT_COMPLETION_DETAILS_REASONING: count(extra.get("reasoning_output_tokens")),
        SpanAttributes.LLM_COST_TOTAL: metrics.cost_usd,
        # Where Langfuse and Gateway hosts look for it.
        "gen_ai.usage.cost": metrics.cost_usd,
    }


def _add_input(node: SpanNode, messages: Sequence[_Message], limit: int) -> None:
    """Add the messages that are new since the previous call. Whole prompts would make a trace grow quadratically."""
    if not messages:
        return
    if (left_out := len(messages) - _MAX_LISTED) > 0:
        messages = [_Message("system", f"[… {left_out:,} messages cut …]"), *messages[left_out:]]
        node.mark_cut()
    share = min(limit, limit * _VALUES_PER_SPAN // len(messages))
    for index, message in enumerate(messages):
        prefix = f"{SpanAttributes.LLM_INPUT_MESSAGES}.{index}."
        node.attributes[prefix + MessageAttributes.MESSAGE_ROLE] = message.role
        node.set_text(prefix + MessageAttributes.MESSAGE_CONTENT, message.content, share)
        for key, value in (
            (MessageAttributes.MESSAGE_TOOL_CALL_ID, message.call_id),
            (MessageAttributes.MESSAGE_NAME, message.name),
        ):
            if value:
                node.set_text(prefix + key, value, share)
    node.set_io("input", [{"role": message.role, "content": message.content} for message in messages], limit)


def _add_output(node: SpanNode, step: TrajectoryStep, limit: int) -> None:
    text, calls = content_text(step.message), step.calls[:_MAX_LISTED]
    prefix = f"{SpanAttributes.LLM_OUTPUT_MESSAGES}.0."
    node.attributes[prefix + MessageAttributes.MESSAGE_ROLE] = "assistant"
    if step.reasoning_content:
        parts = {"reasoning": step.reasoning_content} | ({"text": text} if text else {})
        for index, (kind, words) in enumerate(parts.items()):
            part = f"{prefix}{MessageAttributes.MESSAGE_CONTENTS}.{index}.message_content."
            node.attributes[part + "type"] = kind
            node.set_text(part + "text", words, limit)
    elif text:
        node.set_text(prefix + MessageAttributes.MESSAGE_CONTENT, text, limit)
    for index, call in enumerate(calls):
        share = min(limit, limit * _VALUES_PER_SPAN // len(calls))
        listed = f"{prefix}{MessageAttributes.MESSAGE_TOOL_CALLS}.{index}."
        node.set_text(listed + ToolCallAttributes.TOOL_CALL_ID, call.tool_call_id, share)
        node.set_text(listed + ToolCallAttributes.TOOL_CALL_FUNCTION_NAME, call.function_name, share)
        node.set_text(listed + ToolCallAttributes.TOOL_CALL_FUNCTION_ARGUMENTS_JSON, call.arguments, share)
    if len(calls) < len(step.calls):
        node.mark_cut()
    asked = [{"name": call.function_name, "input": call.arguments} for call in step.calls]
    node.set_io("output", {"text": text, "tool_calls": asked} if asked else text, limit)
