"""Decides which requests the relay accepts, and rewrites them into the form that the provider gets."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, parse_qsl, quote, unquote, urlencode

import h11

from ..commands import Api, ModelConfig
from ..connections import Connection, Headers, end_to_end, header
from .documents import MAX_DOCUMENT_BYTES, as_object, as_objects, parse_object
from .vertex import COUNT_TOKENS, MODEL_NAME, to_vertex

# Harbor hands some programs a base URL that has the API's version, and they add the version again.
_GEMINI = r"(?:/v1beta)?/v1(?:beta|alpha)?"
_STANDARD = r"(?:/api)?(?:/v1){0,2}"
_GEMINI_MODEL = r"/(?:models|tunedModels)/(?P<model>\w[\w.-]*)"
# An id, or an ARN with its colons and slashes.
_BEDROCK_MODEL = r"/model/(?P<model>\w[\w.:/-]*)"
# Whatever project and location a path names, the call goes to the job's.
_VERTEX = r"(?:/v1|/v1beta1)?(?:/projects/[^/]*/locations/[^/]*)?"
_VERTEX_MODEL = rf"/models/(?P<model>{MODEL_NAME})"
_OPENAI_CALLS = r"/(?:chat/completions|completions|responses|responses/compact)"
_STANDARD_METERED = [rf"POST {_STANDARD}(/messages|{_OPENAI_CALLS})"]
_STANDARD_FREE = [
    rf"POST {_STANDARD}(/messages/count_tokens|/responses/input_tokens)",
    rf"GET {_STANDARD}(/models(?:/\w[\w.:-]*)*)",
]
# The key would also open files, batches, caches and an account's settings, which no trial may spend on or read.
# Each pattern matches a method and a decoded path. Its first group is what follows the provider's API root.
_METERED: dict[Api, list[str]] = {
    "standard": _STANDARD_METERED,
    "compatible": _STANDARD_METERED,
    "azure": [
        r"POST /openai(/deployments/(?P<model>\w[\w.-]*)/(?:chat/completions|completions))",
        r"POST /openai(/responses|/responses/compact)",
        rf"POST (?:/openai)?(/v1{_OPENAI_CALLS})",
    ],
    "vertex": [
        rf"POST {_GEMINI}({_VERTEX_MODEL}:(?:generateContent|streamGenerateContent))",
        r"POST /v1(/messages)",
        rf"POST {_VERTEX}(/publishers/google{_VERTEX_MODEL}:(?:generateContent|streamGenerateContent))",
        rf"POST {_VERTEX}(/publishers/anthropic{_VERTEX_MODEL}:(?:rawPredict|streamRawPredict))",
    ],
    "gemini": [
        rf"POST {_GEMINI}({_GEMINI_MODEL}:(?:generateContent|streamGenerateContent))",
        rf"POST {_GEMINI}(/openai/chat/completions)",
    ],
    "bedrock": [
        rf"POST ({_BEDROCK_MODEL}/(?:converse|converse-stream|invoke|invoke-with-response-stream))",
        r"POST (/openai/v1/(?:chat/completions|responses))",
    ],
}
_FREE: dict[Api, list[str]] = {
    "standard": _STANDARD_FREE,
    "compatible": _STANDARD_FREE,
    "azure": [r"GET /openai(/models)", r"GET (?:/openai)?(/v1/models(?:/\w[\w.-]*)?)"],
    "vertex": [
        rf"POST {_GEMINI}({_VERTEX_MODEL}:countTokens)",
        r"POST /v1(/messages/count_tokens)",
        rf"POST {_VERTEX}(/publishers/google{_VERTEX_MODEL}:countTokens)",
        rf"POST {_VERTEX}({COUNT_TOKENS})",
    ],
    "gemini": [rf"POST {_GEMINI}({_GEMINI_MODEL}:countTokens)", rf"GET {_GEMINI}((?:/openai)?/models(?:/\w[\w.-]*)?)"],
    "bedrock": [rf"POST ({_BEDROCK_MODEL}/count-tokens)"],
}
# Google's other parameters can change the method, or take the usage out of the answer.
_PARAMETERS = {
    "azure": r"api-version=.*",
    "gemini": r"alt=sse|page(Size|Token)=.*",
    "vertex": r"alt=sse",
    "bedrock": r"(?!)",
}
# Credentials, the choice of who pays, and what would make the request another one than its path says.
_NOT_SENT = re.compile(
    rb"host|authorization|(x-)?api-key|cookie|openai-(organization|project)|x-amzn-bedrock-projectidentifier"
    rb"|x-(amz|goog)-.*|x-(http-)?method(-override)?|accept-encoding|content-length|transfer-encoding"
)
# Agents take these off a model's name, and read them as options.
_OPTIONS = re.compile(
    r"^(converse|invoke|responses|o_series|gpt5_series)/|(\[\w+\]|-(none|minimal|low|medium|high|xhigh))$"
)
# Tools that a provider bills by the container, the image or the query, with no price in genai-prices.
_UNPRICED_TOOLS = re.compile(
    r"code_interpreter|container_(auto|reference)|image_generation|code_execution_\d+|google_?[mM]aps|nova_grounding"
    r"|x_search|browser_search|builtin_function|(enterprise_?[wW]eb|(exa|parallel)_?[aA]i)_?[sS]earch"
)
_HELLO = [{"role": "user", "content": "Hi"}]
_COMPACTION = b'"type":"compaction_trigger"'
_WEB_TOOLS = re.compile(
    r"(openrouter:)?web(_(search|fetch)\w*)?|mcp(_toolset)?|nova_grounding|google_?(search|maps)\w*|url_?context"
    r"|(x|live|browser)_search|builtin_function|(enterprise_?web|(exa|parallel)_?ai)_?search",
    re.IGNORECASE,
)
_WEB_MODELS = re.compile(r":online|search|sonar|compound")
_WEB_FIELDS = ("web_search_options", "mcp_servers", "search_parameters", "enable_search")
# The keys that lead to a message's attachments, and not to the arguments of the agent's own tools.
_CONTENT_KEYS = ("messages", "contents", "content", "parts", "output", "functionResponse", "function_response")
_SYSTEM_KEYS = ("systemInstruction", "system_instruction")
_TO_ATTACHMENTS = (*_CONTENT_KEYS, *_SYSTEM_KEYS, "source", "image_url", "file", "fileData", "file_data")
_ADDRESSES = ("url", "image_url", "file_url", "file_data", "fileUri", "file_uri")


class RefusedRequestError(Exception):
    """The relay itself refuses a request, with this HTTP status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class ModelRequest:
    """An accepted request, ready to be sent to the provider."""

    method: bytes
    route: str
    query: str
    headers: Headers = field(repr=False)
    body: bytes = field(repr=False)
    model: str | None = None
    """None if the request is free."""
    has_unpriced_tool: bool = False

    def as_control_call(self, failed: "ModelRequest", api: Api) -> "ModelRequest":
        """Return the smallest request to the same model in the same API, with nothing of the agent's in it."""
        route, payload = self.route.removesuffix("/compact"), dict[str, object](model=self.model)
        if route.endswith("enerateContent"):
            route = f"{route.rpartition(':')[0]}:generateContent"
            contents = [{"role": "user", "parts": [{"text": "Hi"}]}]
            payload = {"contents": contents, "generationConfig": {"maxOutputTokens": 16}}
        elif route.endswith("awPredict"):
            route, version = f"{route.rpartition(':')[0]}:rawPredict", parse_object(self.body).get("anthropic_version")
            payload = {"anthropic_version": version, "messages": _HELLO, "max_tokens": 1}
        elif route.startswith("/model/") and (version := parse_object(self.body).get("anthropic_version")):
            payload = {"anthropic_version": version, "messages": _HELLO, "max_tokens": 1}
        elif route.startswith("/model/"):
            # InvokeModel has another body for each family of models, and Converse one for all.
            route = f"{route.rpartition('/')[0]}/converse{'-stream' * route.endswith('-stream')}"
            payload = {
                "messages": [{"role": "user", "content": [{"text": "Hi"}]}],
                "inferenceConfig": {"maxTokens": 16},
            }
        elif route.endswith("/messages"):
            payload |= {"messages": _HELLO, "max_tokens": 1}
        elif route.endswith("/chat/completions"):
            payload |= {"messages": _HELLO, self._name_of_output_limit(api): 16}
        elif route.endswith("/completions"):
            payload |= {"prompt": "Hi", "max_tokens": 16}
        elif _COMPACTION in failed.body:
            # A compatible server may answer every call but those that ask it to compact.
            payload |= {"input": [*_HELLO, {"type": "compaction_trigger"}], "store": False}
        else:
            payload |= {"input": _HELLO, "max_output_tokens": 16, "store": False}
        headers = [pair for pair in self.headers if pair[0] == b"anthropic-version"]
        headers.append((b"content-type", b"application/json"))
        query = self.query if api == "azure" else ""
        return ModelRequest(b"POST", route, query, headers, json.dumps(payload).encode(), self.model)

    def _name_of_output_limit(self, api: Api) -> str:
        """Some of OpenAI's models refuse Chat's older name for it, and some other servers the newer one."""
        # Azure's versions are dates, or else newer than all of these.
        is_older = api == "compatible" or (api == "azure" and "api-version=2" < self.query < "api-version=2024-09")
        accepted = [name for name in ("max_completion_tokens", "max_tokens") if parse_object(self.body).get(name)]
        return accepted[0] if accepted else "max_tokens" if is_older else "max_completion_tokens"


