"""The relay on Gemini's API and Bedrock's, on loopback. Their makers' own clients check what it reads and signs."""

import json
import os
import re

import anyio
import botocore.session
import httpx
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.config import Config
from botocore.credentials import Credentials
from botocore.exceptions import EventStreamError

from tests.support.model_server import aws_frame, chunk_of
from tests.support.models import KEY
from tests.support.relay import ASK, TOKEN, relay
from trialyard.egress.relay.responses import take_aws_messages

USED = {"input_tokens": 1000, "cached_tokens": 400, "cache_write_tokens": 0, "output_tokens": 50}
GEMINI = {"api": "gemini", "root": "/v1beta", "key_header": "x-goog-api-key"}
BEDROCK = {"api": "bedrock", "root": "", "region": "eu-west-1"}
SECRET, SESSION = "wJalrXUtnFEMI/K7MDENG/bPxRfiCY", "IQoJb3JpZ2lu/session+token=="
ARN = "arn:aws:bedrock:eu-west-1:123456789012:inference-profile/eu.anthropic.claude-sonnet-4-5-20250929-v1:0"
GENERATE, STREAM = "/v1beta/models/m:generateContent", "/v1beta/models/m:streamGenerateContent?alt=sse"
COMPATIBLE = "/v1beta/openai/chat/completions"
CONVERSE, CONVERSE_STREAM = "/model/m/converse", "/model/m/converse-stream"
INVOKE, INVOKE_STREAM = "/model/m/invoke", "/model/m/invoke-with-response-stream"
HELLO = [{"role": "user", "content": [{"text": "hello"}]}]


