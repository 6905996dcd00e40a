"""An ATIF file that an agent wrote, of any version. A field that is unknown or invalid moves into `extra`."""

import codecs
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any, TypeVar

from pydantic import ValidationError
from pydantic_core import from_json

from trialyard.domain.values import plural
from trialyard.formats.parsers import loose_json
from trialyard.formats.parsers.json_stream import MAX_WEIGHT, JsonStream, SpooledArray, weight
from trialyard.formats.parsers.loose_json import Content, Object, as_arguments, as_text, count, string, table, tables
from trialyard.formats.parsers.spool import Spool
from trialyard.formats.transcripts import atif
from trialyard.formats.transcripts.atif import ONE_STEP, SpooledSteps, Trajectory, TrajectoryStep
from trialyard.formats.transcripts.builder import AgentRun
from trialyard.formats.transcripts.usage import stated_total, sum_steps, with_cost, with_totals

_Model = TypeVar("_Model", bound=atif.Extensible)
_SOURCES = {"system": "system", "user": "user", "agent": "agent", "assistant": "agent"}
# A part takes a hundred times the memory of the smallest value that it can be made of.
_MAX_PARTS = 10_000


def read(files: Mapping[str, Content], run: AgentRun) -> Trajectory | None:
    # Continuations and subagents' files have longer names than the file that they belong to.
    for path in sorted(files, key=lambda path: (path != "trajectory.json", len(path), path)):
        document = loose_json.read_document(path, files[path], ("steps", run.spool))
        reader = _Reader(run)
        if trajectory := reader.trajectory(document.root, run.instruction):
            notes = [trajectory.notes, *document.notes]
            if reader.skipped:
                notes.append(f"Skipped {plural(reader.skipped, 'step')} with no known source.")
            trajectory = trajectory.model_copy(update={"notes": " ".join(filter(None, notes)) or None})
            stated = stated_total(trajectory.final_metrics or atif.FinalMetrics())
            complete = document.whole and not reader.skipped and not trajectory.continued_trajectory_ref
            return with_totals(trajectory, sum_steps(trajectory), stated, run.price, complete=complete)
    return None


def is_valid(content: Content) -> bool:
    """Whether a file is strict JSON and ATIF as it stands. This is much quicker than repairing it."""
    # Strict JSON is UTF-8 with no byte order mark.
    text = codecs.iterdecode(loose_json.pieces_of(content), "utf-8")
    stream = JsonStream(text, ("steps", Spool()), strict=_strict_json)
    try:
        _validate(stream.read(2 * MAX_WEIGHT))
        return not (stream.broken or stream.shortened or stream.peek())
    except ValueError:
        return False


def _strict_json(text: str) -> Any:
    if "\\u0000" in text:
        raise ValueError("holds a NUL character")
    return from_json(text, allow_inf_nan=False)


def _validate(root: Any) -> Trajectory:
    """Return the trajectory without its steps. Raises ValueError."""
    if not isinstance(steps := table(root).get("steps"), SpooledArray) or not steps:
        raise ValueError("has no steps")
    for number, step in enumerate(steps, 1):
        if TrajectoryStep.model_validate(step, strict=True, extra="forbid").step_id != number:
            raise ValueError("steps must be numbered from 1 without gaps")
    checked: Object = {"steps": ONE_STEP}
    if isinstance(subagents := root.get("subagent_trajectories"), list):
        checked["subagent_trajectories"] = [_validate(subagent) for subagent in subagents]
    return Trajectory.model_validate(root | checked, strict=True, extra="forbid")


def _known(steps: SpooledArray) -> Iterator[Object]:
    for step in steps:
        if source := _SOURCES.get(string(table(step).get("source")).strip().lower()):
            yield step | {"source": source}


