"""Reads the tokens and searches that a model's response reports, and prices them."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NotRequired, TypedDict

from ..commands import Rates
from .documents import amount, as_object, as_objects, count

Kind = Literal["input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens"]
KINDS: tuple[Kind, ...] = ("input_tokens", "cached_tokens", "cache_write_tokens", "output_tokens")
# Tokens that may have a price of their own, with the kind that they are a part of.
SPECIAL: dict[str, Kind] = {
    "cache_write_1h_tokens": "cache_write_tokens",
    "cache_write_12h_tokens": "cache_write_tokens",
    "input_audio_tokens": "input_tokens",
    "input_image_tokens": "input_tokens",
    "output_audio_tokens": "output_tokens",
    "output_image_tokens": "output_tokens",
}
# What an answer says of how it was served, where that changes the rates.
MODES = ("speed=fast", *(f"service_tier={tier}" for tier in ("flex", "priority", "fast", "ultrafast")))
# Bedrock's own count, which it adds to the last event of InvokeModel.
BEDROCK_METRICS = "amazon-bedrock-invocationMetrics"

# Anthropic's prices: inference that is kept in the US, and the refusals that are billed even with no output.
_US_ONLY = 1.1
_BILLED_REFUSALS = {"bio", "frontier_llm", "reasoning_extraction"}
_ATTEMPTS = ("message", "fallback_message")
_INPUT_COUNTS = ("input_tokens", "prompt_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
# Where Moonshot, Together and DeepSeek count them.
_CACHE_READS = ("cached_tokens", "prompt_cache_hit_tokens")
_MAX_ITERATIONS = 200


class Charge(TypedDict):
    """One run of a model. A call has several if the provider compacts, asks an advisor or falls back."""

    model: str
    mode: str
    """One of MODES, or empty."""
    factor: float
    tokens: dict[str, int]
    """Each of KINDS, and those of SPECIAL that it has. The input includes cache reads and writes."""
    searches: NotRequired[dict[str, int]]
    """Those that the provider ran, if any: `web_searches`, and `storage_searches` of uploaded files."""


class UsageMeter:
    """Collects the usage in one response, whichever API it is in."""

    def __init__(self) -> None:
        self._usage: dict[str, Any] = {}
        self._counted_by_bedrock: dict[str, Any] = {}
        self._refusals: set[str] = set()
        self._searches: dict[str, int] = {}
        self._google_queries: set[str] = set()

    def read(self, document: dict[str, Any]) -> None:
        """Take in a whole response, or one event of a stream."""
        if gemini := as_object(document.get("usageMetadata")):
            self._usage |= _from_gemini(gemini)
        if bedrock := as_object(document.get(BEDROCK_METRICS)):
            self._counted_by_bedrock = _from_bedrock(bedrock)
        if "inputTokens" in as_object(document.get("usage")):
            tier = as_object(document.get("serviceTier")).get("type") or self._usage.get("service_tier")
            self._usage |= _from_bedrock(document["usage"]) | {"service_tier": tier}
        for parent in (document, *(as_object(document.get(key)) for key in ("message", "response", "delta", "x_groq"))):
            stated = {"service_tier": parent.get("service_tier")} | as_object(parent.get("usage"))
            self._usage |= {key: value for key, value in stated.items() if value}
            self._searches |= _searches(parent)
            if parent.get("stop_reason") == "refusal":
                self._refusals.add(str(as_object(parent.get("stop_details")).get("category")))
        for block in (as_object(document.get("content_block")), *as_objects(document.get("content"))):
            if block.get("type") == "fallback":
                self._refusals.add(str(as_object(block.get("trigger")).get("category")))
        for candidate in as_objects(document.get("candidates")):
            if isinstance(queries := as_object(candidate.get("groundingMetadata")).get("webSearchQueries"), list):
                self._google_queries |= {str(query) for query in queries if query}

    def charges(self, model: str) -> list[Charge]:
        """Return a charge for each run of a model, or none if no usage was given. `model` is the requested one."""
        # The model's own count says more, such as how long a cache write lasts.
        usage = self._usage if _has_counts(self._usage) else self._counted_by_bedrock | self._usage
        # Anthropic's totals leave out compaction, advisors and the attempts that were refused.
        runs = as_objects(usage.get("iterations"))[:_MAX_ITERATIONS]
        if not any(run.get("type") in _ATTEMPTS for run in runs) and _has_counts(usage):
            runs.append(usage)
        elif len(attempts := [run for run in runs if run.get("type") in _ATTEMPTS]) == 1:
            attempts[0]["cache_creation"] = attempts[0].get("cache_creation") or usage.get("cache_creation")
        charges = [self._charge(run, model) for run in runs]
        # Google bills each distinct query, but before Gemini 3 each prompt that had any.
        queries = min(len(self._google_queries), 1) if re.match(r"gemini-[12]\.", model) else len(self._google_queries)
        if charges and (searches := {"web_searches": queries} if queries else self._searches):
            charges[-1]["searches"] = searches
        return charges

    @property
    def reported_cost(self) -> float | None:
        """What OpenRouter says it charged, plus the provider's bill if the user brought their own key."""
        parts = [self._usage.get("cost")]
        if self._usage.get("is_byok"):
            parts.append(as_object(self._usage.get("cost_details")).get("upstream_inference_cost"))
        amounts = [known for part in parts if (known := amount(part)) is not None]
        return math.fsum(amounts) if len(amounts) == len(parts) else None

    def _charge(self, run: dict[str, Any], asked: str) -> Charge:
        tokens, named = _tokens(run), str(run.get("model") or asked)
        is_free = self._refusals and not self._refusals & _BILLED_REFUSALS and not tokens["output_tokens"]
        served = {f"{key}={self._usage.get(key)}" for key in ("speed", "service_tier")}
        return Charge(
            model=(asked if re.sub(r"-[0-9]{8}$", "", named) == asked else named)[:200],
            mode=next((mode for mode in MODES if mode in served), ""),
            factor=0 if is_free else _US_ONLY if self._usage.get("inference_geo") == "us" else 1,
            tokens=tokens,
        )