@pytest.fixture(autouse=True)
def _no_developers_settings(monkeypatch, tmp_path):
    for name in filter(re.compile(r"AWS_|ANTHROPIC_|GOOGLE_|GEMINI_|\w+_PROXY$", re.I).match, list(os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


def relay_for(path, **model):
    return relay(**(GEMINI if path.startswith("/v1") else BEDROCK) | model)


def post(agent, path, **body):
    return agent.http.post(path, json=(ASK if "/openai/" in path else {"messages": HELLO}) | body)


def boto(agent):
    keys = {"aws_access_key_id": TOKEN, "aws_secret_access_key": "any", "aws_session_token": "the-agents-own"}
    config = Config(retries={"total_max_attempts": 1})
    session = botocore.session.Session()
    return session.create_client("bedrock-runtime", "us-east-1", endpoint_url=agent.proxy.url, config=config, **keys)


def assert_signed(seen, session_token):
    headers = seen["headers"]
    scope, names, signature = re.fullmatch(
        r"AWS4-HMAC-SHA256 Credential=(\S+), SignedHeaders=(\S+), Signature=(\w+)", headers["authorization"]
    ).groups()
    signed = {name: headers[name] for name in names.split(";")}
    request = AWSRequest("POST", f"http://{headers['host']}{seen['path']}", signed, seen["body"].encode())
    request.context["timestamp"] = headers["x-amz-date"]
    aws = SigV4Auth(Credentials(KEY, SECRET, session_token), "bedrock", "eu-west-1")
    assert signature == aws.signature(aws.string_to_sign(request, aws.canonical_request(request)), request)
    assert (scope, signed.get("x-amz-security-token")) == (aws.scope(request), session_token)
    assert {"host", *(name for name in headers if name.startswith("x-amz-"))} <= signed.keys()


@pytest.mark.parametrize("stream", [False, True])
async def test_googles_client_is_relayed_and_its_thoughts_and_cache_are_metered(stream):
    # Imported late: it takes seconds, which each process that collects the tests would pay.
    from google import genai

    async with relay(**GEMINI, allowance=5) as agent:
        models = genai.Client(api_key=TOKEN, http_options={"base_url": agent.proxy.url}).aio.models
        if stream:
            answers = [each async for each in await models.generate_content_stream(model="m", contents="hello")]
        else:
            answers = [await models.generate_content(model="m", contents="hello")]
        call = await agent.event("call")
    assert (answers[0].text, answers[-1].usage_metadata.total_token_count) == ("Scripted answer.", 1050)
    assert (call["model"], call["tokens"], call["cost_usd"], call["error"]) == ("m", USED, 1, None)
    (seen,) = agent.server.seen
    assert (seen["path"], seen["headers"]["x-goog-api-key"]) == (STREAM if stream else GENERATE, KEY)


async def test_a_token_in_the_query_is_taken_and_nothing_that_hides_the_usage_is_sent_on():
    hiding = {"x-api-key": "", "x-goog-fieldmask": "candidates", "x-http-method-override": "DELETE"}
    async with relay(**GEMINI) as agent:
        url = f"{STREAM}&fields=candidates&$httpMethod=DELETE&key="
        statuses = [
            (await agent.http.post(url + key, json={"messages": HELLO}, headers=hiding)).status_code
            for key in ("x", TOKEN)
        ]
    (seen,) = agent.server.seen
    assert (statuses, seen["path"], hiding.keys() & seen["headers"].keys()) == ([401, 200], STREAM, set())


@pytest.mark.parametrize(("path", "model"), [(COMPATIBLE, "models/m"), ("/openai/v1/chat/completions", "m")])
async def test_a_providers_copy_of_chat_gets_the_key_as_a_bearer_token(path, model):
    async with relay_for(path, allowance=5) as agent:
        await post(agent, path, model=model, stream=True)
        assert (await agent.event("call"))["cost_usd"] == 1
    assert [(seen["path"], seen["headers"]["authorization"]) for seen in agent.server.seen] == [(path, f"Bearer {KEY}")]


@pytest.mark.parametrize(("model", "session_token"), [("us.amazon.nova-pro-v1:0", None), (ARN, SESSION)])
async def test_botocore_is_relayed_in_each_operation_with_a_signature_that_it_would_have_made(model, session_token):
    def call_each(client):
        body = json.dumps({"anthropic_version": "bedrock-2023-05-31", "messages": ASK["messages"]})
        return [
            client.converse(modelId=model, messages=HELLO),
            list(client.converse_stream(modelId=model, messages=HELLO)["stream"]),
            client.invoke_model(modelId=model, body=body)["body"].read(),
            list(client.invoke_model_with_response_stream(modelId=model, body=body)["body"]),
        ]

    key = "\n".join(filter(None, [KEY, SECRET, session_token]))
    async with relay(**BEDROCK, name=model, key=key, allowance=5) as agent:
        answers = await anyio.to_thread.run_sync(call_each, boto(agent))
        calls = [await agent.event("call", number) for number in (1, 2, 3, 4)]
    assert ["Scripted answer." in repr(answer) for answer in answers] == [True] * 4
    assert [(call["model"], call["tokens"], call["cost_usd"], call["error"]) for call in calls] == [
        (model, USED, 1, None)
    ] * 4
    assert [seen["model"] for seen in agent.server.seen] == [model] * 4
    for seen in agent.server.seen:
        assert_signed(seen, session_token)


async def test_anthropics_bedrock_client_is_relayed_with_a_bedrock_key():
    from anthropic import AsyncAnthropicBedrock

    async with relay(**BEDROCK, name=ARN, allowance=5) as agent:
        client = AsyncAnthropicBedrock(api_key=TOKEN, aws_region="us-east-1", base_url=agent.proxy.url)
        async with client, client.messages.stream(model=ARN, max_tokens=9, messages=ASK["messages"]) as stream:
            assert await stream.get_final_text() == "Scripted answer."
        assert (await agent.event("call"))["tokens"] == USED
    assert agent.server.seen[0]["headers"]["authorization"] == f"Bearer {KEY}"


async def test_botocore_and_the_relay_read_the_same_error_in_a_stream():
    async with relay(**BEDROCK) as agent:
        agent.server.answers.append(in_stream("throttlingException", "Too many tokens."))
        client = boto(agent)
        with pytest.raises(EventStreamError, match="Too many tokens"):
            await anyio.to_thread.run_sync(lambda: list(client.converse_stream(modelId="m", messages=HELLO)["stream"]))
        assert (await agent.fault()).message == "the provider answered 429: Too many tokens."


def test_an_event_stream_is_read_however_it_is_split_and_not_past_damage():
    whole = aws_frame("one", {"a": 1}) + aws_frame("two", {})

    def read(data):
        pending, found = bytearray(), []
        for byte in data:
            pending.append(byte)
            found += [(headers[":event-type"], payload) for headers, payload in take_aws_messages(pending)]
        return found

    assert read(whole) == [("one", b'{"a": 1}'), ("two", b"{}")]
    assert [
        at for at in range(len(whole)) if len(read(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])) > 1
    ] == []


@pytest.mark.parametrize(
    ("model", "free", "refused"),
    [
        (
            GEMINI,
            ["POST /v1beta/models/m:countTokens", "GET /v1beta/models", "GET /v1beta/openai/models"],
            [
                *("POST /v1beta/cachedContents", "POST /upload/v1beta/files", "GET /v1beta/files"),
                *("POST /v1beta/models/m:batchGenerateContent", "POST /v1beta/models/m:predictLongRunning"),
                *("POST /v1beta/openai/batches", "GET /v1beta/models/%2e%2e/files", "POST /v1/messages"),
            ],
        ),
        (
            BEDROCK | {"key": f"{KEY}\n{SECRET}"},
            ["POST /model/m/count-tokens"],
            [
                *("POST /", "POST /async-invoke", "GET /async-invoke", "POST /guardrail/g/version/1/apply"),
                *("GET /inference-profiles", "POST /model/%2e%2e/invoke", "GET /model/m/invoke", "POST /v1/messages"),
                "POST /model/m/invoke-with-bidirectional-stream",
            ],
        ),
    ],
    ids=["gemini", "bedrock"],
)
async def test_the_credential_opens_nothing_but_the_model(model, free, refused):
    async with relay(**model) as agent:
        statuses = {line: (await agent.http.request(*line.split(), json=ASK)).status_code for line in refused}
        assert (statuses, agent.server.seen) == (dict.fromkeys(refused, 404), [])
        for line in free:
            await agent.http.request(*line.split(), json=ASK)
        assert ([f"{seen['method']} {seen['path']}" for seen in agent.server.seen]) == free
        assert (await agent.standing())["calls"] == 0


@pytest.mark.parametrize(("model", "root", "path"), [(GEMINI, "/v1beta", GENERATE), ({}, "/api/v1", "/v1/messages")])
async def test_a_client_may_add_the_version_to_a_base_url_that_has_it(model, root, path):
    async with relay(**model) as agent:
        for target in (path, root + path):
            await agent.http.post(target, json={"messages": HELLO} if model else ASK)
        plain, doubled = (seen["path"] for seen in agent.server.seen)
        assert (doubled, (await agent.standing())["calls"]) == (plain, 2)


async def test_a_signed_call_stays_the_operation_that_its_path_names():
    async with relay(**BEDROCK, key=f"{KEY}\n{SECRET}") as agent:
        headers = {"x-amz-target": "Another.Operation"}
        await agent.http.post("/model/m%2F..%2F..%2Fother/invoke?Action=Other", json=ASK, headers=headers)
    (seen,) = agent.server.seen
    assert (seen["path"], "x-amz-target" in seen["headers"]) == ("/model/m%2F..%2F..%2Fother/invoke", False)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (GENERATE.replace("/m:", "/dearer:"), {}),
        (GENERATE, {"model": "models/dearer"}),
        (COMPATIBLE, {"model": "dearer"}),
        ("/model/dearer/converse", {}),
        (CONVERSE, {"additionalModelRequestFields": {"fallbacks": [{"model": "dearer"}]}}),
        (INVOKE, {"fallbacks": [{"model": "dearer"}]}),
    ],
)
async def test_under_a_spend_limit_no_other_model_is_called(path, body):
    async with relay_for(path, allowance=5) as agent:
        assert ("not dearer" in (await post(agent, path, **body)).text, agent.server.seen) == (True, [])


