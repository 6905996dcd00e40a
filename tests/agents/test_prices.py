"""What a call costs, from the usage that a provider reports to the attempt's total."""

import pytest

from tests.support.relay import relay
from trialyard.agents.catalog import providers
from trialyard.domain.jobs.pins import PinnedModel, Setup
from trialyard.domain.jobs.prices import Prices
from trialyard.domain.jobs.profiles import NO_AGENT
from trialyard.domain.redaction.redactor import Redactor
from trialyard.runner.proxy_monitor import ProxyLogTotals

# USD for a million: Sonnet 3 in and 15 out, Opus 5 and 25, GPT-5.1 1.25 and 10.
SONNET, OPUS, GPT = "anthropic/claude-sonnet-4-5", "anthropic/claude-opus-4-8", "openai/gpt-5.1"
# On Bedrock, Nova Pro is 0.8 and 3.2, and Sonnet a tenth more in one region. Gemini 2.5 Flash is 0.3 and 2.5.
NOVA, FLASH = "bedrock/us.amazon.nova-pro-v1:0", "gemini/gemini-2.5-flash"
PROFILE = "bedrock/arn:aws:bedrock:us-east-1:1:inference-profile/{}.anthropic.claude-sonnet-4-5-20250929-v1:0"
CONVERSED = {"stopReason": "end_turn", "usage": {"inputTokens": 1000, "outputTokens": 100}}
PLAIN = {"input_tokens": 1000, "output_tokens": 100}
UNANSWERED = {"input_tokens": 1000, "output_tokens": 0}
WRITES = {"cache_creation_input_tokens": 3000, "cache_creation": {"ephemeral_1h_input_tokens": 2000}}
FOR_12_HOURS = {"cache_write_tokens": 1000, "cache_write_tokens_details": {"ttl_12h_tokens": 1000}}
SEARCHES = {"server_tool_use": {"web_search_requests": 3, "web_fetch_requests": 5}}
COMPACTION = {"type": "compaction", "input_tokens": 180_000, "output_tokens": 3000}


def whole(usage, **beside):
    return {"body": {"content": [], "usage": usage} | beside}


def streamed(first, last):
    start, delta = {"type": "message_start", "message": {"usage": first}}, {"type": "message_delta", "usage": last}
    return {"events": [start, delta, {"type": "message_stop"}]}


def after(*runs):
    return PLAIN | {"iterations": [*runs, {"type": "message"} | PLAIN]}


def fallen_back(category):
    runs = [
        {"type": "message", "model": "claude-opus-4-8"} | UNANSWERED,
        {"type": "fallback_message", "model": "claude-sonnet-4-5"} | PLAIN,
    ]
    return whole(PLAIN | {"iterations": runs}, content=[{"type": "fallback", "trigger": {"category": category}}])


def searched(*actions, **beside):
    output = [{"type": "web_search_call", "action": {"type": action}} for action in actions]
    response = {"output": [*output, {"type": "message"}], "usage": PLAIN} | beside
    return {"events": [{"type": "response.completed", "response": response}]}


def grounded(*queries):
    grounding = {"candidates": [{"groundingMetadata": {"webSearchQueries": queries}}]}
    return {"events": [grounding, grounding, generated()["body"]]}


def generated(**usage):
    counts = {"promptTokenCount": 1000, "candidatesTokenCount": 40, "thoughtsTokenCount": 60}
    return {"body": {"candidates": [{"finishReason": "STOP"}], "usageMetadata": counts | usage}}


