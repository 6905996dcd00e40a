"""The spans that Postgres alone can give: an episode's root, and its attempts, stages and steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from openinference.semconv.trace import OpenInferenceSpanKindValues as Kind
from openinference.semconv.trace import SpanAttributes
from opentelemetry.trace import Status

from trialyard.domain.attempts.policy import TrialState
from trialyard.domain.attempts.record import Step, StepName, StepOutcome
from trialyard.domain.attempts.stages import StageResult, stage_folder
from trialyard.domain.attempts.usage import Usage
from trialyard.domain.evaluations.episodes import Episode, Imported, ImportedStep
from trialyard.domain.evaluations.evaluation import Evaluation, Sample
from trialyard.domain.faults import Fault
from trialyard.domain.resources import Attempt
from trialyard.tracing.span_tree import OK, UNSET, Attribute, Moment, Node, failure

_KINDS: dict[str, Kind] = {StepName.AGENT: Kind.AGENT, StepName.VERIFY: Kind.EVALUATOR}


@dataclass(frozen=True)
class SpanWork:
    """One run of the agent and the verifier: an attempt, or a stage of one."""

    attempt: int | None
    stage: str | None
    node: Node

    def step(self, name: StepName) -> Node | None:
        return next((step for step in reversed(self.node.steps) if step.name == name), None)

    def path(self, file: str) -> str:
        return stage_folder(self.stage) + file

    def agent(self) -> Node:
        """The agent's step, or a span in its place if it has no recorded times."""
        if step := self.step(StepName.AGENT):
            return step
        if not self.node.calls:
            times = self.node.start.assumed(), self.node.end.assumed()
            self.node.calls.append(Node("agent", StepName.AGENT.value, Kind.AGENT, *times))
        return self.node.calls[0]


def outline(evaluation: Evaluation, episode: Episode) -> tuple[Node, list[SpanWork]]:
    sample, info = episode.sample, episode.sample.info
    known = info.started_at or info.finished_at or evaluation.created_at
    start, end = (Moment(time or known, inferred=time is None) for time in (info.started_at, info.finished_at))
    root = Node("root", f"episode {sample.task}", Kind.AGENT, start, end, _status(sample))
    root.attributes, root.notes = _root_attributes(evaluation, sample), list(info.notes)
    if episode.imported:
        return root, _add_imported(root, episode.imported, sample)
    attempts = episode.trial.attempts if episode.trial else []
    works = []
    for attempt in attempts:
        node = root
        if len(attempts) > 1:
            root.steps.append(node := _attempt(attempt))
        steps = [(step.stage, _step(index, step, attempt)) for index, step in enumerate(attempt.steps)]
        works += _add_steps(node, steps, attempt.stages, attempt.number)
        enclose(node)
    return root, works


def enclose(node: Node) -> None:
    """Steps are timed by the worker and attempts by Postgres, so a parent takes in both."""
    for child in node.steps:
        node.start = min(node.start, child.start, key=_time)
        node.end = max(node.end, child.end, key=_time)


def _time(moment: Moment) -> datetime:
    return moment.time


def _add_imported(root: Node, imported: Imported, sample: Sample) -> list[SpanWork]:
    steps = [(step.stage, _imported_step(index, step)) for index, step in enumerate(imported.steps)]
    if steps and root.start.inferred:
        root.start = steps[0][1].start.assumed()
    if steps and root.end.inferred:
        root.end = steps[-1][1].end.assumed()
    works = _add_steps(root, steps, imported.stages, None)
    ends = {stage.name: stage for stage in imported.stages}
    for work in works:
        result = ends.get(work.stage or "") or sample.info
        if (agent := work.step(StepName.AGENT)) and result.timed_out:
            agent.status = failure("passed its budget")
        for step in work.node.steps:
            if result.fault and result.fault.step == step.name:
                step.status = failure(result.fault.message)
    if imported.exception:
        root.attributes["exception.type"] = imported.exception.type
        root.attributes["exception.message"] = imported.exception.message
    return works


