"""Model providers, and how to tell their faults from an agent's."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field, model_validator

from trialyard.domain.faults import Fault, FaultKind, Limit
from trialyard.domain.values import Text, Value

# Nothing that an agent can ask is answered with these once the key is good and paid up.
_ABOUT_THE_KEY = (401, 402)
# An overrun is not the agent's if it lost more of its time than this to someone else's failure.
SHARE_OF_BUDGET = 0.25
_LONG_SILENCE = 300
# A region becomes part of the host that gets the key.
REGION = re.compile(r"[a-z]{2,4}(-[a-z]{1,20}){1,2}-[0-9]{1,2}")


def _base_url(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or not url.isascii():
        raise ValueError("must be an http or https URL")
    if "@" in parts.netloc or parts.query or parts.fragment or not url.isprintable() or " " in url:
        raise ValueError("is part of the pin, so it cannot have a user, a password, a query or spaces")
    return url.rstrip("/")


BaseUrl = Annotated[Text, Field(max_length=2048), AfterValidator(_base_url)]


class ProviderSetting(Value):
    """Something that a provider needs besides a key and a URL, such as a project. It is no secret."""

    variables: list[str]
    pattern: str
    example: str
    value: str = ""


class Provider(Value):
    """A model provider's API and credentials. config/providers.toml describes the fields."""

    name: str
    api: Literal["standard", "compatible", "azure", "gemini", "vertex", "bedrock"] = "standard"
    key_variables: list[str]
    key_file_variables: list[str] = Field(default_factory=list)
    token_url: str = ""
    needs_key: bool = False
    always_withheld: bool = False
    signing_variables: list[str] = Field(default_factory=list)
    model_prefixes: list[str] = Field(default_factory=list)
    agent_prefixes: dict[str, str] = Field(default_factory=dict)
    sent_as: list[str] = Field(default_factory=list)
    on_openrouter: str | None = None
    priced_as: str | None = None
    base_url: str | None = None
    """Empty if it has none. None only in a job from before its provider was relayed: see `catalog.with_relay`."""
    base_url_by_location: dict[str, str] = Field(default_factory=dict)
    base_url_example: str = "http://host.docker.internal:8000/v1"
    base_url_variables: list[str] = Field(default_factory=list)
    api_path: str = "/v1"
    base_url_has_path: bool = True
    key_header: Literal["authorization", "x-api-key", "api-key", "x-goog-api-key"] = "authorization"
    always_streams_usage: bool = False
    region: str = ""
    region_variables: list[str] = Field(default_factory=list)
    settings: dict[str, ProviderSetting] = Field(default_factory=dict)
    env: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _point_variables_at_relay(cls, table: Any) -> Any:
        if not isinstance(table, dict) or table.get("api") != "compatible":
            return table
        urls = {name: "{url}" if name.endswith("_HOST") else "{url}/v1" for name in table["base_url_variables"]}
        return table | {"env": dict.fromkeys(table["key_variables"], "{token}") | urls | table.get("env", {})}

    @property
    def credential_variables(self) -> list[str]:
        return [*self.key_variables, *self.signing_variables]

    def setting(self, name: str) -> str:
        return self.settings[name].value if name in self.settings else ""

    def with_settings(self, values: Mapping[str, str]) -> Self:
        """Return the provider with these in place of its defaults. A variable whose setting is empty is left out."""
        settings = {
            name: each.model_copy(update={"value": values.get(name) or each.value})
            for name, each in self.settings.items()
        }
        known = {f"{{{name}}}": each.value for name, each in settings.items()}
        env = {name: value for name, text in self.env.items() if (value := known.get(text, text))}
        return self.model_copy(update={"settings": settings, "env": env})

    def name_for_agents(self, model: str) -> str | None:
        """Return `provider/name` as an agent is told it, or None if the provider serves no such model."""
        if not self.agent_prefixes:
            return f"{self.name}/{model}"
        prefix = next((each for start, each in self.agent_prefixes.items() if model.startswith(start)), None)
        return prefix and f"{prefix}/{self._at_its_maker(model)}"

    def aliases(self, model: str) -> list[str]:
        """Return the other names under which clients call a model."""
        names = [self._at_its_maker(model), *(prefix + model.removeprefix("models/") for prefix in self.sent_as)]
        return [name for name in names if name != model]

    def _at_its_maker(self, model: str) -> str:
        # Clients know a model's context size and its options only by this name.
        return model.removesuffix("@default").replace("@", "-") if self.api == "vertex" else model

    def in_region_of(self, env: Mapping[str, str], model: str) -> Self:
        """Return the provider in the region that a job's variables name, or else its model's ARN."""
        in_arn = model.split(":")[3:4] if self.region and "arn:" in model else []
        named = [*(env.get(name, "") for name in self.region_variables), *in_arn]
        return self.model_copy(update={"region": next(filter(REGION.fullmatch, named), self.region)})

    def base_url_in(self, variables: Mapping[str, str]) -> tuple[str, str] | None:
        """Return the first of `variables` that names another base URL, with that URL."""
        name = next((name for name in self.base_url_variables if variables.get(name)), None)
        if name is None:
            return None
        spelled = variables[name].strip()
        url = (spelled if "://" in spelled else f"https://{spelled}").rstrip("/")
        # By convention a host, even one with a path, lacks the API's own part.
        return name, url.removesuffix(self.api_path) + self.api_path if name.endswith("_HOST") else url

    def api_root(self, base_url: str | None) -> str:
        """Return what comes before /messages or /chat/completions."""
        if self.api == "vertex":
            return self._vertex_root(base_url)
        url = base_url or (self.base_url or "").replace("{region}", self.region)
        if self.api == "azure":
            # Azure's portal shows a resource's URL with any of these endings.
            url = re.sub(r"(?<!/)/openai(/v1|/deployments/.*)?$", "", url)
        whole = url.endswith(self.api_path) or (self.base_url_has_path and urlsplit(url).path)
        return url if whole else url + self.api_path

    def _vertex_root(self, base_url: str | None) -> str:
        location, project = self.setting("location"), self.setting("project")
        own = self.base_url_by_location.get(location) or (self.base_url or "").replace("{location}", location)
        url = base_url or own
        if "/projects/" in url:
            return url
        versioned = url if url.endswith(("/v1", "/v1beta1")) else url + self.api_path
        # An API key of the express mode belongs to no project.
        return f"{versioned}/projects/{project}/locations/{location}" if project else versioned


