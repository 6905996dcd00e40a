"""Stores run configs, and turns one into jobs: one for each of its models."""

from dataclasses import dataclass, replace
from typing import Annotated, Self
from uuid import NAMESPACE_OID, UUID, uuid4, uuid5

import structlog
from fastapi import APIRouter
from pydantic import AfterValidator, ConfigDict, Field, JsonValue, ValidationError, model_validator

from trialyard.agents.catalog import DEFAULT_AGENT
from trialyard.api.context import Context, Ctx, Traceparent
from trialyard.api.gateway.wire import CONTAINERS, ENVIRONMENTS, SUBMIT, Body, JsonObject, Name, id_of, validated
from trialyard.api.problems import summarize
from trialyard.domain.errors import ConflictError, ForbiddenError, InvalidError, NotFoundError, refusal
from trialyard.domain.jobs.profiles import Role
from trialyard.domain.jobs.request import MAX_TRIALS, JobRequest
from trialyard.domain.tasks.versions import RUNNABLE_KIND
from trialyard.domain.values import shorten
from trialyard.planning.agent import choose_profile
from trialyard.planning.job import plan_job
from trialyard.store.gateway.archives import WireVersion
from trialyard.store.gateway.refs import unknown_ref

_CONFIGS = f"{CONTAINERS}/run-configs"

router = APIRouter()
# As in the SDK, where a runner has four trials going, and the default agent reaches every model through OpenRouter.
_TRIALS_PER_RUNNER = 4
_ROUTER = "openrouter/"

Models = Annotated[list[Name], Field(max_length=32), AfterValidator(lambda models: list(dict.fromkeys(models)))]
NumExamples = Annotated[int, Field(ge=-1, le=MAX_TRIALS)]
Rollouts = Annotated[int, Field(ge=1, le=64)]

logger = structlog.get_logger()


class NotRunnableError(ConflictError):
    """The version is of a kind that cannot be run."""


class RunConfig(Body):
    """A stored description of a run: the agent, the models and how many trials."""

    name: Name
    models: Models = Field(default_factory=list)
    agent: Name | None = None
    parallelism: int = Field(default=1, ge=1, le=16)
    num_examples: NumExamples | None = None
    rollouts_per_example: Rollouts | None = None
    timeout_minutes: float | None = Field(default=None, gt=0, le=30 * 24 * 60)
    task_names: list[Name] | None = None
    auto_run_on_push: bool = False
    task_set_dataset_id: JsonValue = Field(default=None, exclude=True)
    world_tasks: JsonValue = Field(default=None, exclude=True)

    @model_validator(mode="after")
    def _refuse_stored_tasks(self) -> Self:
        if self.task_set_dataset_id or self.world_tasks:
            raise ValueError("Trialyard has no task sets or world tasks; choose a bundle's tasks with taskNames")
        return self


@dataclass(frozen=True)
class Dispatch:
    """Starts the jobs of one run config on one version."""

    context: Context
    config_id: UUID
    config: RunConfig
    version: WireVersion
    traceparent: str | None

    async def start(self, *, once: bool = False) -> JsonObject:
        """Start a job for each model. With `once`, a repeat for the same config and version starts no new ones."""
        if self.version.kind != RUNNABLE_KIND:
            raise NotRunnableError(
                f"{self.version.benchmark} is a bundle of the kind {self.version.kind}, which Trialyard stores but "
                "cannot run. Run it elsewhere and file the results"
            )
        models: list[str | None] = [*self.config.models] or [None]
        runs = [await self._run(model, once) for model in models]
        version = self.version
        return {"runConfigId": self.config_id, "versionId": version.id, "versionLabel": version.label, "runs": runs}

    async def _run(self, model: str | None, once: bool) -> JsonObject:
        """Start one model's job. A refusal is returned and not raised, so that the other models still start."""
        store, settings = self.context.store, self.context.settings
        key = f"gateway:{self.config_id}:{self.version.version_id}:{model}" if once else None
        try:
            # Never as an admin, whoever starts it: any key that can submit can write a config.
            new, _ = await plan_job(self._request(model), store, settings, admin=False)
            job = await store.jobs.create(replace(new, traceparent=self.traceparent), key)
        except (InvalidError, ForbiddenError, ConflictError) as error:
            cause = summarize(str(error), error.findings if isinstance(error, InvalidError) else ())
            logger.warning("run.refused", run_config=self.config.name, model=model, error=cause)
            return {"model": model or "", "runId": "", "ok": False, "error": cause}
        await store.gateway.runs.note(job.id, self.config_id, self.config.name, model)
        logger.info("job.accepted", job_id=str(job.id), trials=job.counts.total)
        return {"model": model or "", "runId": job.id, "ok": True}

    def _request(self, model: str | None) -> JobRequest:
        config = self.config
        request = JobRequest(
            benchmark=f"{self.version.benchmark}@{self.version.version_id}",
            name=shorten(config.name, 200),
            agent=config.agent or DEFAULT_AGENT,
            tasks=config.task_names or None,
            limit=max(config.num_examples or 0, 0) or None,
            rollouts=config.rollouts_per_example or 1,
            concurrency=config.parallelism * _TRIALS_PER_RUNNER,
            deadline_sec=config.timeout_minutes and config.timeout_minutes * 60,
        )
        # A config is expected to name a model, even for an agent that calls none.
        if model is None or choose_profile(request, self.context.settings).role is not Role.AGENT:
            return request
        routed = _ROUTER + model.removeprefix(_ROUTER) if request.agent == DEFAULT_AGENT else model
        try:
            return JobRequest.model_validate(request.model_dump(exclude_unset=True) | {"model": routed})
        except ValidationError:
            raise refusal("model", "must be PROVIDER/NAME, with no space or slash at either end") from None


