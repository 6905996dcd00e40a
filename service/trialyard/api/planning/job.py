"""Checks a job request against the version that it names, and pins it."""

from collections.abc import Iterator
from dataclasses import replace

import anyio

from trialyard.agents.prices import Prices
from trialyard.api.planning.agent import choose_profile, mcp_problems, pin_agent
from trialyard.api.planning.credentials import chooses_base_url, plan_credentials
from trialyard.domain.compose import describe_refused
from trialyard.domain.errors import Finding, InvalidError, NotFoundError, refusal
from trialyard.domain.jobs import JobRequest, select_tasks, selection_digest
from trialyard.domain.mcp import merge
from trialyard.domain.pins import MODEL_KEY, Overrides, Pin, PinnedSelection, PinnedVersion, Setup, Skill
from trialyard.domain.profiles import Profile, Role
from trialyard.domain.redaction import MIN_SECRET_LENGTH
from trialyard.domain.tasks import Network
from trialyard.domain.values import plural, shorten
from trialyard.domain.variables import describe_missing, required_names
from trialyard.domain.versions import RUNNABLE_KIND, VersionSummary
from trialyard.sandbox.egress.rules import matches
from trialyard.settings import Settings
from trialyard.store.jobs import NewJob
from trialyard.store.store import Store
from trialyard.store.versions import StoredTask

_MAX_WARNINGS = 100


async def plan_job(request: JobRequest, store: Store, settings: Settings, *, admin: bool) -> tuple[NewJob, list[str]]:
    """The job to store, and the names of its tasks."""
    profile = choose_profile(request, settings)
    version = await runnable_version(request.benchmark, store)
    stored = {task.name: task for task in await store.versions.tasks(version.id)}
    names = select_tasks(list(stored), request)
    tasks = [stored[name] for name in names]
    credentials = await plan_credentials(request, profile, store, admin=admin)
    pin = Pin(
        benchmark=PinnedVersion(name=version.benchmark, version_id=version.id, digest=version.digest),
        tasks=PinnedSelection(
            count=len(tasks),
            digest=selection_digest((task.name, task.digest) for task in tasks),
            include=request.tasks,
            exclude=request.exclude_tasks,
            limit=request.limit,
        ),
        rollouts=request.rollouts,
        agent=await pin_agent(request, profile, settings),
        model=credentials.model,
        env=request.plain_env,
        mcp_servers=merge(version.mcp_servers, request.mcp_servers) if profile.role is Role.AGENT else [],
        skills=await _pin_skills(request, profile, store),
        policy=request.policy,
        reward_key=request.reward_key,
        overrides=Overrides(**dict(request) | ({} if credentials.provider else {"max_trial_cost_usd": None})),
    )
    setup = Setup(
        profile=profile,
        provider=credentials.provider,
        chose_base_url=chooses_base_url(request, credentials.provider),
        prices=request.model_prices,
        max_cost_usd=request.max_cost_usd if credentials.provider else None,
        keep_workdir=request.keep_workdir,
        stored=credentials.stored,
    )
    _refuse_unsupported(tasks, pin, profile, settings)
    await _check_limits(request, pin, setup)
    new = NewJob(request, pin, setup, credentials.secrets, tasks, warnings=[])
    return replace(new, warnings=list(_warnings(new, settings.pass_env))[:_MAX_WARNINGS]), names


async def runnable_version(benchmark: str, store: Store) -> VersionSummary:
    name, at, ref = benchmark.partition("@")
    try:
        version = await store.versions.resolve(name, ref if at else "latest")
    except NotFoundError as error:
        raise refusal("benchmark", str(error)) from None
    if version.kind != RUNNABLE_KIND:
        raise refusal("benchmark", f"is a bundle of the kind {version.kind}, which Trialyard stores but cannot run")
    return version


async def _pin_skills(request: JobRequest, profile: Profile, store: Store) -> list[Skill]:
    if not request.skills:
        return []
    if profile.skills is None:
        raise refusal("skills", f"{profile.name} cannot use skills")
    found = await store.skills.find(request.skills)
    if missing := [digest for digest in request.skills if digest not in found]:
        raise refusal("skills", f"no skill has the digest {shorten(missing[0], 100)!r}; upload it to /v1/skills")
    skills = sorted(found.values(), key=lambda skill: skill.name)
    if len({skill.name for skill in skills}) < len(skills):
        raise refusal("skills", "two skills have the same name")
    return skills