class ModelPrices(Value):
    """A model's prices, in USD for a million tokens."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    input: float = Field(ge=0, le=1e6)
    output: float = Field(ge=0, le=1e6)
    cached: float | None = Field(default=None, ge=0, le=1e6, description="Default: as `input`.")
    cache_write: float | None = Field(default=None, ge=0, le=1e6, description="Default: as `input`.")


class ProviderFailure(Value):
    """The last call that a provider failed."""

    status: int | None
    message: str
    limit: Limit | None = None
    retry_after_sec: float | None = None
    key_refused: bool = False


class ProviderCallStats(Value):
    """What the relay saw until the agent ended: of the calls to the job's model, or with none of those, of all."""

    calls: int
    answers: int
    succeeded: int
    """Refusals included."""
    last_failure: ProviderFailure | None
    last_refusal: str | None = None
    """What the provider said, if it refused the last call with an error."""
    refuses_everything: bool = False
    """After the last failure, a trivial call failed too."""
    own_refusal: str | None
    lost_sec: float
    silent_sec: float
    held_sec: float
    gave_up_on_provider: bool
    gave_up_on_worker: bool
    spent_usd: float
    ran_out: bool

    def fault(self, step: str, overran: float | None) -> Fault | None:
        """Return the fault that these calls show, if any. `overran` is the agent's budget, if it passed it."""
        if (failure := self.last_failure) and self._is_providers(failure):
            what = f"answered {failure.status}" if failure.status else "gave no whole answer"
            message = f"the provider {what}: {failure.message}".removesuffix(": ")
            return Fault(kind=FaultKind.PROVIDER, step=step, **dict(failure) | {"message": message})
        if self.gave_up_on_worker if overran is None else self.held_sec > SHARE_OF_BUDGET * overran:
            message = f"the agent waited {self.held_sec:.0f} s for a worker to allow more spending"
            return Fault(kind=FaultKind.INFRASTRUCTURE, step=step, message=message)
        why = self._why_unserved(overran)
        return Fault(kind=FaultKind.PROVIDER, step=step, message=why) if why else None

    def _is_providers(self, failure: ProviderFailure) -> bool:
        """Once calls have succeeded, a plain 4xx may be about what the agent sent: too long a context, say."""
        is_clear = (
            Fault.is_transient(failure.status) or failure.status in _ABOUT_THE_KEY or failure.limit == "temporary"
        )
        return is_clear or not self.succeeded or self.refuses_everything

    def _why_unserved(self, overran: float | None) -> str | None:
        if self.calls and not self.answers:
            return "the provider never answered"
        if overran is None:
            return "the agent gave up waiting for the provider" if self.gave_up_on_provider else None
        if self.lost_sec > SHARE_OF_BUDGET * overran:
            return f"the agent overran after losing {self.lost_sec:.0f} s to calls that failed"
        is_silent = self.silent_sec > max(SHARE_OF_BUDGET * overran, _LONG_SILENCE)
        return "the agent overran while the provider did not answer" if is_silent else None
