"""Finds a job's provider, base URL and key, and decides where a stored secret may go."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit
from uuid import UUID

from pydantic import TypeAdapter, ValidationError

from trialyard.agents.catalog import providers
from trialyard.domain.attempts.providers import REGION, BaseUrl, Provider
from trialyard.domain.errors import ForbiddenError, refusal, suggest
from trialyard.domain.jobs.pins import MODEL_KEY, PinnedModel
from trialyard.domain.jobs.profiles import Profile, Role
from trialyard.domain.jobs.request import JobRequest
from trialyard.egress.rules import as_address
from trialyard.store.access.secrets import Revealed
from trialyard.store.store import Store

_BASE_URL = TypeAdapter[str](BaseUrl)


@dataclass
class Credentials:
    model: PinnedModel | None = None
    provider: Provider | None = None
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    stored: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class _Key:
    variable: str
    value: str = field(repr=False)
    stored_as: str | None = None
    """None if the request brought it."""


async def _look_up(store: Store, names: set[str]) -> dict[str, Revealed]:
    """Stored secrets, and under them the provider keys of this process's environment."""
    stored = await store.secrets.reveal(names) if names else {}
    variables = {name for provider in providers().values() for name in provider.key_variables}
    signing = {name for provider in providers().values() for name in provider.signing_variables}
    # The parts of an access key come from one place. With blobs in S3, the environment's is the blob store's.
    if store.blobs.folder and not signing & stored.keys():
        variables |= signing
    own = {name: os.environ.get(name, "") for name in variables & names}
    return {name: Revealed(value, exposable=False) for name, value in own.items() if value.strip()} | stored


async def plan_credentials(request: JobRequest, profile: Profile, store: Store, *, admin: bool) -> Credentials:
    calls_model = bool(profile.providers and request.model)
    if profile.providers and not (request.model or profile.model_optional):
        raise refusal("model", f"{profile.name} needs a model, as PROVIDER/NAME")
    usual = [name for each in profile.providers if calls_model for name in providers()[each].credential_variables]
    known = await _look_up(store, {*request.secret_refs.values(), *usual})
    if missing := [name for name in request.secret_refs.values() if name not in known]:
        raise refusal("secret_refs", f"there is no secret {missing[0]!r}")
    planner = _Planner(request, profile, known, admin=admin)
    if calls_model:
        planner.add_model()
    elif request.model:
        planner.result.model = PinnedModel.parse(request.model)
    planner.add_references()
    if profile.role is Role.AGENT and not calls_model:
        _refuse_limit_past_the_relay(request, planner.result.secrets)
    return planner.result


def _refuse_limit_past_the_relay(request: JobRequest, secrets: dict[str, str]) -> None:
    """With no model, a provider's key is a secret like any other, and the agent can spend on it unseen."""
    keys = [name for provider in providers().values() for name in provider.key_variables if secrets.get(name)]
    if keys and (request.max_cost_usd or request.max_trial_cost_usd):
        raise refusal("model", f"is needed for a spend limit to hold, or the agent would get {keys[0]} itself")


async def renew_secrets(store: Store, job_id: UUID, *, admin: bool) -> bytes | None:
    """For a retry, which often follows a key being mended. Where the job sends them, only an admin's retry renews."""
    setup, encrypted = await store.jobs.setup_of(job_id)
    if not setup.stored:
        return encrypted
    model = (await store.jobs.get(job_id)).pin.model
    known = await _look_up(store, {name for names in setup.stored.values() for name in names.split()})
    stays_in_relay = bool(setup.provider and setup.provider.base_url and model) and not setup.chose_base_url
    secrets = store.vault.decrypt(encrypted)
    for entry, lines in setup.stored.items():
        names = lines.split()
        if missing := [name for name in names if name not in known]:
            raise refusal("secret_refs", f"the job's secret {missing[0]!r} is no longer there")
        if not (admin or all(known[name].exposable for name in names) or (entry == MODEL_KEY and stays_in_relay)):
            continue
        if entry == MODEL_KEY:
            parts = zip(lines.split("\n"), secrets[entry].split("\n"), strict=True)
            secrets[entry] = "\n".join(_header_value(known[name].value, name) if name else old for name, old in parts)
        else:
            secrets[entry] = known[lines].value
    return store.vault.encrypt(secrets)


def chooses_base_url(request: JobRequest, provider: Provider | None) -> bool:
    return provider is not None and bool(request.base_url or request.env.keys() & set(provider.base_url_variables))