def _refuse_unsupported(tasks: list[StoredTask], pin: Pin, profile: Profile, settings: Settings) -> None:
    if findings := list(mcp_problems(profile, pin.mcp_servers)):
        raise InvalidError("The job cannot start", findings)
    replaced = {server.name for server in pin.mcp_servers}
    for stored in tasks:
        environment = stored.task.environment
        if stored.task.unsupported:
            findings.append(Finding(task=stored.name, message=f"needs {' and '.join(stored.task.unsupported)}"))
        if environment.skills_dir and profile.role is Role.AGENT and (profile.skills is None or profile.on_host):
            findings.append(Finding(task=stored.name, message=f"has a skills_dir, which {profile.name} cannot use"))
        for compose in stored.task.composes:
            if refused := describe_refused(compose.needs, settings.compose_allow):
                findings.append(Finding(task=stored.name, message=refused))
        if stored.task.stages and profile.on_host:
            findings.append(
                Finding(task=stored.name, message="has several steps, which an agent on the host cannot run")
            )
        servers = [server for server in environment.mcp_servers if server.name not in replaced]
        if servers and profile.role is Role.AGENT and profile.on_host:
            findings.append(Finding(task=stored.name, message="has MCP servers, which the host cannot reach"))
        findings += mcp_problems(profile, servers, stored.name)
    if findings:
        count = plural(len({finding.task for finding in findings}), "task")
        raise InvalidError(f"Trialyard cannot run {count}; exclude them to run the rest", findings)


async def _check_limits(request: JobRequest, pin: Pin, setup: Setup) -> None:
    """A limit that could not be enforced is refused, not ignored."""
    if setup.provider is None and request.base_url:
        raise refusal("base_url", "the job calls no model")
    if setup.provider is None or not (request.max_cost_usd or request.max_trial_cost_usd):
        return
    field = "max_cost_usd" if request.max_cost_usd else "max_trial_cost_usd"
    if not setup.provider.relayed:
        raise refusal(field, f"calls to {setup.provider.name} are not relayed, so no limit can be enforced")
    if not await anyio.to_thread.run_sync(Prices(pin.model, setup).rates):
        raise refusal(field, f"the price of {pin.model} is not known; give it in model_prices")


def _warnings(new: NewJob, pass_env: list[str]) -> Iterator[Finding]:
    """Warnings, not errors: a worker's pass_env may differ from this process's."""
    pin, profile, provider = new.pin, new.setup.profile, new.setup.provider
    for name, value in new.request.all_secrets.items():
        if 0 < len(value.strip()) < MIN_SECRET_LENGTH:
            yield Finding(field=name, message=f"has under {MIN_SECRET_LENGTH} characters, so it is not redacted")
    if provider and not provider.relayed:
        yield Finding(field="model", message=f"calls to {provider.name} are not relayed, so the agent holds the key")
    asked = (new.request.model or "").rpartition("/")[0]
    if provider and provider.name == profile.fallback_provider and not asked.startswith(provider.name):
        yield Finding(field="model", message=f"its own provider has no key, so the model is {pin.model}")
    restricted = pin.policy.distrusts_agent or any(each.task.agent.network is not Network.PUBLIC for each in new.tasks)
    if profile.on_host and restricted:
        yield Finding(field="agent", message="runs on the host, where its network cannot be restricted")
    for server in pin.mcp_servers if pin.policy.distrusts_agent else ():
        if (host := server.host(pin.env)) is not None and not matches(host, pin.overrides.allowed_hosts):
            yield Finding(
                field=server.name, message=f"under strict the agent can reach {host} only if allowed_hosts has it"
            )
    given = {*pin.env, *new.secrets, *pass_env} - {MODEL_KEY}
    uses_solution = profile.role is Role.ORACLE
    for stored in new.tasks:
        task = stored.task
        envs = task.templates(with_solution=uses_solution)
        servers = merge(task.environment.mcp_servers, pin.mcp_servers) if profile.role is Role.AGENT else []
        needed = set().union(*map(required_names, envs), *(server.required_names for server in servers))
        if missing := sorted(needed - given):
            yield Finding(task=stored.name, message=describe_missing(missing))
        if uses_solution and not task.has_solution:
            yield Finding(task=stored.name, message="has no solution/solve.sh, so it will be ungraded")
