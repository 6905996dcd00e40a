"""The model relay by itself, on loopback."""

import json

import anyio
import httpx
import pytest

from tests.support.certificates import certificate_for
from tests.support.models import KEY
from tests.support.relay import ASK, relay
from tests.support.waiting import until

USED = {"input_tokens": 1000, "cached_tokens": 400, "cache_write_tokens": 0, "output_tokens": 50}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", ["/v1/messages", "/v1/chat/completions", "/api/v1/chat/completions", "/v1/responses"])
async def test_each_api_is_relayed_with_the_real_key_and_metered(path, stream):
    async with relay() as agent:
        response = await agent.http.post(
            f"{path}?beta=true", json=ASK | {"stream": stream}, headers={"anthropic-beta": "x", "openai-project": "p"}
        )
        call = await agent.event("call")
    assert (response.status_code, "Scripted answer" in response.text) == (200, True)
    assert (call["tokens"], call["cost_usd"], call["error"], call["unmetered"]) == (USED, 1, None, False)
    ((target, headers),) = [(seen["path"], seen["headers"]) for seen in agent.server.seen]
    assert target == f"/base{path.removeprefix('/api')}?beta=true"
    assert (headers["authorization"], headers["anthropic-beta"]) == (f"Bearer {KEY}", "x")
    assert not {"x-api-key", "openai-project"} & headers.keys()


async def test_a_stream_is_passed_on_as_it_comes_and_is_paid_for_if_the_agent_hangs_up():
    async with relay() as agent:
        request = agent.http.stream("POST", "/v1/messages", json=ASK | {"stream": True}, headers={"x-script": "slow"})
        async with request as response:
            assert "message_start" in await anext(response.aiter_text())
        agent.server.released.set()
        assert (await agent.event("call"))["tokens"] == USED


@pytest.mark.parametrize(
    ("faults", "stream", "status"),
    [
        ("status=401", False, 401),
        ("status=503", True, 503),
        ("error", True, 500),
        ("error", False, 500),
        ("cut", True, None),
        ("cut", False, None),
    ],
)
async def test_a_failure_is_told_by_status(faults, stream, status):
    async with relay() as agent:
        try:
            await agent.post(faults=faults, stream=stream)
        except httpx.TransportError:
            assert faults == "cut"
        call, standing = await agent.event("call"), await agent.standing()
    assert (call["status"], standing["last_failure"]["status"], standing["succeeded"]) == (status, status, 0)


@pytest.mark.parametrize(("name", "called"), [("m[1m]", "m"), ("m", "the-agents-own-name-for-it")])
async def test_a_wrong_key_is_the_providers_fault_whatever_the_agent_calls_the_model(name, called):
    async with relay(name=name, key="sk-wrong", allowance=5 if called == "m" else None) as agent:
        await agent.post(model=called)
        assert (await agent.fault()).status == 401


@pytest.mark.parametrize("out_of_credit", [False, True])
async def test_a_trivial_call_tells_an_empty_account_from_a_request_that_was_too_long(out_of_credit):
    async with relay() as agent:
        await agent.post()
        await agent.post(faults="status=400")
        agent.server.key = "another" if out_of_credit else KEY
        fault, control = await agent.fault(), await agent.event("call", 3)
    assert (fault and fault.status, control["control"]) == (400 if out_of_credit else None, True)


async def test_an_agent_cannot_erase_its_score_by_ending_in_an_api_that_the_provider_lacks():
    async with relay() as agent:
        await agent.post("/v1/chat/completions")
        agent.server.answers.append({"status": 404, "body": "No such path."})
        await agent.post("/v1/messages")
        assert (await agent.fault(), agent.server.seen[-1]["path"]) == (None, "/base/v1/chat/completions")


async def test_a_200_that_is_no_answer_of_the_api_is_a_failure():
    async with relay() as agent:
        await agent.post(faults="sign-in-page")
        assert (await agent.fault()).kind == "provider"


@pytest.mark.parametrize(
    ("how", "kind"), [({}, "provider"), ({"allowance": 1, "may_ask_for_more": True}, "infrastructure")]
)
async def test_an_agent_that_gives_up_waiting_is_not_scored(how, kind):
    async with relay(**how) as agent:
        await agent.post()
        async with anyio.create_task_group() as group:
            group.start_soon(agent.post, "/v1/messages", "hang")
            await (
                agent.event("needs_more")
                if how
                else anyio.to_thread.run_sync(until, lambda: len(agent.server.seen) == 2)
            )
            group.cancel_scope.cancel()
        await agent.http.aclose()
        while not any(given for key, given in (await agent.standing()).items() if key.startswith("gave_up")):
            await anyio.lowlevel.checkpoint()
        assert (await agent.fault()).kind == kind