async def version_to_run(context: Context, slug: str | None, version_id: str | None) -> WireVersion:
    gateway = context.store.gateway
    if version_id:
        version = await gateway.archives.get(id_of("version", version_id))
        if slug not in (None, version.benchmark):
            raise NotFoundError(f"The benchmark {slug!r} has no version {version_id!r}")
        if not version.ready:
            raise ConflictError(f"The version {version_id} is a draft: its push was not finalized")
        return version
    if slug is None:
        slugs = [each.slug for each in await gateway.containers.find(None, 10, only_runnable=True)]
        if len(slugs) != 1:
            choice = f"Name one of these benchmarks: {', '.join(slugs)}"
            raise InvalidError(choice if slugs else "No benchmark can be run; push one first")
        slug = slugs[0]
    if found := await gateway.refs.find(slug, None):
        return found.version
    await gateway.containers.get(slug)
    raise unknown_ref(slug, None)


async def run_on_push(context: Context, version: WireVersion, traceparent: str | None) -> list[JsonObject]:
    runs: list[JsonObject] = []
    stored = await context.store.gateway.run_configs.all() if version.kind == RUNNABLE_KIND else {}
    for config_id, fields in stored.items():
        if (config := RunConfig.model_validate(fields)).auto_run_on_push:
            dispatch = Dispatch(context, config_id, config, version, traceparent)
            runs += (await dispatch.start(once=True))["runs"]
    return runs


class _Upsert(Body):
    model_config = ConfigDict(extra="allow")

    id: Name | None = None


class _Chosen(Body):
    id: Name


class _DispatchConfig(Body):
    run_config_id: Name
    container_id: Name | None = None
    slug: Name | None = None
    version_id: Name | None = None


class _Run(Body):
    run_config_id: Name | None = None
    models: Models | None = None
    version_id: Name | None = None
    num_examples: NumExamples | None = None
    rollouts_per_example: Rollouts | None = None

    @model_validator(mode="after")
    def _check_choice(self) -> Self:
        if not (self.run_config_id or self.models):
            raise ValueError("give a runConfigId or models")
        return self


@router.get(_CONFIGS)
async def list_configs(context: Ctx) -> JsonObject:
    configs = await context.store.gateway.run_configs.all()
    return {"runConfigs": [{"id": config_id, **config} for config_id, config in configs.items()]}


@router.post(_CONFIGS, dependencies=SUBMIT)
async def upsert_config(body: _Upsert, context: Ctx) -> JsonObject:
    """Create a run config, or change the fields of one that the request sends."""
    configs = context.store.gateway.run_configs
    config_id = id_of("run config", body.id) if body.id else uuid4()
    before = await configs.get(config_id) if body.id else {}
    config = validated(RunConfig, before | (body.model_extra or {})).model_dump(by_alias=True)
    await configs.put(config_id, config)
    return {"id": config_id, **config}


@router.delete(_CONFIGS, dependencies=SUBMIT)
async def delete_config(body: _Chosen, context: Ctx) -> JsonObject:
    await context.store.gateway.run_configs.delete(id_of("run config", body.id))
    return {"id": body.id, "deleted": True}


@router.post(f"{_CONFIGS}/dispatch", dependencies=SUBMIT)
async def dispatch_config(body: _DispatchConfig, context: Ctx, traceparent: Traceparent) -> JsonObject:
    config_id, config = await _stored(context, body.run_config_id)
    version = await version_to_run(context, body.container_id or body.slug, body.version_id)
    return await Dispatch(context, config_id, config, version, traceparent).start()


@router.post(ENVIRONMENTS + "/{slug}/run", dependencies=SUBMIT)
async def run_environment(slug: Name, body: _Run, context: Ctx, traceparent: Traceparent) -> JsonObject:
    version = await version_to_run(context, slug, body.version_id)
    given = body.model_dump(include={"models", "num_examples", "rollouts_per_example"}, exclude_none=True)
    if body.run_config_id:
        config_id, config = await _stored(context, body.run_config_id)
        config = config.model_copy(update=given)
    else:
        # The answer must name a config, so one is kept, out of the list.
        config = RunConfig(name=shorten(", ".join(given["models"]), 200)).model_copy(update=given)
        config_id = uuid5(NAMESPACE_OID, config.model_dump_json())
        await context.store.gateway.run_configs.put(config_id, config.model_dump(by_alias=True), listed=False)
    return await Dispatch(context, config_id, config, version, traceparent).start()


async def _stored(context: Context, given_id: str) -> tuple[UUID, RunConfig]:
    config_id = id_of("run config", given_id)
    return config_id, RunConfig.model_validate(await context.store.gateway.run_configs.get(config_id))
