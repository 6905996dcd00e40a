"""Tokens and cost, of one model call and of a whole trajectory."""

import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from trialyard.domain.attempts.usage import Price, PricedTokens, Tokens
from trialyard.formats.transcripts.atif import (
    CACHE_WRITES,
    CACHE_WRITES_BY_LIFETIME,
    FOR_AN_HOUR,
    INCOMPLETE,
    MAX_COST,
    MAX_COUNT,
    TOTAL_CACHE_WRITES,
    FinalMetrics,
    StepMetrics,
    Trajectory,
)
from trialyard.formats.transcripts.fields import count, money, table

_SUMMED = ("prompt", "completion", "cached", "written", "for_an_hour")


def metered(
    prompt: Any, completion: Any, cached: Any = None, written: Any = None, for_an_hour: Any = None
) -> StepMetrics | None:
    """No call is free of tokens, so zeros mean that the provider said nothing."""
    if not (count(prompt) or count(completion)):
        return None
    return StepMetrics(
        prompt_tokens=count(prompt),
        completion_tokens=count(completion),
        cached_tokens=count(cached),
        extra=_writes(count(written), count(for_an_hour)),
    )


def _writes(written: int | None, for_an_hour: int | None) -> dict[str, Any] | None:
    lifetimes = {CACHE_WRITES_BY_LIFETIME: {FOR_AN_HOUR: for_an_hour}} if for_an_hour else {}
    return {CACHE_WRITES: written} | lifetimes if written else None


def _written_for_an_hour(metrics: StepMetrics) -> int | None:
    return count(table(table(metrics.extra), CACHE_WRITES_BY_LIFETIME).get(FOR_AN_HOUR))


def _as_priced(tokens: Tokens, metrics: StepMetrics) -> PricedTokens:
    return PricedTokens(**dict(tokens), cache_write_1h_tokens=_written_for_an_hour(metrics) or 0)


def cache_writes(metrics: StepMetrics) -> int | None:
    return count(table(metrics.extra).get(CACHE_WRITES))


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


def priced(metrics: StepMetrics, model: str | None, price: Price) -> StepMetrics:
    """A cost that the agent gave stays."""
    if metrics.cost_usd:
        return metrics
    tokens = tokens_of(metrics)
    return metrics.model_copy(update={"cost_usd": tokens and _cost(_as_priced(tokens, metrics), model, price)})


def added(parts: Iterable[StepMetrics]) -> StepMetrics:
    """The cost is unknown if that of any part is."""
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
class Tally:
    """What the steps of a trajectory and its subagents add up to."""

    total: StepMetrics = field(default_factory=StepMetrics)
    calls: int = 0
    is_metered: bool = True
    """Every call to a model has its tokens."""
    models: set[str] = field(default_factory=set)
    """At most two, which is enough to tell whether there is one."""


def tally(trajectory: Trajectory) -> Tally:
    found = Tally()

    def metrics() -> Iterator[StepMetrics]:
        for step in trajectory.all_steps():
            found.calls += step.model_calls
            found.is_metered &= not step.model_calls or bool(step.metrics and tokens_of(step.metrics))
            if step.model_name and len(found.models) < 2:
                found.models.add(step.model_name)
            if step.metrics:
                yield step.metrics

    found.total = added(metrics())
    return found


def stated_total(final: FinalMetrics) -> StepMetrics:
    written = count(table(final.extra).get(TOTAL_CACHE_WRITES))
    return StepMetrics(
        prompt_tokens=final.total_prompt_tokens,
        completion_tokens=final.total_completion_tokens,
        cached_tokens=final.total_cached_tokens,
        cost_usd=final.total_cost_usd,
        extra={CACHE_WRITES: written} if written else None,
    )


def with_totals(
    trajectory: Trajectory, counted: Tally, stated: StepMetrics, price: Price, *, complete: bool
) -> Trajectory:
    """What the agent stated for the whole run comes first, as it covers calls that left no step."""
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
        extra[TOTAL_CACHE_WRITES] = written
    if not complete:
        extra[INCOMPLETE] = True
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


def _estimate(counted: Tally, total: Tokens, price: Price) -> float | None:
    """Priced as so many average calls, since one call of this size would be charged long-context rates."""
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