async def test_no_part_of_an_access_key_that_aws_quotes_reaches_the_agent():
    quoted = json.dumps({"message": f"{KEY} {SECRET} x-amz-security-token:{SESSION}"})
    async with relay(**BEDROCK, key=f"{KEY}\n{SECRET}\n{SESSION}") as agent:
        agent.server.answers += [{"status": 403, "body": text} for text in (quoted, quoted.replace("/", "\\/"))]
        said = [(await post(agent, CONVERSE)).json()["message"] for _ in range(2)]
        said.append((await agent.event("call"))["error"])
    assert said == ["[REDACTED] [REDACTED] x-amz-security-token:[REDACTED]"] * 3


def finished(reason="STOP", **usage):
    return {"candidates": [{"finishReason": reason}], "usageMetadata": {"promptTokenCount": 1000} | usage}


def modality(**counts):
    return [{"modality": name, "tokenCount": number} for name, number in counts.items()]


COUNTED = {"inputTokenCount": 600, "cacheReadInputTokenCount": 400, "outputTokenCount": 50}
IN_HEADERS = {
    f"X-Amzn-Bedrock-{name}-Token-Count": count
    for name, count in (("Input", "600"), ("Cache-Read-Input", "400"), ("Output", "50"))
}
WRITTEN = {"inputTokens": 100, "cacheReadInputTokens": 400, "cacheWriteInputTokens": 500, "outputTokens": 50}
WRITTEN |= {"cacheDetails": [{"ttl": "1h", "inputTokens": 300}, {"ttl": "5m", "inputTokens": 200}]}
CACHED = {"cachedContentTokenCount": 400, "candidatesTokenCount": 50}
CHAT_USAGE = {"prompt_tokens": 1000, "completion_tokens": 20, "total_tokens": 1050}
# The path, the answer, and how its tokens differ from USED.
USAGES = {
    "gemini's stream as an array": (STREAM.partition("?")[0], {"body": [finished(None), finished(**CACHED)]}, {}),
    "what gemini's own tools read": (
        *(GENERATE, {"body": finished(**CACHED, toolUsePromptTokenCount=70)}),
        {"input_tokens": 1070},
    ),
    "audio, some of it cached": (
        GENERATE,
        {"body": finished(**CACHED, promptTokensDetails=modality(AUDIO=700), cacheTokensDetails=modality(AUDIO=400))},
        {"input_audio_tokens": 300},
    ),
    "thoughts that are only in the total": (
        *(COMPATIBLE, {"body": {"choices": [{"finish_reason": "stop"}], "usage": CHAT_USAGE}}),
        {"cached_tokens": 0},
    ),
    "converse's cache writes": (
        *(CONVERSE, {"body": {"stopReason": "end_turn", "usage": WRITTEN}}),
        {"cache_write_tokens": 500, "cache_write_1h_tokens": 300},
    ),
    "a model with an API of its own": (INVOKE, {"body": {"generation": "Hi"}, "headers": IN_HEADERS}, {}),
    "the same, streamed": (INVOKE_STREAM, {"events": [chunk_of({"amazon-bedrock-invocationMetrics": COUNTED})]}, {}),
}