def names_of(config: ModelConfig) -> set[str]:
    """Return the names by which an agent may call the job's model."""
    return {config["name"], _OPTIONS.sub("", config["name"]), *config.get("aliases", [])}


def offered_tokens(head: h11.Request, url: SplitResult) -> list[str]:
    """Return what the request has in each place where a client puts its key, or its AWS access key's id."""
    values = [header(head.headers, name) for name in (b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key")]
    in_query = [value for name, value in parse_qsl(url.query) if name == "key"]
    return [*(value.split(" ")[-1] for value in values), *re.findall(r"Credential=([^/]*)", values[0]), *in_query]


async def read_request(
    client: Connection, head: h11.Request, url: SplitResult, config: ModelConfig, *, limited: bool
) -> ModelRequest:
    """Read and check a request, or raise RefusedRequestError. If `limited`, only the job's model may be called."""
    api, names = config.get("api", "standard"), names_of(config)
    body, query = await _read_body(client), _query(url.query, api)
    headers = [pair for pair in end_to_end(head.headers) if not _NOT_SENT.fullmatch(pair[0])]
    line = f"{head.method.decode()} {unquote(url.path)}"
    if free := _route(_FREE[api], line):
        route, body = _as_sent(free[0], parse_object(body), headers, config) if api == "vertex" else (free[0], body)
        return ModelRequest(head.method, route, query, headers, body)
    if not (metered := _route(_METERED[api], line)):
        raise RefusedRequestError(404, "only calls to a model are relayed")
    (route, in_path), document = metered, parse_object(body)
    if not document or not isinstance(model := in_path or document.get("model"), str):
        raise RefusedRequestError(400, "the body must be uncompressed JSON" + " that names a model" * (not in_path))
    if document.get("background"):
        raise RefusedRequestError(400, "a background call cannot be metered")
    model, *others = (str(name).removeprefix("models/" * (api == "gemini")) for name in (model, *_models_in(document)))
    foreign = [name for name in (model, *others) if name not in names]
    if limited and foreign:
        raise RefusedRequestError(
            400, f"under a spend limit only {config['name']} can be called, not {foreign[0][:100]}"
        )
    if config.get("restricted") and (feature := _web_access(document, _tools_in(document), foreign)):
        raise RefusedRequestError(
            400, f"in a restricted network the provider may not reach the web, as by {feature[:100]}"
        )
    unpriced = next(filter(_UNPRICED_TOOLS.fullmatch, _tools_in(document)), None)
    if limited and unpriced:
        why = f"the tool {unpriced[:100]} cannot be used: its price is not known"
        raise RefusedRequestError(400, f"under a spend limit {why}")
    route, body = _as_sent(route, document, headers, config)
    return ModelRequest(head.method, route, query, headers, body, model, unpriced is not None)


def _as_sent(route: str, document: dict[str, Any], headers: Headers, config: ModelConfig) -> tuple[str, bytes]:
    """Return the route and the body that the provider gets, or raise RefusedRequestError."""
    if source := _account_data(document, config.get("api", "standard")):
        raise RefusedRequestError(400, f"the provider may not read the account's own data, as by {source[:100]}")
    if route.endswith("/completions") and document.get("stream") and not config.get("always_streams_usage"):
        document["stream_options"] = as_object(document.get("stream_options")) | {"include_usage": True}
    if config.get("api") == "vertex":
        try:
            route, document = to_vertex(route, document, header(headers, b"anthropic-version"), config)
        except ValueError as error:
            raise RefusedRequestError(400, str(error)) from None
    # Written anew, so that the provider cannot read a repeated key otherwise than this did.
    return route, json.dumps(document, separators=(",", ":")).encode()


def _account_data(document: dict[str, Any], api: Api) -> str | None:
    """Return what in a request would make a cloud read a bucket or an index with the credential's rights."""
    if api == "vertex":
        return "retrieval" if "retrieval" in _tools_in(document) else _address_in([document], ("gs:",))
    return "data_sources" if api == "azure" and document.get("data_sources") else None


def _route(patterns: list[str], line: str) -> tuple[str, str | None] | None:
    """Return the route and the model that it names. The name is escaped, so that it stays one part of the path."""
    for found in filter(None, (re.fullmatch(pattern, line, re.ASCII) for pattern in patterns)):
        if (model := found.groupdict().get("model")) is None:
            return found[1], None
        return line[found.start(1) : found.start("model")] + quote(model, safe="@") + line[found.end("model") :], model
    return None


def _query(query: str, api: Api) -> str:
    if api not in _PARAMETERS:
        return query
    return urlencode([pair for pair in parse_qsl(query) if re.fullmatch(_PARAMETERS[api], "=".join(pair))])


def _models_in(document: dict[str, Any]) -> list[object]:
    """Return every model that a request names, including fallbacks and an advisor tool's."""
    names = []
    # Converse hands these additional fields to the model's own API.
    for parent in (document, as_object(document.get("additionalModelRequestFields"))):
        fallbacks = parent.get("fallbacks") or []
        names += [as_object(each).get("model") for each in fallbacks] if isinstance(fallbacks, list) else [fallbacks]
        names += [tool["model"] for tool in as_objects(parent.get("tools")) if "model" in tool]
        names += filter(None, [parent.get("model"), parent.get("models")])
    return names


def _tools_in(document: dict[str, Any]) -> Iterator[str]:
    """Yield the kind of each tool, which is a key in Gemini's API. The names of the agent's own are left out."""
    in_converse = [as_object(document.get(key)) for key in ("toolConfig", "additionalModelRequestFields")]
    for parent in (document, *in_converse, *as_objects(document.get("input"))):
        # Gemini also takes one tool in place of a list.
        for tool in as_objects(parent.get("tools")) or [as_object(parent.get("tools"))]:
            within = as_object(tool.get("environment")).get("type"), as_object(tool.get("systemTool")).get("name")
            yield from map(str, (*tool, tool.get("type"), *within))


async def _read_body(client: Connection) -> bytes:
    body = bytearray()
    async for chunk in client.body():
        body += chunk
        if len(body) > MAX_DOCUMENT_BYTES:
            raise RefusedRequestError(413, f"the request is past the limit of {MAX_DOCUMENT_BYTES:,} bytes")
    return bytes(body)


def _web_access(document: dict[str, Any], tools: Iterable[str], other_models: Iterable[str]) -> str | None:
    """Return the first tool, model, field or URL in a request that would make the provider reach the web."""
    plugins = [str(plugin.get("id")) for plugin in as_objects(document.get("plugins"))]
    found = [
        *filter(_WEB_TOOLS.fullmatch, (*tools, *plugins)),
        *filter(_WEB_MODELS.search, other_models),
        *(field for field in _WEB_FIELDS if document.get(field) not in (None, False, [])),
    ]
    return found[0] if found else _address_in([document, *as_objects(document.get("input"))], ("http:", "https:"))


def _address_in(pending: list[Any], schemes: tuple[str, ...]) -> str | None:
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += item
        elif isinstance(item, dict):
            for value in map(item.get, _ADDRESSES):
                if isinstance(value, str) and value.lstrip().lower().startswith(schemes):
                    return value
            pending += filter(None, map(item.get, _TO_ATTACHMENTS))
    return None
