"""A transcript as spans under the agent's: LLM for each model call, TOOL for each tool call, AGENT for a subagent."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from openinference.semconv.trace import OpenInferenceSpanKindValues as Kind
from openinference.semconv.trace import SpanAttributes

from trialyard.domain.jobs.pins import PinnedModel
from trialyard.domain.values import plural
from trialyard.formats.parsers.loose_json import table
from trialyard.formats.transcripts.atif import LOGGED_AT, Extensible, Result, ToolCall, Trajectory, TrajectoryStep
from trialyard.tracing.llm_spans import Message, add_input, add_output, add_usage, as_text, name_model
from trialyard.tracing.model_calls import RelayedCall, match
from trialyard.tracing.span_times import CallTimes, fill
from trialyard.tracing.span_tree import OK, UNSET, Allowance, Moment, Node, failure

_LAST_WORDS = 10


@dataclass(frozen=True)
class _Timed:
    step: TrajectoryStep
    start: Moment
    replied: Moment
    end: Moment
    """With the last of its results."""


def instruction(trajectory: Trajectory) -> str:
    """The user's last words before the model's first. Some agents put their own in front."""
    said = ""
    for step in trajectory.steps:
        if table(step.extra).get("is_sidechain"):
            continue
        if step.source == "agent":
            break
        said = as_text(step.message) if step.source == "user" else said
    return said


def add_calls(
    agent: Node,
    trajectory: Trajectory | None,
    relayed: Sequence[RelayedCall],
    model: PinnedModel | None,
    allowance: Allowance,
) -> None:
    """The relay's times, tokens and cost come before the agent's word, and it knows of calls that left no reply."""
    steps = list(trajectory.all_steps()) if trajectory else []
    matched = match([step for step in steps if step.model_calls], relayed)
    taken = set(matched.values())
    others = [call for call in relayed if call not in taken]
    clock = CallTimes(agent, (step.timestamp for step in steps))
    # A reply with no match may be one of the other calls, whose tokens would then be counted twice.
    builder = _Builder(clock, matched, model, allowance, believe_usage=all(call.error for call in others))
    if trajectory:
        builder.add_conversation(agent, trajectory)
    for index, call in enumerate(others):
        if builder.has_room():
            node = Node(f"relayed/{index}", "", Kind.LLM, Moment(call.start), Moment(call.end))
            builder.add_relayed(node, call)
            builder.keep(agent, node)
    if builder.left_out:
        agent.notes.append(f"Left out the last {plural(builder.left_out, 'call')}: the trace is full.")


class _Builder:
    def __init__(
        self,
        clock: CallTimes,
        matched: Mapping[int, RelayedCall],
        model: PinnedModel | None,
        allowance: Allowance,
        *,
        believe_usage: bool,
    ) -> None:
        self._clock = clock
        self._matched = matched
        self._model = model
        self._allowance = allowance
        self._believe_usage = believe_usage
        self.left_out = 0

    def has_room(self) -> bool:
        self.left_out += self._allowance.calls <= 0
        return self._allowance.calls > 0

    def keep(self, parent: Node, node: Node) -> None:
        parent.calls.append(node)
        self._allowance.charge(node)

    def add_conversation(self, agent: Node, trajectory: Trajectory) -> None:
        subagents = {each.trajectory_id: each for each in trajectory.subagent_trajectories or ()}
        heard: list[Message] = []
        last_words: list[_Timed] = []
        for number, timed in enumerate(self._timeline(agent, trajectory)):
            step = timed.step
            if step.model_calls:
                if self.has_room():
                    self.keep(agent, self._reply(str(number), timed, heard, trajectory))
                heard, last_words = [], []
            elif text := as_text(step.message):
                heard.append(Message("assistant" if step.source == "agent" else step.source, text))
                last_words.append(timed)
            answers = _answers(step)
            for index, call in enumerate(step.calls):
                results = answers.pop(call.tool_call_id, [])
                if self.has_room():
                    self.keep(agent, tool := self._tool(f"{number}/{index}", timed, call, results))
                    for key in _spawned(results):
                        if key in subagents:
                            self._add_subagent(tool, subagents.pop(key))
                heard += [
                    Message("tool", as_text(each.content), call.tool_call_id, call.function_name) for each in results
                ]
            heard += [
                Message("tool", as_text(each.content)) for left in answers.values() for each in left if each.content
            ]
        for subagent in subagents.values():
            self._add_subagent(agent, subagent)
        self._sum_up(agent, trajectory, last_words)

    def add_relayed(self, node: Node, call: RelayedCall) -> None:
        name_model(node, call.model, self._model)
        node.status = failure(call.error) if call.error else OK
        node.attributes["http.response.status_code"] = call.status
        if call.metrics:
            add_usage(node, call.metrics)

    def _sum_up(self, agent: Node, trajectory: Trajectory, last_words: Sequence[_Timed]) -> None:
        """What no model call followed, such as an error, is an event."""
        limit = self._allowance.limit
        if given := instruction(trajectory):
            agent.show("input", given, limit)
        said = (as_text(step.message) for step in reversed(trajectory.steps) if step.source == "agent")
        if answer := next(filter(None, said), ""):
            agent.show("output", answer, limit)
        for timed in last_words[-_LAST_WORDS:]:
            agent.add_event(f"{timed.step.source} message", timed.replied.time, as_text(timed.step.message), limit)
        if len(last_words) > _LAST_WORDS:
            agent.mark_cut()
        if trajectory.notes:
            agent.notes.append(trajectory.notes)

    def _add_subagent(self, parent: Node, trajectory: Trajectory) -> None:
        key = trajectory.trajectory_id
        node = Node(f"subagent/{key}", f"subagent {key}", Kind.AGENT, parent.start, parent.end, OK)
        timeline = self._timeline(node, trajectory)
        if timeline:
            node.start, node.end = timeline[0].start, timeline[-1].end
        if has_room := self._allowance.calls > 0:
            self._allowance.calls -= 1
            parent.calls.append(node)
        self.add_conversation(node, trajectory)
        if has_room:
            self._allowance.charge(node, calls=0)

    def _timeline(self, agent: Node, trajectory: Trajectory) -> list[_Timed]:
        steps = [step for step in trajectory.steps if not step.is_copied_context]
        logged = [self._moments(step) for step in steps]
        filled = iter(fill(agent.start, [moment for moments in logged for moment in moments], agent.end))
        timeline, before = [], agent.start.assumed()
        for step, known in zip(steps, logged, strict=True):
            moments = [next(filled) for _ in known] or [before]
            relayed = self._matched.get(id(step))
            # No transcript says when a request left, but that is as soon as all it holds is there.
            start = Moment(relayed.start) if relayed else before if step.model_calls else moments[0]
            start = Moment(min(start.time, moments[0].time), start.inferred)
            timeline.append(_Timed(step, start, moments[0], moments[-1]))
            before = moments[-1].assumed()
        return timeline

    def _moments(self, step: TrajectoryStep) -> list[Moment | None]:
        """When it was said and, if it called tools, when the last of them answered."""
        relayed = self._matched.get(id(step))
        said = Moment(relayed.end) if relayed else self._logged(step) or self._clock.read(step.timestamp)
        if step.calls:
            answered = filter(None, map(self._logged, step.results))
            return [said, max(answered, key=lambda moment: moment.time, default=None)]
        return [said] if said or step.model_calls else []

    def _logged(self, part: Extensible) -> Moment | None:
        return self._clock.read(table(part.extra).get(LOGGED_AT))

    def _reply(self, key: str, timed: _Timed, heard: Sequence[Message], trajectory: Trajectory) -> Node:
        step, limit = timed.step, self._allowance.limit
        node = Node(key, "", Kind.LLM, timed.start, timed.replied, OK)
        relayed = self._matched.get(id(step))
        if step.metrics and (relayed or self._believe_usage):
            add_usage(node, step.metrics)
        if relayed:
            self.add_relayed(node, relayed)
        name_model(node, step.model_name or (relayed and relayed.model) or trajectory.agent.model_name, self._model)
        node.attributes["trialyard.transcript.step"] = step.step_id
        node.attributes["trialyard.model_calls"] = step.model_calls if step.model_calls > 1 else None
        add_input(node, heard, limit)
        add_output(node, step, limit)
        return node

    def _tool(self, key: str, timed: _Timed, call: ToolCall, results: Sequence[Result]) -> Node:
        start = self._logged(call) or timed.replied.assumed()
        end = (self._logged(results[-1]) if results else None) or timed.end.assumed()
        node = Node(key, call.function_name, Kind.TOOL, start, end, OK if results else UNSET)
        node.attributes = {SpanAttributes.TOOL_NAME: call.function_name, SpanAttributes.TOOL_ID: call.tool_call_id}
        node.show("input", call.arguments, self._allowance.limit)
        if not results:
            node.notes.append("The log has no result of this call.")
            return node
        output = "\n".join(as_text(result.content) for result in results)
        node.show("output", output, self._allowance.limit)
        # Harbor's older conversions flag the step.
        if any(result.failed for result in results) or table(timed.step.extra).get("tool_result_is_error") is True:
            node.status = failure(output or "the tool reported an error")
        return node


def _answers(step: TrajectoryStep) -> dict[Any, list[Result]]:
    """By call. Results that name none go to the unanswered calls in order, or all to the last of them."""
    answers: dict[str | None, list[Result]] = defaultdict(list)
    for result in step.results:
        answers[result.source_call_id].append(result)
    waiting = [call.tool_call_id for call in step.calls if call.tool_call_id not in answers]
    if waiting and (unnamed := answers.pop(None, None)):
        in_order = len(unnamed) == len(waiting)
        for index, result in enumerate(unnamed):
            answers[waiting[index if in_order else -1]].append(result)
    return answers


def _spawned(results: Sequence[Result]) -> Iterator[str | None]:
    for result in results:
        for ref in result.subagent_trajectory_ref or ():
            yield from (ref.trajectory_id, ref.trajectory_path)