def _add_steps(
    parent: Node, steps: Sequence[tuple[str | None, Node]], results: Sequence[StageResult], attempt: int | None
) -> list[SpanWork]:
    stages: dict[str, Node] = {}
    for stage, step in steps:
        if stage is not None and stage not in stages:
            stages[stage] = Node(f"stage/{stage}", f"stage {stage}", Kind.CHAIN, step.start, step.end)
            parent.steps.append(stages[stage])
        (parent if stage is None else stages[stage]).steps.append(step)
    for result in results:
        if result.name not in stages:
            times = parent.start.assumed(), parent.end.assumed()
            stages[result.name] = Node(f"stage/{result.name}", f"stage {result.name}", Kind.CHAIN, *times)
            parent.steps.append(stages[result.name])
        node = stages[result.name]
        node.status = OK if result.rewards is not None else failure(result.fault.message) if result.fault else UNSET
        node.attributes |= _fault_attributes(result.fault)
        node.show("output", {"rewards": result.rewards})
    for name, node in stages.items():
        node.attributes["trialyard.stage"] = name
        enclose(node)
    return [SpanWork(attempt, name, node) for name, node in stages.items()] or [SpanWork(attempt, None, parent)]


def _attempt(attempt: Attempt) -> Node:
    number, times = attempt.number, _times(attempt.started_at, attempt.finished_at)
    node = Node(f"attempt/{number}", f"attempt {number}", Kind.CHAIN, *times, notes=list(attempt.notes))
    node.status = failure(attempt.fault.message) if attempt.fault else OK
    node.attributes = _attempt_attributes(attempt) | _usage_attributes(attempt.usage) | _fault_attributes(attempt.fault)
    return node


def _step(index: int, step: Step, attempt: Attempt) -> Node:
    node = Node(str(index), step.name, _KINDS.get(step.name, Kind.CHAIN), *_times(step.started_at, step.finished_at))
    if step.outcome in (StepOutcome.FAILED, StepOutcome.TIMED_OUT):
        node.status = failure(step.message or f"passed its budget of {step.budget_sec:g} s")
    elif step.outcome is StepOutcome.OK:
        node.status = OK
    node.attributes = _attempt_attributes(attempt) | {
        "trialyard.step.budget_sec": step.budget_sec,
        "trialyard.step.outcome": str(step.outcome) if step.outcome else None,
        "trialyard.step.exit_code": step.exit_code,
        "trialyard.step.run": step.run or None,
    }
    return node


def _imported_step(index: int, step: ImportedStep) -> Node:
    return Node(
        str(index), step.name, _KINDS.get(step.name, Kind.CHAIN), *_times(step.started_at, step.finished_at), OK
    )


def _times(start: datetime, end: datetime | None) -> tuple[Moment, Moment]:
    return Moment(start), Moment(end or start, inferred=end is None)


def _status(sample: Sample) -> Status:
    if sample.info.state is TrialState.UNGRADED:
        return failure(sample.info.fault.message if sample.info.fault else "not graded")
    return OK if sample.info.state is TrialState.GRADED else UNSET


def _root_attributes(evaluation: Evaluation, sample: Sample) -> dict[str, Attribute]:
    pin, info = evaluation.pin, sample.info
    return {
        SpanAttributes.AGENT_NAME: pin.agent.name,
        "trialyard.job.id": str(evaluation.job_id) if evaluation.job_id else None,
        "trialyard.evaluation.id": str(evaluation.id),
        "trialyard.evaluation.origin": str(evaluation.origin),
        "trialyard.trial.id": str(info.trial_id) if info.trial_id else None,
        "trialyard.trial.name": info.trial_name,
        "trialyard.trial.state": str(info.state),
        "trialyard.benchmark.name": pin.benchmark.name,
        "trialyard.benchmark.digest": pin.benchmark.digest,
        "trialyard.task.name": sample.task,
        "trialyard.task.digest": info.task_digest,
        "trialyard.rollout": sample.rollout,
        "trialyard.agent.name": pin.agent.name,
        "trialyard.agent.version": pin.agent.version,
        "trialyard.model": str(pin.model) if pin.model else None,
        "trialyard.policy": str(pin.policy),
        "trialyard.reward": sample.reward,
        **_usage_attributes(info.usage),
        **_fault_attributes(info.fault),
    }


def _attempt_attributes(attempt: Attempt) -> dict[str, Attribute]:
    return {"trialyard.attempt.number": attempt.number, "trialyard.worker": attempt.worker}


def _usage_attributes(usage: Usage | None) -> dict[str, Attribute]:
    """Under our own names, since viewers add up the standard ones over all spans."""
    tokens = dict(usage.tokens) if usage and usage.tokens else {}
    cost = usage.cost_usd if usage else None
    return {"trialyard.cost_usd": cost, **{f"trialyard.{name}": count for name, count in tokens.items()}}


def _fault_attributes(fault: Fault | None) -> dict[str, Attribute]:
    return {"trialyard.fault.kind": str(fault.kind), "trialyard.fault.step": fault.step} if fault else {}