class _Planner:
    def __init__(self, request: JobRequest, profile: Profile, known: dict[str, Revealed], *, admin: bool) -> None:
        self._request = request
        self._profile = profile
        self._known = known
        self._admin = admin
        self._key_variables: set[str] = set()
        self.result = Credentials(secrets=request.all_secrets)

    def add_model(self) -> None:
        provider, name = self._route()
        for variable in provider.region_variables:
            if variable in self._request.all_secrets or variable in self._request.secret_refs:
                raise refusal(variable, "a region is part of the pin, so give it in env and not as a secret")
            if (region := self._request.env.get(variable)) and not REGION.fullmatch(region):
                raise refusal(variable, f"must be the name of a region, such as {provider.region}")
        provider = provider.in_region_of(self._request.env, name)
        parts, base_url = self._credential(provider), self._base_url(provider)
        if not parts and base_url is None:
            raise refusal("model", self._describe_missing_key(provider))
        stored = [part.stored_as for part in parts if part.stored_as]
        is_elsewhere = chooses_base_url(self._request, provider) and stored and not self._admin
        if is_elsewhere and provider.api_root(base_url) != self._usual_root(provider):
            raise ForbiddenError(
                f"Only an admin can send the stored {stored[0]} to another base URL. "
                f"Bring a key of your own as the secret {provider.key_variables[0]}; it may be empty"
            )
        self.result.model = PinnedModel(name=name, provider=provider.name, base_url=base_url)
        as_bearer = any(part.variable.endswith("_TOKEN") for part in parts)
        self.result.provider = provider.model_copy(update={"key_header": "authorization"}) if as_bearer else provider
        self.result.secrets[MODEL_KEY] = "\n".join(_header_value(part.value, part.variable) for part in parts)
        if stored:
            self.result.stored[MODEL_KEY] = "\n".join(part.stored_as or "" for part in parts)
        self._key_variables = {*provider.key_variables, *(part.variable for part in parts)}

    def add_references(self) -> None:
        for variable, name in self._request.secret_refs.items():
            secret = self._known[name]
            if secret.exposable or self._admin:
                self.result.secrets[variable], self.result.stored[variable] = secret.value, name
            elif variable not in self._key_variables:
                raise ForbiddenError(f"Only an admin can put the secret {name} into a sandbox, unless it is exposable")
            elif not name.startswith(variable):
                # Or any secret could be sent to the provider, which may quote a part of it back.
                raise ForbiddenError(f"Only an admin can use {name} as a key, unless its name starts with {variable}")

    def _route(self) -> tuple[Provider, str]:
        """The model's own provider if it can be used, else the profile's fallback."""
        profile, model = self._profile, PinnedModel.parse(self._request.model or "")
        by_prefix = (name for name, each in providers().items() if model.name.startswith(tuple(each.model_prefixes)))
        sole = profile.providers[0] if not profile.fallback_provider and not profile.model_optional else None
        if (named := model.provider or next(by_prefix, sole)) is None:
            raise refusal("model", "must name its provider, as PROVIDER/NAME")
        own = providers()[named] if named in profile.providers else None
        if own and (self._credential(own) or self._base_url(own)):
            return own, model.name
        fallback = providers()[profile.fallback_provider] if profile.fallback_provider else None
        if fallback and fallback is not own and not self._request.base_url and self._credential(fallback):
            return fallback, f"{(own and own.on_openrouter) or named}/{model.name}"
        if own is None:
            choices = suggest(named, profile.providers) or f"; it can use {', '.join(profile.providers)}"
            compatible = ", and openai/NAME with a base_url reaches any compatible server"
            hint = choices + compatible * ("openai" in profile.providers and not choices.endswith("?"))
            raise refusal("model", f"{profile.name} cannot use the provider {named!r}{hint}")
        return own, model.name

    def _credential(self, provider: Provider) -> list[_Key]:
        """Return a key, or the parts of an AWS access key. What the job names comes before what is only there."""
        request = self._request
        brought = {name: _Key(name, value) for name, value in request.all_secrets.items()}
        referred = {each: _Key(each, self._known[name].value, name) for each, name in request.secret_refs.items()}
        usual = {name: _Key(name, secret.value, name) for name, secret in self._known.items()}
        keys = [found[name] for found in (brought, referred) for name in provider.key_variables if name in found][:1]
        if keys and keys[0].value.strip():
            return keys
        if named := _access_key(provider, referred | brought) or keys:
            return named
        return [usual[name] for name in provider.key_variables if name in usual][:1] or _access_key(provider, usual)

    def _base_url(self, provider: Provider) -> str | None:
        request = self._request
        if hidden := sorted(request.all_secrets.keys() & set(provider.base_url_variables)):
            raise refusal(hidden[0], "a base URL is part of the pin, so give it as base_url and not as a secret")
        url = request.base_url or _from_variables(provider, request.env) or _from_variables(provider, os.environ)
        host = urlsplit(url or "").hostname or ""
        address = as_address(host)
        if (
            host == "localhost" or (address and (address.is_loopback or address.is_unspecified))
        ) and not self._profile.on_host:
            raise refusal("base_url", f"{host} would be the proxy's own container; use host.docker.internal")
        return None if provider.api_root(url) == provider.api_root(None) else url

    def _usual_root(self, provider: Provider) -> str:
        return provider.api_root(_from_variables(provider, os.environ))

    def _describe_missing_key(self, provider: Provider) -> str:
        candidates = [provider, *([providers()[name]] if (name := self._profile.fallback_provider) else [])]
        ways = [
            way for each in candidates for way in (each.key_variables[0], " with ".join(each.signing_variables[:2]))
        ]
        names = " or ".join(dict.fromkeys(filter(None, ways)))
        return f"there is no key for {provider.name}: give {names} as a secret, or set it where the daemon runs"


def _access_key(provider: Provider, found: dict[str, _Key]) -> list[_Key]:
    """Return the id, the secret and any session token, or nothing if `found` has none of them."""
    parts = {name: found[name] for name in provider.signing_variables if name in found and found[name].value.strip()}
    if parts and (missing := [name for name in provider.signing_variables[:2] if name not in parts]):
        raise refusal(missing[0], f"must be given along with {next(iter(parts))}")
    return list(parts.values())


def _from_variables(provider: Provider, variables: Mapping[str, str]) -> str | None:
    if (found := provider.base_url_in(variables)) is None:
        return None
    try:
        return _BASE_URL.validate_python(found[1])
    except ValidationError as error:
        raise refusal(found[0], error.errors()[0]["msg"].removeprefix("Value error, ")) from None


def _header_value(key: str, name: str) -> str:
    if not (key.strip().isascii() and key.strip().isprintable()):
        raise refusal(name, "a key must be one line of ASCII")
    return key.strip()