@pytest.mark.parametrize("name", USAGES)
async def test_each_form_of_usage_is_metered(name):
    path, answer, differences = USAGES[name]
    async with relay_for(path) as agent:
        agent.server.answers.append(answer)
        await post(agent, path)
        call = await agent.event("call")
    assert ([charge["tokens"] for charge in call["charges"]], call["error"]) == ([USED | differences], None)


def google_error(status, message="No.", *details):
    return {"error": {"code": status, "message": message, "details": list(details)}}


def from_google(status, *said):
    return {"status": status, "body": google_error(status, *said)}


def quota(name, delay):
    return from_google(429, "You exceeded your quota.", {"violations": [{"quotaId": name}]}, {"retryDelay": delay})


def from_aws(status, kind, message="No."):
    return {"status": status, "headers": {"x-amzn-ErrorType": f"{kind}:http://a.test/"}, "body": {"message": message}}


def in_stream(kind, message="No.", **fields):
    return {"events": [("messageStart", {"role": "assistant"}), (kind, {"message": message} | fields)]}


PASSED_ON = "The model returned the following errors: "
BLOCKED = {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}
REFUSALS = {
    "a blocked prompt": (GENERATE, {"body": BLOCKED}),
    "a blocked prompt, streamed": (STREAM, {"events": [BLOCKED]}),
    "a safety stop": (STREAM, {"events": [{"candidates": [{"finishReason": "SAFETY"}]}]}),
    "gemini's own bad call": (GENERATE, {"body": finished("MALFORMED_FUNCTION_CALL")}),
    "an image": (GENERATE, from_google(400, "Unable to process input image. Please retry.")),
    "a guardrail": (CONVERSE, {"body": {"stopReason": "guardrail_intervened"}}),
    "a guardrail, streamed": (CONVERSE_STREAM, {"events": [("messageStop", {"stopReason": "guardrail_intervened"})]}),
    "a guardrail of InvokeModel": (INVOKE, {"body": {"amazon-bedrock-guardrailAction": "INTERVENED"}}),
    "the same, streamed": (INVOKE_STREAM, {"events": [chunk_of({"amazon-bedrock-guardrailAction": "INTERVENED"})]}),
    "claude's filter": (
        INVOKE_STREAM,
        in_stream("validationException", f"{PASSED_ON}Output blocked by content filtering policy"),
    ),
    "nova's own bad call": (
        CONVERSE,
        from_aws(424, "ModelErrorException", "Model produced invalid sequence as part of ToolUse."),
    ),
}
PER_DAY, PER_MINUTE = (f"GenerateRequestsPer{span}PerProjectPerModel-FreeTier" for span in ("Day", "Minute"))
# The path, the answer, and the fault's status, its limit and whether another attempt would be turned away too.
FAULTS = {
    "a wrong gemini key": (GENERATE, from_google(400, "API key not valid."), 400, None, True),
    "a quota for a minute": (GENERATE, quota(PER_MINUTE, "900s"), 429, "temporary", False),
    "a quota for a day": (GENERATE, quota(PER_DAY, "0s"), 429, "lasting", True),
    "an error in an array": (COMPATIBLE, {"status": 429, "body": [quota(PER_DAY, "0s")["body"]]}, 429, "lasting", True),
    "a cap": (GENERATE, from_google(429, "Your project has exceeded its monthly spending cap."), 429, "lasting", True),
    "no credit": (GENERATE, from_google(429, "Your prepayment credits are depleted."), 429, "lasting", True),
    "an error between gemini's events": (
        *(STREAM, {"events": [finished(None), json.dumps(google_error(503), indent=2) + "\n"]}),
        *(503, None, False),
    ),
    "gemini's stream with no end": (STREAM, {"events": [finished(None)]}, None, None, False),
    "a wrong access key": (CONVERSE, from_aws(403, "UnrecognizedClientException"), 403, None, True),
    "throttling": (INVOKE, from_aws(429, "ThrottlingException"), 429, "temporary", False),
    "a service quota": (INVOKE, from_aws(400, "ServiceQuotaExceededException"), 400, "temporary", False),
    "a day's tokens": (CONVERSE, from_aws(429, "ThrottlingException", "Too many tokens per day"), 429, "lasting", True),
    "the model's error": (CONVERSE, from_aws(424, "ModelErrorException"), 424, None, False),
    "throttling in a stream": (CONVERSE_STREAM, in_stream("throttlingException"), 429, "temporary", False),
    "an outage in a stream": (INVOKE_STREAM, in_stream("serviceUnavailableException"), 503, None, False),
    "the model's error in a stream": (
        *(INVOKE_STREAM, in_stream("modelStreamErrorException", originalStatusCode=529)),
        *(529, None, False),
    ),
    "bedrock's stream with no end": (CONVERSE_STREAM, in_stream("contentBlockDelta"), None, None, False),
}
TOO_LONG = [
    (GENERATE, from_google(400, "The input token count (9) exceeds the maximum number of tokens allowed (8).")),
    (CONVERSE, from_aws(400, "ValidationException", "Input is too long for requested model.")),
    (INVOKE, from_aws(400, "ValidationException", f"{PASSED_ON}prompt is too long: 9 tokens > 8 maximum")),
]


