"""Model providers, and how to tell their faults from an agent's."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, ConfigDict, Field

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


class Provider(Value):
    """A model provider's API and credentials. config/providers.toml describes the fields."""

    name: str
    api: Literal["standard", "gemini", "bedrock"] = "standard"
    key_variables: list[str]
    signing_variables: list[str] = Field(default_factory=list)
    model_prefixes: list[str] = Field(default_factory=list)
    on_openrouter: str | None = None
    priced_as: str | None = None
    base_url: str | None = None
    """None only in a job from before its provider was relayed. `catalog.with_relay` fills it in."""
    base_url_variables: list[str] = Field(default_factory=list)
    api_path: str = "/v1"
    base_url_has_path: bool = True
    key_header: Literal["authorization", "x-api-key", "x-goog-api-key"] = "authorization"
    region: str = ""
    region_variables: list[str] = Field(default_factory=list)
    env: dict[str, str] = Field(default_factory=dict)

    @property
    def credential_variables(self) -> list[str]:
        return [*self.key_variables, *self.signing_variables]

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
        url = base_url or (self.base_url or "").replace("{region}", self.region)
        whole = url.endswith(self.api_path) or (self.base_url_has_path and urlsplit(url).path)
        return url if whole else url + self.api_path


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