class _Reader:
    def __init__(self, run: AgentRun) -> None:
        self._run = run
        self.skipped = 0

    def trajectory(self, root: Object, instruction: str = "") -> Trajectory | None:
        if not isinstance(listed := root.get("steps"), SpooledArray):
            return None
        sources = Counter(step["source"] for step in _known(listed))
        self.skipped += len(listed) - sources.total()
        if not sources:
            return None
        before = [{"source": "user", "message": instruction}] if instruction and not sources["user"] else []
        stated, ours = table(root, "agent"), self._run.agent
        names = {name: string(stated.get(name)) or getattr(ours, name) for name in ("name", "version", "model_name")}
        model = string(stated.get("model_name")) or None
        final = table(root, "final_metrics")
        steps = (self._step(step, number, model) for number, step in enumerate(chain(before, _known(listed)), 1))
        return _lenient(
            Trajectory,
            root,
            # Later versions only add fields, and what we add may be newer than the file.
            schema_version="ATIF-v1.8" if root.get("schema_version") == "ATIF-v1.8" else "ATIF-v1.7",
            agent=_lenient(atif.TrajectoryAgent, stated, **names),
            steps=ONE_STEP,
            final_metrics=_lenient(atif.FinalMetrics, final) if final else None,
            subagent_trajectories=self._subagents(root) or None,
        ).model_copy(update={"steps": SpooledSteps(self._run.spool, steps)})

    def _subagents(self, root: Object) -> list[Trajectory]:
        found: dict[str, Trajectory] = {}
        for number, child in enumerate(tables(root.get("subagent_trajectories")), 1):
            key = string(child.get("trajectory_id"))
            if not key or key in found:
                key = f"{key or 'subagent'}#{number}"
            if subagent := self.trajectory(child | {"trajectory_id": key}):
                found[key] = subagent
        return list(found.values())

    def _step(self, step: Object, number: int, model: str | None) -> TrajectoryStep:
        source, model_calls = step["source"], count(step.get("llm_call_count"))
        barred = atif.AGENT_FIELDS if source != "agent" else atif.MODEL_FIELDS if model_calls == 0 else ()
        step = _move_to_extra(step, list(barred))
        listed = tables(step.get("tool_calls"))
        # JSON inside a string has been weighed only as a string so far.
        unpack = sum(weight(string(call.get("arguments"))) for call in listed) <= MAX_WEIGHT
        calls = [_call(call, f"call#{number}.{index}", unpack=unpack) for index, call in enumerate(listed, 1)]
        ids = {call.tool_call_id for call in calls}
        results = [_result(result, ids) for result in tables(table(step, "observation").get("results"))]
        metrics = None
        if stated := table(step, "metrics"):
            model = string(step.get("model_name")) or model
            metrics = with_cost(_lenient(atif.StepMetrics, stated), model, self._run.price)
        return _lenient(
            TrajectoryStep,
            step,
            step_id=number,
            source=source,
            message=_content(step.get("message")),
            tool_calls=calls or None,
            observation=atif.Observation(results=results) if results else None,
            metrics=metrics,
            llm_call_count=model_calls,
        )


def _call(call: Object, spare_id: str, *, unpack: bool) -> atif.ToolCall:
    given = call.get("arguments")
    return _lenient(
        atif.ToolCall,
        call,
        tool_call_id=string(call.get("tool_call_id")) or spare_id,
        function_name=string(call.get("function_name")) or "unknown",
        arguments=as_arguments(given) if unpack or not string(given) else {"input": given},
    )


def _result(result: Object, call_ids: set[str]) -> atif.Result:
    if string(result.get("source_call_id")) not in call_ids:
        result = _move_to_extra(result, ["source_call_id"])
    content = result.get("content")
    return _lenient(atif.Result, result, content=None if content is None else _content(content))


def _content(content: Any) -> str | list[atif.ContentPart]:
    if not isinstance(content, list) or len(content) > _MAX_PARTS:
        return as_text(content)
    return [_part(part) for part in content]


def _part(part: Any) -> atif.ContentPart:
    with suppress(ValidationError):
        return atif.ContentPart.model_validate(part)
    return atif.ContentPart(type="text", text=as_text(part))


def _lenient(model: type[_Model], stated: Object, **repaired: Any) -> _Model:
    """Validate an object, moving unknown or invalid fields into `extra`. `repaired` has every required field."""
    values = _move_to_extra(stated | repaired, [name for name in stated if name not in model.model_fields])
    try:
        return model.model_validate(values)
    except ValidationError as error:
        invalid = dict.fromkeys(str(fault["loc"][0]) for fault in error.errors(include_input=False))
        return model.model_validate(_move_to_extra(values, list(invalid)))


def _move_to_extra(values: Object, names: list[str]) -> Object:
    kept = dict(values)
    moved = {name: value for name in names if (value := kept.pop(name, None)) is not None}
    return kept | {"extra": moved | table(values, "extra") or None}