async def test_a_provider_that_cannot_be_reached_is_a_502_with_no_status_of_its_own():
    async with relay(api_root="http://127.0.0.1:1/v1") as agent:
        assert (await agent.post()).status_code == 502
        assert (await agent.standing())["last_failure"]["status"] is None


async def test_a_provider_that_says_when_to_come_back_is_asked_again():
    async with relay() as agent:
        assert (await agent.post(faults="status=429,retry-after=0")).status_code == 429
        assert len(agent.server.seen) == 6


async def test_a_key_that_the_provider_quotes_does_not_reach_the_agent():
    async with relay(key="sk-wrong-0123456789") as agent:
        response, call = await agent.post(), await agent.event("call")
    assert (response.status_code, "[REDACTED]" in response.text) == (401, True)
    assert "0123456789" not in response.text + json.dumps(call)


async def test_only_model_calls_with_the_live_token_are_relayed():
    async with relay() as agent:
        http = agent.http
        refused = [
            await http.post("/v1/messages", json=ASK, headers={"x-api-key": "another"}),
            await http.post("/v1/files", json=ASK),
            await http.post("/v1/messages/batches", json=ASK),
            await http.get("/v1/models/%2e%2e/files"),
            await http.post("/v1/messages", content=b"\x1f\x8b"),
            await agent.post("/v1/responses", background=True),
            await http.post("/v1/messages", content=bytes(33 * 1024 * 1024)),
        ]
        assert ([each.status_code for each in refused], agent.server.seen) == ([401, 404, 404, 404, 400, 400, 413], [])
        assert (await http.get("/v1/models")).json()["data"]
        assert (await agent.post("/v1/messages/count_tokens")).json() == {"input_tokens": 1000}
        assert (await agent.standing(revoke=0))["calls"] == 0
        assert (await agent.post()).status_code == 401


async def test_the_token_dies_by_itself_when_no_worker_revokes_it():
    async with relay(lifetime=0) as agent:
        assert ((await agent.post()).status_code, agent.server.seen) == (401, [])


async def test_a_cost_that_the_provider_reports_is_taken_and_an_unknown_one_is_null():
    async with relay(rates=[]) as agent:
        for faults in ("cost=0.25", "", "no-usage"):
            await agent.post("/v1/chat/completions", faults)
        calls = [await agent.event("call", number) for number in (1, 2, 3)]
    assert [(call["cost_usd"], call["tokens"]) for call in calls] == [(0.25, USED), (None, USED), (None, None)]


async def test_past_its_allowance_no_call_starts_and_no_other_model_is_called():
    async with relay(allowance=1.5) as agent:
        statuses = [(await agent.post(**body)).status_code for body in ({"model": "dearer"}, {}, {}, {})]
        standing = await agent.standing()
    assert (statuses, standing["spent_usd"], standing["ran_out"]) == ([400, 200, 200, 402], 2, True)


@pytest.mark.parametrize(
    "naming",
    [
        {"models": ["dearer"]},
        {"fallbacks": [{"model": "dearer"}]},
        {"fallbacks": "default"},
        {"tools": [{"type": "advisor_20260301", "name": "advisor", "model": "dearer"}]},
    ],
)
async def test_under_a_spend_limit_a_request_cannot_bring_in_another_model(naming):
    async with relay(allowance=5) as agent:
        assert ((await agent.post(**naming)).status_code, agent.server.seen) == (400, [])


async def test_a_provider_that_reports_no_usage_cannot_be_called_without_end():
    async with relay(allowance=0.1) as agent:
        assert [(await agent.post(faults="no-usage")).status_code for _ in range(2)] == [200, 402]


async def test_a_call_waits_for_more_allowance_where_it_may_ask():
    async with relay(allowance=0.5, may_ask_for_more=True) as agent, anyio.create_task_group() as group:
        await agent.post()
        group.start_soon(agent.post)
        assert ((await agent.event("needs_more"))["spent_usd"], len(agent.server.seen)) == (1, 1)
        await agent.proxy.send({"allowance": 3})
        assert (await agent.event("call", 2))["status"] == 200


async def test_the_key_goes_only_to_a_server_with_a_trusted_certificate():
    (certificate, key), (other, _) = certificate_for("localhost"), certificate_for("localhost")
    async with relay(key + certificate, trusted=certificate.encode()) as agent:
        assert (await agent.post()).status_code == 200
    async with relay(key + certificate, trusted=other.encode()) as agent:
        assert ((await agent.post()).status_code, agent.server.seen) == (502, [])