async def after(path, *answers, successes=0, **body):
    """The fault once the agent has got the first of these answers, and the requests that the provider got."""
    async with relay_for(path) as agent:
        for _ in range(successes):
            await post(agent, path, **body)
        agent.server.answers += answers
        await post(agent, path, **body)
        return await agent.fault(), agent.server.seen


@pytest.mark.parametrize("name", REFUSALS)
async def test_a_refusal_is_graded_on_the_first_call(name):
    fault, seen = await after(*REFUSALS[name])
    assert (fault, len(seen)) == (None, 1)


@pytest.mark.parametrize("name", FAULTS)
async def test_a_fault_has_its_status_and_says_whether_it_lasts(name):
    path, answer, *expected = FAULTS[name]
    fault, seen = await after(path, answer)
    assert ([fault.status, fault.limit, fault.is_rejection], len(seen)) == (expected, 1)


WRONG_KEYS = [
    (GENERATE, from_google(400, "API key not valid.", {"reason": "API_KEY_INVALID"})),
    (COMPATIBLE, {"status": 400, "body": [google_error(400, "Please pass a valid API key")]}),
    (CONVERSE, from_aws(403, "UnrecognizedClientException")),
    (INVOKE, from_aws(403, "AccessDeniedException", "Authentication failed: Please make sure your API Key is valid.")),
]


