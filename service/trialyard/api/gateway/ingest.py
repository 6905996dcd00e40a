"""Takes the results of trials that ran elsewhere."""

import os
from typing import Annotated, Any, Literal, Self

import anyio
from fastapi import APIRouter, HTTPException, Request
from pydantic import AfterValidator, ConfigDict, Field, model_validator

from trialyard.agents.catalog import providers
from trialyard.api.context import Context, Ctx, Traceparent
from trialyard.api.gateway.wire import CONTAINERS, SUBMIT, Body, JsonObject, Name, id_of, read_large
from trialyard.api.middleware import GATEWAY, basic_key
from trialyard.domain.errors import ConflictError
from trialyard.domain.evaluations.evaluation import EvaluationState
from trialyard.domain.jobs.request import MAX_TRIALS
from trialyard.domain.redaction.redactor import Redactor
from trialyard.formats.gateway.samples import MAX_ERROR, Sanitizer, read_samples, read_time
from trialyard.store.gateway.ingest import NewPart, Shard

_EVALUATIONS = f"{CONTAINERS}/evaluations"
_MAX_BATCH = 1000
_MAX_SECRETS = 10_000
_DETAILS = {"metadata", "condition_id", "agent_build_id", "applied_agent_variation", "environment_ids"}

router = APIRouter(dependencies=SUBMIT)


def _trimmed(text: str) -> str:
    if text != text.strip():
        raise ValueError("must not start or end with white space")
    return text


_Id = Annotated[Name, AfterValidator(_trimmed)]
_Count = Annotated[int, Field(ge=-1, le=MAX_TRIALS)]


class _Shard(Body):
    model_config = ConfigDict(extra="forbid")

    protocol: int = Field(ge=1, le=1)
    index: int = Field(ge=0)
    total: int = Field(ge=1, le=16)
    dispatch_id: _Id
    job_id: _Id
    slot_id: str = Field(pattern=r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$")

    @model_validator(mode="after")
    def _check_index(self) -> Self:
        if self.index >= self.total:
            raise ValueError("index must be below total")
        return self


class _Create(Body):
    version_id: Name
    model: Name | Literal[""] | None = None
    run_id: _Id | None = None
    dispatch_shard: _Shard | None = None
    idempotency_key: Name | None = None
    num_examples: _Count | None = None
    rollouts_per_example: _Count | None = None
    started_at: Any = None
    metadata: Any = None
    condition_id: Any = None
    agent_build_id: Any = None
    applied_agent_variation: Any = None
    environment_ids: Any = None

    @model_validator(mode="after")
    def _check_run(self) -> Self:
        if self.dispatch_shard and not self.run_id:
            raise ValueError("dispatchShard needs a runId")
        return self


class _Samples(Body):
    samples: list[dict[Any, Any]] = Field(max_length=_MAX_BATCH)


class _Finalize(Body):
    status: Literal["COMPLETED", "FAILED", "CANCELLED"] = "COMPLETED"
    metrics: Any = None
    completed_at: Any = None


@router.post(_EVALUATIONS)
async def create_evaluation(body: _Create, request: Request, context: Ctx, traceparent: Traceparent) -> JsonObject:
    gateway, shard = context.store.gateway, body.dispatch_shard
    version = await gateway.archives.get(id_of("version", body.version_id))
    if not version.ready:
        raise ConflictError(f"The version {version.id} is a draft: its push was not finalized")
    sanitizer = Sanitizer(await _redactor(request, context))
    given = {_Create.model_fields[name].alias or name: getattr(body, name) for name in sorted(_DETAILS)}
    opening = NewPart(
        version_id=version.version_id,
        model=body.model or None,
        run_id=body.run_id,
        shard=Shard(shard.dispatch_id, shard.index, shard.total) if shard else None,
        idempotency_key=body.idempotency_key,
        tasks=max(body.num_examples or 0, 0) or None,
        rollouts=max(body.rollouts_per_example or 0, 0) or None,
        started_at=read_time(body.started_at),
        details={key: sanitizer.value(key, value) for key, value in given.items() if value is not None},
        traceparent=traceparent,
    )
    return {"evaluationId": await gateway.filings.open(opening)}


@router.post(_EVALUATIONS + "/{part_id}/samples")
async def add_samples(part_id: Name, request: Request, context: Ctx) -> JsonObject:
    """Store samples. `inserted` counts those already there too, so that a repeat gets the same response."""
    body, redactor = await read_large(request, _Samples), await _redactor(request, context)
    try:
        batch = await anyio.to_thread.run_sync(read_samples, body.samples, part_id, redactor)
    except RecursionError:
        raise HTTPException(400, "The body is nested too deeply") from None
    await context.store.gateway.filings.add(part_id, batch)
    return {"inserted": len({filed.identity for filed in batch})}


@router.post(_EVALUATIONS + "/{part_id}/finalize")
async def finalize_evaluation(part_id: Name, body: _Finalize, request: Request, context: Ctx) -> JsonObject:
    """End an evaluation. Its metrics are computed from the samples, and the client's are not kept."""
    metrics = body.metrics if isinstance(body.metrics, dict) else {}
    given = metrics.get("error")
    error = Sanitizer(await _redactor(request, context)).text(given, MAX_ERROR) if isinstance(given, str) else None
    said, completed_at = EvaluationState(body.status.lower()), read_time(body.completed_at)
    # An SDK that got to its end has counted its samples. Its handler of crashes sends only the cause.
    crashed = bool(error) and "n" not in metrics
    state = await context.store.gateway.filings.close(part_id, said, error or None, completed_at, crashed=crashed)
    return {"evaluationId": part_id, "status": state.upper()}


@router.post(f"{GATEWAY}/ingestion")
async def ingest(request: Request) -> JsonObject:
    """Accept trace events and drop them, because each repeats a sample that is about to be sent."""
    await read_large(request, Body)
    return {"successes": [], "errors": []}


async def _redactor(request: Request, context: Context) -> Redactor:
    """Return a redactor of the secrets that are known here. The SDK sends transcripts unredacted."""
    secrets = context.store.secrets
    names = [secret.name for secret in (await secrets.page("", _MAX_SECRETS)).items]
    stored = await secrets.reveal(names) if names else {}
    variables = {name for provider in providers().values() for name in provider.credential_variables}
    own = [os.environ.get(name, "") for name in variables]
    return Redactor([basic_key(request.headers), *own, *(secret.value for secret in stored.values())])