# The model, the answer, its cost in millionths of a dollar, and its input tokens.
CALLS = {
    "writes for an hour": (SONNET, whole(PLAIN | WRITES), 4500 + 3750 + 12_000, 4000),
    "writes for an hour, streamed": (SONNET, streamed(PLAIN | WRITES, {"output_tokens": 100}), 20_250, 4000),
    "writes for 12 hours": (GPT, whole(PLAIN | {"input_tokens_details": FOR_12_HOURS}), 3125 + 1000, 1000),
    "compaction": (SONNET, streamed(PLAIN, after(COMPACTION)), 4500 + 540_000 + 45_000, 181_000),
    "two runs that are long only together": (SONNET, whole(after(COMPACTION, COMPACTION)), 1_174_500, 361_000),
    "an advisor": (SONNET, whole(after({"type": "advisor_message", "model": "claude-opus-4-8"} | PLAIN)), 12_000, 2000),
    "a fallback after a free refusal": (OPUS, fallen_back("cyber"), 4500, 2000),
    "a fallback after a billed refusal": (OPUS, fallen_back("bio"), 9500, 2000),
    "a free refusal": (OPUS, whole(UNANSWERED, stop_reason="refusal", stop_details={"category": "cyber"}), 0, 1000),
    "fast mode": (OPUS, whole(PLAIN | {"speed": "fast"}), 15_000, 1000),
    "kept in the US": (OPUS, whole(PLAIN | {"inference_geo": "us"}), 8250, 1000),
    "priority": (GPT, whole(PLAIN, service_tier="priority"), 4500, 1000),
    "flex": (GPT, whole(PLAIN, service_tier="flex"), 1125, 1000),
    "gemini's thoughts and cache": (FLASH, generated(cachedContentTokenCount=500), 150 + 15 + 250, 1000),
    "gemini's priority": (FLASH, generated(serviceTier="priority"), 550 * 1.8, 1000),
    "a global profile's ARN": (PROFILE.format("global"), {"body": CONVERSED}, 4500, 1000),
    "a regional profile's ARN": (PROFILE.format("us"), {"body": CONVERSED}, 4950, 1000),
    "converse's priority": (NOVA, {"body": CONVERSED | {"serviceTier": {"type": "priority"}}}, 1120 * 1.75, 1000),
    "flex in a header": (NOVA, {"body": CONVERSED, "headers": {"X-Amzn-Bedrock-Service-Tier": "flex"}}, 560, 1000),
    "claude's searches": (SONNET, streamed(PLAIN, SEARCHES), 4500 + 30_000, 1000),
    "searches in the US": (OPUS, whole(PLAIN | SEARCHES | {"inference_geo": "us"}), 8250 + 30_000, 1000),
    "searches and compaction": (SONNET, whole(after(COMPACTION) | SEARCHES), 589_500 + 30_000, 181_000),
    "searches but not pages": (GPT, searched("search", "open_page", "search"), 2250 + 20_000, 1000),
    "openai's own count": (GPT, searched("search", tool_usage={"web_search": {"num_requests": 4}}), 42_250, 1000),
    "a search at flex": (GPT, searched("search", service_tier="flex"), 1125 + 10_000, 1000),
    "a search with no listed price": ("openai/gpt-5.1-codex-mini", searched("search"), 450 + 10_000, 1000),
    "a search of files": (GPT, searched(output=[{"type": "file_search_call"}]), 2250 + 2500, 1000),
    "a grounded prompt": (FLASH, grounded("a", "b"), 550 + 35_000, 1000),
    "gemini 3's queries": ("gemini/gemini-3-flash-preview", grounded("a", "", "b"), 800 + 28_000, 1000),
    "audio": (
        "openai/gpt-audio",
        whole({"prompt_tokens": 1000, "completion_tokens": 0, "prompt_tokens_details": {"audio_tokens": 600}}),
        400 * 2.5 + 600 * 32,
        1000,
    ),
}


async def charged(model, answer, **given):
    """The attempt's usage, and what the relay took from its allowance."""
    provider, name = model.split("/", 1)
    setup = Setup(profile=NO_AGENT, provider=providers()[provider], **given)
    prices = Prices(PinnedModel(provider=provider, name=name), setup)
    ledger = ProxyLogTotals(prices, Redactor([]))
    paths = {"gemini": f"/v1beta/models/{name}:generateContent", "bedrock": f"/model/{name}/converse"}
    rates = {"rates": prices.rates(), "rates_by_mode": prices.rates_by_mode()}
    async with relay(name=name, api=setup.provider.api, **rates) as agent:
        agent.server.answers.append(answer)
        await agent.post(paths.get(provider, "/v1/messages"), model=name, messages=[])
        ledger.add(await agent.event("call"))
        return ledger.usage, (await agent.standing())["spent_usd"]


@pytest.mark.parametrize(
    ("model", "location", "input_price"),
    [
        ("azure/gpt-4.1", "", 2),
        ("litellm_proxy/anthropic/claude-opus-4-8", "", 5),
        ("fireworks_ai/gpt-oss-120b", "", 0.15),
        ("vertex_ai/claude-sonnet-4-5@20250929", "global", 3),
        ("vertex_ai/claude-sonnet-4-5@20250929", "us-east5", 3.3),
        ("vertex_ai/gemini-2.5-flash", "us-east5", 0.3),
        ("hosted_vllm/openai/gpt-4.1", "", None),
    ],
)
def test_a_model_has_the_price_of_the_place_that_serves_it(model, location, input_price):
    pinned = PinnedModel.parse(model)
    setup = Setup(profile=NO_AGENT, provider=providers()[pinned.provider].with_settings({"location": location}))
    rates = Prices(pinned, setup).rates()
    assert (rates[0]["input_tokens"] if rates else None) == pytest.approx(input_price)


@pytest.mark.parametrize("name", CALLS)
async def test_each_kind_of_token_and_search_has_its_listed_price(name):
    model, answer, cost, input_tokens = CALLS[name]
    usage, spent = await charged(model, answer)
    assert (usage.cost_usd * 1e6, usage.tokens.input_tokens) == (pytest.approx(cost), input_tokens)
    assert spent == usage.cost_usd or len(usage.models) > 1


async def test_with_a_jobs_own_prices_a_write_for_an_hour_costs_twice_the_input():
    usage, _ = await charged(SONNET, whole(PLAIN | WRITES), prices={"input": 4, "output": 0, "cache_write": 5})
    assert usage.cost_usd * 1e6 == pytest.approx(1000 * 4 + 1000 * 5 + 2000 * 8)


async def test_a_search_is_charged_beside_a_jobs_own_prices():
    usage, spent = await charged("anthropic/unlisted", whole(PLAIN | SEARCHES), prices={"input": 4, "output": 0})
    assert (usage.cost_usd, spent) == pytest.approx((0.034, 0.034))