def total_tokens(charges: list[Charge]) -> dict[str, int]:
    return {kind: sum(charge["tokens"][kind] for charge in charges) for kind in KINDS}


def total_cost(charges: list[Charge], rates_of: Callable[[Charge], list[Rates]]) -> float | None:
    """Return the cost in USD, or None if the price of any charge is not known."""
    costs = []
    for charge in charges:
        if (cost := cost_at(rates := rates_of(charge), charge["tokens"])) is None:
            return None
        prices = rates[0].get("searches", {})
        fees = sum(prices.get(kind, 0) * number for kind, number in charge.get("searches", {}).items())
        costs.append(cost * charge["factor"] + fees / 1000)
    return math.fsum(costs)


def cost_at(rates: list[Rates], tokens: Mapping[str, int]) -> float | None:
    reached = [tier for tier in rates if tier["above"] < max(tokens["input_tokens"], 1)]
    if not reached:
        return None
    tier = max(reached, key=lambda tier: tier["above"])
    left = {kind: tokens.get(kind, 0) for kind in KINDS}
    left["input_tokens"] = max(left["input_tokens"] - left["cached_tokens"] - left["cache_write_tokens"], 0)
    cost = 0.0
    for name, rate in tier.get("special", {}).items():
        number = min(tokens.get(name, 0), left[SPECIAL[name]])
        left[SPECIAL[name]] -= number
        cost += number * rate
    return (cost + sum(left[kind] * tier[kind] for kind in KINDS)) / 1e6


def _has_counts(usage: dict[str, Any]) -> bool:
    return any(key in usage for key in _INPUT_COUNTS)


