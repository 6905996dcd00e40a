"""What a worker tells the proxy, and what the proxy tells it. All of it travels as JSON."""

from typing import Literal, NotRequired, TypedDict

HOST = "trialyard-proxy"
PORT = 3128
# Only takes connections. A sandbox in a cluster can reach it just while its network is public.
CANARY_PORT = 3129
CONTROL_SOCKET = "trialyard-orders"
COMMAND_VARIABLE = "TRIALYARD_ORDER"


class PhaseRules(TypedDict):
    name: str
    public: bool
    hosts: list[str]


class AddressRanges(TypedDict):
    """The addresses that a public phase or a `*.suffix` does not lead to."""

    private: list[str]
    """Ranges that are reached only by a host that is allowed by its full name, or if the address is allowed."""
    metadata: list[str]
    """Ranges that are reached only if the address is allowed."""
    opened: list[str]
    """The operator's ranges and names, which count as allowed for this."""


class Upstream(TypedDict):
    """The operator's own proxy."""

    http_proxy: str
    https_proxy: str
    no_proxy: str


class Rates(TypedDict):
    """USD for a million tokens, in calls with more input tokens than `above`."""

    above: int
    input_tokens: float
    cached_tokens: float
    cache_write_tokens: float
    output_tokens: float
    special: NotRequired[dict[str, float]]
    """For the kinds of `metering.SPECIAL` that have a price of their own."""
    searches: NotRequired[dict[str, float]]
    """USD for a thousand of each kind in `Charge.searches`."""


Api = Literal["standard", "gemini", "bedrock"]
"""The standard ones are Messages, Chat and Responses."""


class ModelConfig(TypedDict):
    name: str
    api: NotRequired[Api]
    api_root: str
    region: NotRequired[str]
    key: str
    """Or the id, secret and any session token of an AWS access key, on a line each."""
    key_header: str
    token: str
    lifetime: float
    """Of the token, from its first use. It dies then even with no worker."""
    rates: list[Rates]
    rates_by_mode: NotRequired[dict[str, list[Rates]]]
    """For each of `metering.MODES` that the model has other rates in."""
    allowance: float | None
    may_ask_for_more: bool
    restricted: NotRequired[bool]
    """The agent's network is restricted, so the provider must not reach the web for it."""


class ProxyCommand(TypedDict):
    """Each is safe to repeat. Of two phases, the one with the higher rank holds, whichever comes last."""

    upstream: NotRequired[Upstream]
    phase: NotRequired[PhaseRules]
    rank: NotRequired[int]
    model: NotRequired[ModelConfig]
    allowance: NotRequired[float]
    stage: NotRequired[int]
    """Of `model` and `revoke`. Each stage has a token of its own, and an earlier stage's orders do nothing."""
    revoke: NotRequired[float]
    """End the token, and wait this many seconds for calls under way to say what they used."""


Decision = Literal["allowed", "denied", "error"]