@pytest.mark.parametrize(("path", "answer"), WRONG_KEYS)
async def test_a_wrong_key_is_told_from_a_bad_request(path, answer):
    bad = from_google(400)
    faults = [await after(path, answer), await after(path, bad, answer, successes=1), await after(path, bad)]
    assert [fault.key_refused for fault, _ in faults] == [True, True, False]
    assert faults[0][0].status == answer["status"]


@pytest.mark.parametrize(
    ("path", "tools", "is_priced"),
    [
        (GENERATE, {"tools": {"googleMaps": {}}}, False),
        (GENERATE, {"tools": [{"googleSearch": {}}, {"functionDeclarations": [{"name": "google_maps"}]}]}, True),
        (CONVERSE, {"toolConfig": {"tools": [{"systemTool": {"name": "nova_grounding"}}]}}, False),
        (INVOKE, {"anthropic_version": "1", "tools": [{"type": "code_execution_20250825"}]}, False),
        ("/openai/v1/responses", {"tools": [{"type": "image_generation"}]}, False),
        ("/openai/v1/responses", {"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}, False),
        ("/openai/v1/responses", {"input": [{"tools": [{"type": "code_interpreter"}]}]}, False),
        ("/openai/v1/responses", {"tools": [{"type": "function", "name": "code_interpreter"}]}, True),
    ],
)
async def test_a_tool_with_no_price_is_refused_under_a_limit_and_else_makes_the_cost_a_lower_bound(
    path, tools, is_priced
):
    async with relay_for(path, allowance=5) as agent:
        assert (await post(agent, path, **tools)).status_code == (200 if is_priced else 400)
    async with relay_for(path) as agent:
        assert (await post(agent, path, **tools)).status_code == 200
        assert (await agent.event("call"))["unmetered"] != is_priced


def saying(*content):
    return {"messages": [{"role": "user", "content": list(content)}]}


@pytest.mark.parametrize(
    ("path", "body", "reaches_web"),
    [
        (GENERATE, {"tools": [{"googleSearch": {}}]}, True),
        (GENERATE, {"tools": [{"url_context": {}}]}, True),
        (GENERATE, {"contents": [{"parts": [{"fileData": {"fileUri": "https://a.example/b"}}]}]}, True),
        (INVOKE, {"tools": [{"type": "web_fetch_20250910"}]}, True),
        (INVOKE, {"mcp_servers": [{"url": "https://a.example"}]}, True),
        (INVOKE, saying({"type": "document", "source": {"type": "url", "url": "https://a.example/b"}}), True),
        (INVOKE, saying({"type": "tool_use", "input": {"url": "https://a.example"}}, {"text": "https://a.b"}), False),
        (INVOKE, saying({"type": "image_url", "image_url": {"url": "data:image/png;base64,AA=="}}), False),
        ("/openai/v1/chat/completions", {"web_search_options": {}}, True),
        ("/openai/v1/chat/completions", {"plugins": [{"id": "web"}]}, True),
        ("/openai/v1/chat/completions", {"model": "other:online"}, True),
        ("/openai/v1/responses", {"input": [{"content": [{"file_url": "https://a.example/b"}]}]}, True),
        ("/openai/v1/responses", {"tools": [{"type": "mcp", "server_url": "https://a.example"}]}, True),
        ("/openai/v1/responses", {"tools": [{"type": "function", "name": "web_search"}]}, False),
    ],
)
async def test_the_provider_does_not_reach_the_web_for_an_agent_that_may_not(path, body, reaches_web):
    async with relay_for(path, restricted=True) as agent:
        answer = await post(agent, path, **body)
        assert (answer.status_code, "restricted network" in answer.text) == (400 if reaches_web else 200, reaches_web)


@pytest.mark.parametrize(("path", "answer"), TOO_LONG)
async def test_a_context_that_is_too_long_is_graded_with_no_trivial_call(path, answer):
    fault, seen = await after(path, answer, successes=1)
    assert (fault, len(seen)) == (None, 2)


async def test_the_relay_waits_as_long_as_gemini_says_in_its_error():
    fault, seen = await after(GENERATE, quota(PER_MINUTE, "0.01s"))
    assert (fault, len(seen)) == (None, 2)


@pytest.mark.parametrize(
    ("path", "body", "checked_at", "fields"),
    [
        (STREAM, {}, GENERATE, {"contents", "generationConfig"}),
        (COMPATIBLE, {}, COMPATIBLE, {"model", "messages", "max_completion_tokens"}),
        (CONVERSE_STREAM, {}, CONVERSE_STREAM, {"messages", "inferenceConfig"}),
        (INVOKE_STREAM, {"anthropic_version": "1"}, INVOKE_STREAM, {"anthropic_version", "messages", "max_tokens"}),
        (INVOKE, {}, CONVERSE, {"messages", "inferenceConfig"}),
    ],
)
async def test_a_trivial_call_tells_a_credential_that_expired_from_a_bad_request(path, body, checked_at, fields):
    denied = from_aws(403, "ExpiredTokenException")
    fault, seen = await after(path, denied, successes=1, **body)
    assert (fault, seen[2]["path"], json.loads(seen[2]["body"]).keys()) == (None, checked_at, fields)
    fault, _ = await after(path, denied, denied, successes=1, **body)
    assert (fault.status, fault.is_rejection) == (403, True)


@pytest.mark.parametrize("path", [STREAM, CONVERSE_STREAM, INVOKE_STREAM])
async def test_a_stream_that_is_cut_is_a_fault_and_still_uses_up_allowance(path):
    async with relay_for(path, allowance=5) as agent:
        with pytest.raises(httpx.TransportError):
            await agent.http.post(path, json={"messages": HELLO}, headers={"x-script": "cut"})
        assert ((await agent.fault()).status, (await agent.standing())["spent_usd"] > 0) == (None, True)
