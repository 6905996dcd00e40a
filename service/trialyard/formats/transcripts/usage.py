"""Counts the tokens, cost, tool calls and skill uses of a trajectory."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from trialyard.domain.attempts.usage import Price, PricedTokens, Tokens, TranscriptSummary, Usage
from trialyard.domain.values import shorten, storable
from trialyard.formats.parsers.loose_json import MAX_COST, MAX_COUNT, as_text, count, money, string, table
from trialyard.formats.transcripts import atif
from trialyard.formats.transcripts.atif import FinalMetrics, StepMetrics, ToolCall, Trajectory

_SUMMED = ("prompt", "completion", "cached", "written", "for_an_hour")
_MAX_TOOLS = 200
_MAX_MODELS = 20
_MAX_NAME = 128
# Of different names, while the most common are being found.
_MAX_COUNTED = 10_000
_OTHER_TOOLS = "(other)"

_SKILL_TOOLS = {"skill", "loadskill", "activateskill", "useskill", "load"}
_SKILL_ARGUMENTS = ("skill", "name", "skill_name", "command", "source")
# Where a tool is told what to open or run. A path in a prompt or a to-do list is only a mention.
_TARGET_ARGUMENTS = ("file_path", "filePath", "path", "paths", "command", "cmd", "input", "code", "keystrokes")
_WRITING = re.compile("write|edit(?!or)|patch|create|replace|insert|delete")
_NAME_CHARACTER = re.compile(r"[\w.-]")


def token_metrics(
    prompt: Any, completion: Any, cached: Any = None, written: Any = None, for_an_hour: Any = None
) -> StepMetrics | None:
    """Return a call's token counts, or None for zeros, which mean that the provider reported nothing."""
    if not (count(prompt) or count(completion)):
        return None
    return StepMetrics(
        prompt_tokens=count(prompt),
        completion_tokens=count(completion),
        cached_tokens=count(cached),
        extra=_writes(count(written), count(for_an_hour)),
    )


def _writes(written: int | None, for_an_hour: int | None) -> dict[str, Any] | None:
    lifetimes = {atif.CACHE_WRITES_BY_LIFETIME: {atif.FOR_AN_HOUR: for_an_hour}} if for_an_hour else {}
    return {atif.CACHE_WRITES: written} | lifetimes if written else None


def _written_for_an_hour(metrics: StepMetrics) -> int | None:
    return count(table(table(metrics.extra), atif.CACHE_WRITES_BY_LIFETIME).get(atif.FOR_AN_HOUR))


def _as_priced(tokens: Tokens, metrics: StepMetrics) -> PricedTokens:
    return PricedTokens(**dict(tokens), cache_write_1h_tokens=_written_for_an_hour(metrics) or 0)


def cache_writes(metrics: StepMetrics) -> int | None:
    return count(table(metrics.extra).get(atif.CACHE_WRITES))


def tokens_of(metrics: StepMetrics) -> Tokens | None:
    prompt, completion = metrics.prompt_tokens, metrics.completion_tokens
    if prompt is None or completion is None or not prompt + completion:
        return None
    return Tokens(
        input_tokens=prompt,
        cached_tokens=metrics.cached_tokens or 0,
        cache_write_tokens=cache_writes(metrics) or 0,
        output_tokens=completion,
    )


def with_cost(metrics: StepMetrics, model: str | None, price: Price) -> StepMetrics:
    """Add the cost of the tokens, unless the agent gave one."""
    if metrics.cost_usd:
        return metrics
    tokens = tokens_of(metrics)
    return metrics.model_copy(update={"cost_usd": tokens and _cost(_as_priced(tokens, metrics), model, price)})


def sum_metrics(parts: Iterable[StepMetrics]) -> StepMetrics:
    """Add up tokens and costs. The cost is unknown if that of any part is."""
    costs, is_priced, sums = array("d"), True, dict[str, int]()
    for part in parts:
        costs.append(part.cost_usd or 0)
        is_priced &= part.cost_usd is not None
        counts = (part.prompt_tokens, part.completion_tokens, part.cached_tokens)
        for name, number in zip(_SUMMED, (*counts, cache_writes(part), _written_for_an_hour(part)), strict=True):
            if number is not None:
                sums[name] = min(sums.get(name, 0) + number, MAX_COUNT)
    return StepMetrics(
        prompt_tokens=sums.get("prompt"),
        completion_tokens=sums.get("completion"),
        cached_tokens=sums.get("cached"),
        cost_usd=min(math.fsum(costs), MAX_COST) if costs and is_priced else None,
        extra=_writes(sums.get("written"), sums.get("for_an_hour")),
    )


@dataclass
class StepTotals:
    """What the steps of a trajectory and its subagents add up to."""

    total: StepMetrics = field(default_factory=StepMetrics)
    calls: int = 0
    is_metered: bool = True  # Every call to a model has its tokens.
    models: set[str] = field(default_factory=set)
    """At most two, which is enough to tell whether there is one."""


def sum_steps(trajectory: Trajectory) -> StepTotals:
    found = StepTotals()

    def metrics() -> Iterator[StepMetrics]:
        for step in trajectory.all_steps():
            found.calls += step.model_calls
            found.is_metered &= not step.model_calls or bool(step.metrics and tokens_of(step.metrics))
            if step.model_name and len(found.models) < 2:
                found.models.add(step.model_name)
            if step.metrics:
                yield step.metrics

    found.total = sum_metrics(metrics())
    return found


