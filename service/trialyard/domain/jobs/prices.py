"""What a model's tokens and searches cost: by the job's own prices, else by genai-prices."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING

from trialyard.domain.attempts.usage import Price, Tokens
from trialyard.domain.jobs.pins import PinnedModel, Setup
from trialyard.egress.commands import Rates
from trialyard.egress.relay.metering import MODES, SPECIAL, Charge, cost_at, total_cost

if TYPE_CHECKING:
    from genai_prices.types import TieredPrices

# What Anthropic and OpenAI charge for keeping a prompt for long, in multiples of the input's price.
_LONG_CACHE_WRITES = {"cache_write_1h_tokens": 2.0, "cache_write_12h_tokens": 2.5}
# What Google and AWS charge for a service tier, in multiples of the usual price. genai-prices lacks these.
_SERVICE_TIERS = {"google": {"flex": 0.5, "priority": 1.8}, "aws": {"flex": 0.5, "priority": 1.75}}
# USD for a thousand, where genai-prices has none for a model: what Anthropic and OpenAI charge, or Google.
_SEARCHES = {"web_searches": 10.0, "storage_searches": 2.5}
_GOOGLES_SEARCHES = {"web_searches": 14.0}
# Through these, MAKER/NAME costs what its maker asks. A server that runs open models has prices of its own.
_GATEWAYS = ("anthropic", "openai", "openrouter", "google", "aws", "litellm", "vercel_ai_gateway")
# Vertex AI charges more outside its global location, except for older models.
_REGIONAL_PREMIUM = 1.1
_WITHOUT_PREMIUM = re.compile(r"gemini-[12]\.|claude-3|claude-\w+-4(-1)?(@|-2|$)")


class Prices:
    """Computes the cost of a job's model calls."""

    def __init__(self, model: PinnedModel | None, setup: Setup) -> None:
        self._name = model.name if model else ""
        self._provider = setup.provider and (setup.provider.priced_as or setup.provider.name)
        self._given = setup.prices
        self._aliases = setup.provider.aliases(self._name) if setup.provider else []
        self._is_regional = bool(setup.provider and setup.provider.setting("location") not in ("", "global"))

    def rates(self, name: str | None = None, mode: str = "") -> list[Rates]:
        """Return a model's price tiers, by default the job's model's. The list is empty if the price is unknown."""
        names = [name] if name and name != self._name else [self._name, *self._aliases]
        rates = next(filter(None, (self._list_rates(each, mode) for each in names)), [])
        usual = _GOOGLES_SEARCHES if self._provider == "google" else _SEARCHES
        searches = usual | (rates[0]["searches"] if rates else {})
        if (given := self._given) and name in (None, self._name):
            rates = [_rates(0, given.input, given.cached, given.cache_write, given.output, {})]
        return [tier | {"searches": searches} for tier in rates]

    def _list_rates(self, name: str, mode: str) -> list[Rates]:
        if not self._provider:
            return []
        premium = _REGIONAL_PREMIUM if self._is_regional and not _WITHOUT_PREMIUM.match(name) else 1
        return _listed(name, self._provider, mode, by_maker=self._provider in _GATEWAYS, premium=premium)

    def rates_by_mode(self) -> dict[str, list[Rates]]:
        """Return the model's rates for each mode, such as a service tier, in which they are not the usual ones."""
        return {mode: rates for mode in MODES if (rates := self.rates(mode=mode)) != self.rates()}

    def cost(self, name: str | None, tokens: Tokens) -> float | None:
        return cost_at(self.rates(name), tokens.model_dump())

    def of_charges(self, charges: list[Charge]) -> float | None:
        return total_cost(charges, lambda charge: self.rates(charge["model"], charge["mode"]))


def listed_price(model: PinnedModel | None) -> Price:
    """Return a function that prices tokens at list prices, for a run that had no job."""

    def price(name: str | None, tokens: Tokens) -> float | None:
        rates = _listed(name or model.name, model.provider, "") if model and model.provider else []
        return cost_at(rates, tokens.model_dump())

    return price


def _rates(
    above: int, fresh: float, cached: float | None, written: float | None, output: float, special: dict[str, float]
) -> Rates:
    return Rates(
        above=above,
        input_tokens=fresh,
        cached_tokens=fresh if cached is None else cached,
        cache_write_tokens=fresh if written is None else written,
        output_tokens=output,
        special={name: max(fresh * times, written or 0) for name, times in _LONG_CACHE_WRITES.items()} | special,
    )


@lru_cache(maxsize=1024)
def _listed(name: str, provider: str, mode: str, *, by_maker: bool = True, premium: float = 1) -> list[Rates]:
    # Imported late: it takes longer to load than the rest of a worker.
    from genai_prices import Usage, calc_price

    maker, _, bare = name.partition("/")
    key, _, value = mode.partition("=")
    times = _SERVICE_TIERS.get(provider, {}).get(value, 1)
    context = {key: value} if mode and times == 1 else None
    for reference, listed_by in ((name, provider), *([(bare, maker)] if bare and by_maker else [])):
        try:
            found = calc_price(Usage(input_tokens=1), reference[:200], provider_id=listed_by, price_context=context)
        except (LookupError, ValueError):
            continue
        prices = {key: price for key, price in vars(found.model_price).items() if price}
        listed = {key: price for key, price in prices.items() if key.endswith("_mtok")}
        searches = {kind: _at(prices[key], 0) for kind in _SEARCHES if (key := f"{kind}_kcount") in prices}
        starts = sorted({0} | {tier.start for price in listed.values() for tier in getattr(price, "tiers", ())})
        factor = times * premium
        tiers = [_tier(start, {key: _at(price, start) * factor for key, price in listed.items()}) for start in starts]
        return [tier | {"searches": searches} for tier in tiers]
    return []


def _tier(start: int, listed: dict[str, float]) -> Rates:
    special = {name: listed[key] for name in SPECIAL if (key := name.replace("_tokens", "_mtok")) in listed}
    cached, written = listed.get("cache_read_mtok"), listed.get("cache_write_mtok")
    return _rates(start, listed.get("input_mtok", 0), cached, written, listed.get("output_mtok", 0), special)


def _at(price: "Decimal | TieredPrices", start: int) -> float:
    if isinstance(price, Decimal):
        return float(price)
    reached = [tier for tier in price.tiers if tier.start <= start]
    return float(max(reached, key=lambda tier: tier.start).price if reached else price.base)
