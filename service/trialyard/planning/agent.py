"""Chooses a job's agent, and pins its version and options."""

import math
import re
from collections.abc import Iterable, Iterator

from pydantic import JsonValue

from trialyard.agents.catalog import DEFAULT_AGENT, Catalog, bare_profile
from trialyard.agents.packages import PackageFetcher
from trialyard.domain.errors import Finding, SetupError, refusal, suggest
from trialyard.domain.faults import InfrastructureError
from trialyard.domain.jobs.pins import PinnedAgent
from trialyard.domain.jobs.profiles import AGENT_NAME, AGENT_VERSION, Option, Profile, Role
from trialyard.domain.jobs.request import MAX_VARIABLE_BYTES, JobRequest
from trialyard.domain.tasks.mcp import McpServer
from trialyard.domain.values import shorten, storable
from trialyard.settings import Settings

_UNNAMED = "command"
_UNPINNED = "unpinned"
_TYPES: dict[str, tuple[type, ...]] = {"string": (str,), "integer": (int,), "number": (int, float), "boolean": (bool,)}


def choose_profile(request: JobRequest, settings: Settings) -> Profile:
    catalog, command = Catalog(settings), request.agent_command
    name = request.agent or (_UNNAMED if command else DEFAULT_AGENT)
    if name not in (names := catalog.names()):
        if command and re.fullmatch(AGENT_NAME, name):
            return bare_profile(name, command)
        raise refusal("agent", f"no agent {name!r}{suggest(name, names) or '; the agents are ' + ', '.join(names)}")
    try:
        profile = catalog.get(name)
    except SetupError as error:
        raise refusal("agent", str(error)) from None
    if command and (profile.on_host or profile.role is not Role.AGENT):
        raise refusal("agent_command", f"cannot replace the command of {name}")
    return profile.model_copy(update={"command": command}) if command else profile


async def pin_agent(request: JobRequest, profile: Profile, settings: Settings) -> PinnedAgent:
    options = dict(request.agent_options)
    asked = options.pop("version", None) if profile.role is Role.AGENT else None
    return PinnedAgent(
        name=profile.name,
        options={name: _check_option(profile, name, value) for name, value in options.items()},
        version=await _version(profile, None if asked is None else str(asked), settings),
        profile_digest=profile.digest,
        command=request.agent_command,
        on_host=profile.on_host,
    )


def _check_option(profile: Profile, name: str, value: JsonValue) -> JsonValue:
    field = "agent_options"
    if (option := profile.options.get(name)) is None:
        known = f"; its options are {', '.join(profile.options)}" if profile.options else "; it takes no options"
        raise refusal(
            field, f"{profile.name} has no option {shorten(name, 100)!r}{suggest(name, profile.options) or known}"
        )
    if option.type == "string" and type(value) in (int, float):
        value = str(value)
    if problem := _option_problem(option, value):
        raise refusal(field, f"{name} {problem}")
    return value


def _option_problem(option: Option, value: JsonValue) -> str | None:
    if type(value) not in _TYPES[option.type] or (isinstance(value, float) and not math.isfinite(value)):
        return f"must be of the type {option.type}"
    if option.choices and str(value) not in option.choices:
        return f"must be one of {', '.join(option.choices)}"
    if storable(str(value)) != str(value) or len(str(value).encode()) > MAX_VARIABLE_BYTES:
        return f"must be text of at most {MAX_VARIABLE_BYTES:,} bytes, with no NUL"
    return None


async def _version(profile: Profile, asked: str | None, settings: Settings) -> str:
    """Return the exact version. One that is not the profile's is looked up now, so that a wrong one fails no trial."""
    field, install = "agent_options.version", profile.install
    if asked is not None and not re.fullmatch(AGENT_VERSION, asked):
        raise refusal(field, "must be an exact version, or latest")
    if profile.on_host:
        if asked:
            raise refusal(field, "an agent on the host has the version that the host has")
        return _UNPINNED
    version = asked or profile.version or ("latest" if install.has_files else _UNPINNED)
    if not install.has_files:
        if version == "latest":
            raise refusal(field, f"{profile.name} comes from no registry, so latest cannot be looked up")
        return version
    packages = PackageFetcher(settings, settings.home)
    if version != "latest" and (version == profile.version or packages.is_supplied(profile, version)):
        return version
    try:
        return await packages.resolve(profile, version)
    except InfrastructureError as error:
        raise refusal(field, str(error)) from None


def mcp_problems(profile: Profile, servers: Iterable[McpServer], task: str | None = None) -> Iterator[Finding]:
    """Yield a finding for each MCP server that the agent cannot use. Without its tools, its score would be wrong."""
    for server in servers if profile.role is Role.AGENT else ():
        what = f"{profile.name} cannot use the MCP server {server.name}"
        if profile.mcp is None:
            yield Finding(task=task, message=f"{what}: it has no MCP support")
        elif server.transport not in profile.mcp.transports:
            yield Finding(task=task, message=f"{what}: it has no {server.transport} transport")
        elif profile.mcp.format == "instruction" and (server.headers or server.env or "${" in str(server.url)):
            yield Finding(task=task, message=f"{what}: its headers or variables would have to be in the prompt")
