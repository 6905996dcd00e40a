"""The routes that store run configs and start runs from them."""

from typing import Self
from uuid import NAMESPACE_OID, UUID, uuid4, uuid5

from fastapi import APIRouter
from pydantic import ConfigDict, model_validator

from trialyard.api.context import Context, Ctx, Traceparent
from trialyard.api.gateway.dispatch import Dispatch, Models, NumExamples, Rollouts, RunConfig, version_to_run
from trialyard.api.gateway.wire import CONTAINERS, ENVIRONMENTS, SUBMIT, Body, JsonObject, Name, id_of, validated
from trialyard.domain.values import shorten

_CONFIGS = f"{CONTAINERS}/run-configs"

router = APIRouter()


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
