"""Tokens and cost. What is not known is null, never 0."""

from collections.abc import Callable, Iterable
from typing import Literal, Self

from pydantic import Field

from trialyard.domain.values import Value


class Tokens(Value):
    """The tokens that model calls have used."""

    input_tokens: int = Field(default=0, description="Cache reads and writes included.")
    cached_tokens: int = Field(default=0, description="Read from the provider's cache.")
    cache_write_tokens: int = 0
    output_tokens: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(**{name: getattr(self, name) + getattr(other, name) for name in Tokens.model_fields})


class PricedTokens(Tokens):
    """Token counts, with the further detail that a price depends on."""

    cache_write_1h_tokens: int = 0


Price = Callable[[str | None, Tokens], float | None]
"""The cost in USD of one call to the model of that name, or to the job's model."""


class Usage(Value):
    """The number, tokens and cost of an agent's model calls."""

    source: Literal["proxy", "transcript"] = Field(description="A transcript is the agent's own word.")
    calls: int = 0
    failed_calls: int = 0
    rate_limited_calls: int = 0
    unmetered_calls: int = Field(default=0, description="Cut off before the provider said what they used.")
    tokens: Tokens | None = None
    cost_usd: float | None = None
    models: list[str] = Field(default_factory=list)
    complete: bool = Field(default=True, description="If not, more may have been used than this shows.")

    @classmethod
    def total(cls, parts: Iterable["Usage"]) -> Self | None:
        if not (usages := list(parts)):
            return None
        counts = ("calls", "failed_calls", "rate_limited_calls", "unmetered_calls")
        tokens = [usage.tokens for usage in usages if usage.tokens is not None]
        costs = [usage.cost_usd for usage in usages if usage.cost_usd is not None]
        return cls(
            source="proxy" if all(usage.source == "proxy" for usage in usages) else "transcript",
            tokens=sum(tokens, Tokens()) if len(tokens) == len(usages) else None,
            cost_usd=sum(costs) if len(costs) == len(usages) else None,
            models=sorted({model for usage in usages for model in usage.models}),
            complete=all(usage.complete for usage in usages),
            **{name: sum(getattr(usage, name) for usage in usages) for name in counts},
        )


class TranscriptSummary(Value):
    """Counts of what an agent's transcript shows."""

    steps: int
    tool_calls: dict[str, int] = Field(description="By the tool's name.")
    skill_uses: dict[str, int] = Field(description="For each of the job's skills.")
