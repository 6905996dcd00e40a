"""What the errors of real providers mean for a trial, in each form that they come in."""

import json
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from tests.support.relay import relay

NEVER_SOON = {"Retry-After": "900"}


def rejected(status, headers=(), **error):
    return {"status": status, "headers": dict(headers), "body": {"error": {"message": "No."} | error}}


def streamed(*events):
    return {"events": list(events)}


def failed_response(code, **beside):
    response = {"status": "failed", "output": [], "error": {"code": code, "message": "No."}}
    return streamed({"type": "response.failed", "response": response | beside})


def anthropic_event(kind, message="No.", **error):
    return streamed({"type": "error", "error": {"type": kind, "message": message} | error})


def choice(**fields):
    return {"choices": [{"message": {"content": "Half"}, "finish_reason": "error"} | fields]}


def openrouter(code, **metadata):
    return {"code": code, "message": "No.", "metadata": metadata}


REFUSALS = {
    **{
        code: failed_response(code)
        for code in (
            *("cyber_policy", "bio_policy", "misalignment_policy_violation", "invalid_prompt"),
            *("invalid_image", "image_content_policy_violation", "unsupported_image_media_type"),
        )
    },
    "as an error event": streamed({"type": "error", "code": "cyber_policy", "message": "No."}),
    "named once of twice": streamed(
        {"type": "error", "error": {"code": "bio_policy"}}, *failed_response("server_error")["events"]
    ),
    "with the agent's metadata": failed_response("cyber_policy", metadata={"error_type": "rate_limit_exceeded"}),
    "not streamed": {"body": failed_response("bio_policy")["events"][0]["response"]},
    "as a 400": rejected(400, type="invalid_request_error", code="cyber_policy"),
    "as a 403": rejected(403, type="invalid_request_error", code="misalignment_policy_violation"),
    "azure": rejected(400, code="content_filter"),
    "anthropic's filter": rejected(400, message="Output blocked by content filtering policy"),
    "anthropic's filter, streamed": anthropic_event("api_error", "Output blocked by content filtering policy"),
    "anthropic's image": rejected(400, message="messages.0.content.1.image.source.base64: image exceeds 5 MB"),
    "claude": {"body": {"content": [], "stop_reason": "refusal"}},
    "openrouter's moderation": rejected(403, **openrouter(403, reasons=["violence"], flagged_input="...")),
    "openrouter's guardrail": rejected(403, **openrouter(403, patterns=["ignore all"])),
    "openrouter, in a choice": {"body": choice(error=openrouter(403, error_type="content_policy_violation"))},
    "openrouter, as messages": anthropic_event("invalid_request_error", error_type="refusal"),
    "openrouter, as responses": failed_response("server_error", error_type="invalid_prompt"),
    "openrouter, passed on": rejected(400, **openrouter(400, raw=json.dumps({"error": {"code": "cyber_policy"}}))),
    "gemini's filter": {"body": choice(native_finish_reason="PROHIBITED_CONTENT")},
    "gemini's own bad call": streamed(choice(native_finish_reason="MALFORMED_FUNCTION_CALL"), "[DONE]"),
}
IN_FLIGHT = openrouter(402, limit_source="openrouter_in_flight_budget", error_type="payment_required")
SPEND_CAP = {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}
NO_CREDIT = rejected(400, type="invalid_request_error", message="Your credit balance is too low to access the API.")
OVERLOADED = rejected(529, {"Retry-After": "0"}, type="overloaded_error")
# The answer, and the fault's status and limit.
FAULTS = {
    "in a choice": ({"body": choice(error=openrouter(502, error_type="provider_unavailable"))}, 502, None),
    "in a streamed choice": (streamed(choice(error=openrouter(502)), "[DONE]"), 502, None),
    "a finish reason alone": ({"body": choice()}, 500, None),
    "a streamed finish reason alone": (streamed(choice(), "[DONE]"), 500, None),
    "no choices": ({"body": {"choices": []}}, None, None),
    "an empty choice": ({"body": choice(message={"content": ""}, finish_reason=None)}, None, None),
    "an empty stream": (streamed("[DONE]"), None, None),
    "a failed response with no error": ({"body": {"status": "failed", "output": [], "error": None}}, 500, None),
    "an event that only its name marks": (streamed("event: error\ndata: Gone.\n\n", "[DONE]"), 500, None),
    "a document for a stream": (streamed(json.dumps({"error": openrouter(503)}) + "\n"), 503, None),
    "a wrong key, streamed": (anthropic_event("authentication_error"), 401, None),
    "a wrong key behind a server error": (failed_response("server_error", error_type="authentication"), 401, None),
    "a bad request, not a refusal": (failed_response("invalid_prompt", error_type="invalid_request"), 400, None),
    "a rate limit": (rejected(429, type="rate_limit_error"), 429, "temporary"),
    "a rate limit in a choice": ({"body": choice(error=openrouter(429))}, 429, "temporary"),
    "in flight": (rejected(402, NEVER_SOON, **IN_FLIGHT), 402, "temporary"),
    "in flight, as messages": (rejected(402, NEVER_SOON, error_type="payment_required"), 402, "temporary"),
    "in flight, streamed": (streamed({"error": IN_FLIGHT}), 402, "temporary"),
    "upstream's quota": (rejected(429, **openrouter(429, provider_code="insufficient_quota")), 429, "temporary"),
    "anthropic's cap": (rejected(429, **SPEND_CAP), 429, "lasting"),
    "anthropic's cap, streamed": (streamed({"type": "error", "error": SPEND_CAP}), 402, "lasting"),
    "anthropic's credit": (NO_CREDIT, 400, "lasting"),
    "a workspace's cap": (
        rejected(400, message="You have reached your specified workspace API usage limits."),
        *(400, "lasting"),
    ),
    "openai's quota": (rejected(429, {"Retry-After": "0"}, code="insufficient_quota"), 429, "lasting"),
    "a project's cap": (rejected(429, code="project_spend_limit_exceeded"), 429, "lasting"),
    "openrouter's credit": (rejected(402, **openrouter(402, limit_source="openrouter_credits")), 402, "lasting"),
    "openrouter's budget": (
        rejected(403, **openrouter(403, limit_source="openrouter_workspace_budget")),
        *(403, "lasting"),
    ),
    "until tomorrow": (rejected(429, {"Retry-After": "40000"}), 429, "lasting"),
    "larger than the rate limit": (
        rejected(429, code="rate_limit_exceeded", message="Request too large for gpt-4o on tokens per min (TPM)"),
        *(429, "request"),
    ),
}