def _searches(answer: dict[str, Any]) -> dict[str, int]:
    """Count the searches in a response of Messages or Responses. To open a page or to search within it is free."""
    items = [item for item in as_objects(answer.get("output")) if item.get("status") != "failed"]
    kinds = [item.get("type") for item in items if as_object(item.get("action")).get("type") in (None, "search")]
    on_the_web = (
        count(as_object(answer.get("usage")).get("server_tool_use"), "web_search_requests")
        or count(as_object(answer.get("tool_usage")).get("web_search"), "num_requests")
        or kinds.count("web_search_call")
    )
    found = {"web_searches": on_the_web, "storage_searches": kinds.count("file_search_call")}
    return {kind: number for kind, number in found.items() if number}


def _from_gemini(usage: dict[str, Any]) -> dict[str, Any]:
    """Return Gemini's usage in the shape of Chat's. It counts thoughts, and what its own tools read, apart."""

    def total(key: str, modality: str) -> int:
        details = as_objects(usage.get(key))
        return sum(count(each, "tokenCount") for each in details if each.get("modality") == modality.upper())

    def by_modality(key: str, without: str = "") -> dict[str, int]:
        return {f"{kind}_tokens": max(total(key, kind) - total(without, kind), 0) for kind in ("audio", "image")}

    cached = {"cached_tokens": count(usage, "cachedContentTokenCount")}
    counts = {
        "prompt_tokens": count(usage, "promptTokenCount") + count(usage, "toolUsePromptTokenCount"),
        "completion_tokens": count(usage, "candidatesTokenCount") + count(usage, "thoughtsTokenCount"),
        "prompt_tokens_details": cached | by_modality("promptTokensDetails", without="cacheTokensDetails"),
        "completion_tokens_details": by_modality("candidatesTokensDetails"),
        "service_tier": usage.get("serviceTier") or str(usage.get("trafficType")).removeprefix("ON_DEMAND_").lower(),
    }
    return counts if counts["prompt_tokens"] else {}


def _from_bedrock(usage: dict[str, Any]) -> dict[str, Any]:
    """Return Bedrock's usage in the shape of Messages'. Converse ends a name in Tokens, InvokeModel in TokenCount."""

    def tokens(kind: str) -> int:
        return count(usage, f"{kind}Tokens") or count(usage, f"{kind}TokenCount")

    for_an_hour = [
        count(each, "inputTokens") for each in as_objects(usage.get("cacheDetails")) if each.get("ttl") == "1h"
    ]
    return {
        "input_tokens": tokens("input"),
        "output_tokens": tokens("output"),
        "cache_read_input_tokens": tokens("cacheReadInput"),
        "cache_creation_input_tokens": tokens("cacheWriteInput"),
        "cache_creation": {"ephemeral_1h_input_tokens": sum(for_an_hour)},
    }


def _tokens(usage: dict[str, Any]) -> dict[str, int]:
    details = as_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    of_output = usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    # Messages counts the cache beside the input; the others count it within.
    read, written = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
    whole = count(usage, "prompt_tokens") or count(usage, "input_tokens") + (0 if details else read + written)
    # Gemini's copy of Chat has the thoughts only in the total.
    beyond_prompt = count(usage, "total_tokens") - whole if "prompt_tokens" in usage else 0
    special = {
        "cache_write_1h_tokens": count(usage.get("cache_creation"), "ephemeral_1h_input_tokens"),
        "cache_write_12h_tokens": count(details.get("cache_write_tokens_details"), "ttl_12h_tokens"),
        "input_audio_tokens": count(details, "audio_tokens"),
        "input_image_tokens": count(details, "image_tokens"),
        "output_audio_tokens": count(of_output, "audio_tokens"),
        "output_image_tokens": count(of_output, "image_tokens"),
    }
    return {
        "input_tokens": whole,
        "cached_tokens": read or count(details, "cached_tokens") or max(count(usage, key) for key in _CACHE_READS),
        "cache_write_tokens": written or count(details, "cache_write_tokens"),
        "output_tokens": max(count(usage, "completion_tokens") or count(usage, "output_tokens"), beyond_prompt),
    } | {name: number for name, number in special.items() if number}