def stated_total(final: FinalMetrics) -> StepMetrics:
    written = count(table(final.extra).get(atif.TOTAL_CACHE_WRITES))
    return StepMetrics(
        prompt_tokens=final.total_prompt_tokens,
        completion_tokens=final.total_completion_tokens,
        cached_tokens=final.total_cached_tokens,
        cost_usd=final.total_cost_usd,
        extra={atif.CACHE_WRITES: written} if written else None,
    )


def with_totals(
    trajectory: Trajectory, counted: StepTotals, stated: StepMetrics, price: Price, *, complete: bool
) -> Trajectory:
    """Set the final metrics. The agent's own totals come first, as they cover calls that left no step."""
    summed = counted.total
    if tokens := tokens_of(stated):
        total, cost = stated, stated.cost_usd or None
        if cost is None and tokens == tokens_of(summed):
            cost = summed.cost_usd
        cost = _estimate(counted, _as_priced(tokens, summed), price) if cost is None else cost
    else:
        total, cost = summed, stated.cost_usd or summed.cost_usd
        complete &= counted.is_metered
    extra = dict(table(trajectory.final_metrics and trajectory.final_metrics.extra))
    if written := cache_writes(total):
        extra[atif.TOTAL_CACHE_WRITES] = written
    if not complete:
        extra[atif.INCOMPLETE] = True
    known = bool(total.prompt_tokens or total.completion_tokens)
    final = FinalMetrics(
        total_prompt_tokens=total.prompt_tokens if known else None,
        total_completion_tokens=total.completion_tokens if known else None,
        total_cached_tokens=total.cached_tokens if known else None,
        total_cost_usd=cost,
        total_steps=len(trajectory.steps),
        extra=extra or None,
    )
    return trajectory.model_copy(update={"final_metrics": final})


def _estimate(counted: StepTotals, total: Tokens, price: Price) -> float | None:
    """Price a total as so many average calls, since one call of this size would be charged long-context rates."""
    if len(counted.models) > 1:
        return None
    calls = counted.calls or 1
    average = PricedTokens(**{name: number // calls for name, number in total.model_dump().items()})
    cost = _cost(average, next(iter(counted.models), None), price)
    return None if cost is None else min(cost * calls, MAX_COST)


def _cost(tokens: Tokens, model: str | None, price: Price) -> float | None:
    if tokens.cached_tokens + tokens.cache_write_tokens > tokens.input_tokens:
        return None
    cost = price(model, tokens)
    return cost if cost == 0 else money(cost)


def summarize(trajectory: Trajectory, skills: Sequence[str]) -> TranscriptSummary:
    """Count the steps, tool calls and skill uses, subagents' included."""
    steps = 0
    tools: Counter[str] = Counter()
    uses = dict.fromkeys(skills, 0)
    for step in trajectory.all_steps():
        steps += 1
        failed = {result.source_call_id for result in step.results if result.failed}
        for call in step.calls:
            name = _label(call.function_name)
            tools[name if name in tools or len(tools) < _MAX_COUNTED else _OTHER_TOOLS] += 1
            if uses and call.tool_call_id not in failed:
                for skill in set(_skills_used(call, skills)):
                    uses[skill] += 1
    if len(tools) > _MAX_TOOLS:
        common = Counter(dict(tools.most_common(_MAX_TOOLS - 1)))
        tools = common + Counter({_OTHER_TOOLS: tools.total() - common.total()})
    return TranscriptSummary(steps=steps, tool_calls=dict(tools.most_common()), skill_uses=uses)


def claimed_usage(trajectory: Trajectory) -> Usage | None:
    """Return the usage that a trajectory states, or None if it shows no model call, tokens or cost."""
    final = trajectory.final_metrics
    total = stated_total(final) if final else sum_steps(trajectory).total
    tokens = tokens_of(total)
    complete = tokens is not None and not table(final and final.extra).get(atif.INCOMPLETE)
    calls, unmetered, models = 0, 0, Counter[str]()
    for step in (step for step in trajectory.all_steps() if step.model_calls):
        calls += step.model_calls
        unmetered += 0 if complete or (step.metrics and tokens_of(step.metrics)) else step.model_calls
        name = _label(step.model_name or trajectory.agent.model_name or "")
        if name in models or (name and len(models) < _MAX_COUNTED):
            models[name] += 1
    if not calls and tokens is None and total.cost_usd is None:
        return None
    return Usage(
        source="transcript",
        calls=min(calls, MAX_COUNT),
        unmetered_calls=min(unmetered, MAX_COUNT),
        tokens=tokens,
        cost_usd=total.cost_usd,
        models=sorted(name for name, _ in models.most_common(_MAX_MODELS)),
        complete=complete,
    )


def _label(name: str) -> str:
    return storable(shorten(name, _MAX_NAME))


def _skills_used(call: ToolCall, skills: Sequence[str]) -> Iterator[str]:
    tool = call.function_name.rpartition("__")[2].replace("_", "").replace("-", "").lower()
    if tool in _SKILL_TOOLS:
        # A skill may be named as a slash command, or after its plugin.
        named = {string(call.arguments.get(key)).strip(" /").rpartition(":")[2] for key in _SKILL_ARGUMENTS}
        yield from named.intersection(skills)
    if _WRITING.search(tool) or _WRITING.fullmatch(string(call.arguments.get("command")).removeprefix("str_")):
        return
    for key in _TARGET_ARGUMENTS:
        for before in as_text(call.arguments.get(key)).split("/SKILL.md")[:-1]:
            for skill in skills:
                if before.endswith(skill) and not _NAME_CHARACTER.match(before[-len(skill) - 1 : -len(skill)]):
                    yield skill