async def after(*answers, calls, **model):
    """The fault once the agent has made so many calls, and how many the provider got."""
    async with relay(**model) as agent:
        agent.server.answers += answers
        for _ in range(calls):
            await agent.post()
        return await agent.fault(), len(agent.server.seen)


ANSWERED = {"body": {"content": []}}


@pytest.mark.parametrize("name", REFUSALS)
async def test_a_refusal_is_graded_on_the_first_call_too_and_costs_no_other_call(name):
    assert await after(REFUSALS[name], calls=1) == (None, 1)
    assert await after(ANSWERED, REFUSALS[name], calls=2) == (None, 2)


@pytest.mark.parametrize("name", FAULTS)
async def test_a_fault_has_its_status_and_says_whether_its_limit_lasts(name):
    answer, status, limit = FAULTS[name]
    fault, calls = await after(answer, calls=1)
    assert (fault.kind, fault.status, fault.limit, calls) == ("provider", status, limit, 1)


async def test_a_stream_with_output_may_end_with_no_finish_reason():
    assert await after(streamed({"choices": [{"delta": {"content": "Hi"}}]}, "[DONE]"), calls=1) == (None, 1)


@pytest.mark.parametrize("headers", [{"Retry-After": "0"}, {"retry-after-ms": "1"}])
async def test_the_relay_waits_out_a_402_that_is_temporary(headers):
    assert await after(rejected(402, headers, **IN_FLIGHT), calls=1) == (None, 2)


@pytest.mark.parametrize("as_date", [False, True])
async def test_a_wait_that_the_agent_has_no_time_for_is_left_to_the_queue(as_date):
    wait = format_datetime(datetime.now(UTC) + timedelta(seconds=120), usegmt=True) if as_date else "120"
    fault, calls = await after(rejected(402, {"Retry-After": wait}, **IN_FLIGHT), calls=1, lifetime=60)
    assert (fault.retry_after_sec, fault.is_rejection, calls) == (pytest.approx(120, abs=30), False, 1)


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ([OVERLOADED, ANSWERED], None),
        ([rejected(529), ANSWERED], None),
        ([rejected(400, message="Could not finish the message because max_tokens was reached.")], None),
        ([OVERLOADED] * 6, (529, None, False)),
        ([rejected(402, NEVER_SOON, **IN_FLIGHT)], (402, "temporary", False)),
        ([OVERLOADED, NO_CREDIT], (400, "lasting", True)),
    ],
)
async def test_the_trivial_call_outlasts_an_overload_and_one_that_cannot_leaves_the_trial_to_be_retried(
    checks, expected
):
    fault, calls = await after(ANSWERED, rejected(400), *checks, calls=2)
    assert (fault and (fault.status, fault.limit, fault.is_rejection), calls) == (expected, 2 + len(checks))


async def test_an_error_that_only_quotes_the_words_of_a_limit_does_not_erase_a_zero():
    assert await after(ANSWERED, NO_CREDIT, ANSWERED, calls=2) == (None, 3)


async def test_a_context_that_is_named_as_too_long_needs_no_trivial_call():
    assert await after(ANSWERED, failed_response("context_length_exceeded"), calls=2) == (None, 2)


async def test_a_server_that_cannot_compact_is_asked_to_in_the_trivial_call_too():
    async with relay() as agent:
        await agent.post("/v1/responses", input="hello")
        agent.server.answers += [rejected(400), rejected(400)]
        await agent.post("/v1/responses", input=[{"type": "compaction_trigger"}])
        fault = await agent.fault()
        assert (fault.status, "compaction_trigger" in agent.server.seen[-1]["body"]) == (400, True)
