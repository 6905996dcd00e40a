"""Polls, lists and cancels runs."""

from typing import Annotated

import anyio
from fastapi import APIRouter, Query

from trialyard.api.context import Context, Ctx
from trialyard.api.gateway.wire import CONTAINERS, ENVIRONMENTS, SUBMIT, JsonObject, Limit, Name, as_uuid
from trialyard.domain.errors import ConflictError
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.values import now, plural
from trialyard.store.gateway.runs import GatewayRun
from trialyard.store.postgres import notifier

_LONGEST_WAIT = 50
_CANCEL_WAIT = 10
_POLL_SECONDS = 2.0
_MAX_ROLLOUTS = 10_000

router = APIRouter()


@router.get(f"{CONTAINERS}/runs")
async def list_runs(
    context: Ctx, slug: Name | None = None, status: Name | None = None, limit: Limit = 50
) -> JsonObject:
    gateway = context.store.gateway
    runs = await gateway.runs.jobs(slug, status and status.upper(), limit)
    versions = {each: await gateway.archives.get(each) for each in {run.version_id for run in runs} if each}
    rows = [
        {
            "id": run.job_id,
            "status": run.status,
            "createdAt": run.created_at,
            "score": run.score,
            "model": run.model,
            "runConfigId": run.config_id,
            "runConfigName": run.config_name,
            "versionId": run.version_id,
            "versionLabel": run.version_id and versions[run.version_id].label,
            "evaluationId": run.evaluation_id,
        }
        for run in runs
    ]
    return {"runs": rows}


@router.get(ENVIRONMENTS + "/runs/{run_id:path}")
async def get_run(
    run_id: Name, context: Ctx, wait: Annotated[float, Query(alias="waitSeconds", ge=0)] = 0
) -> JsonObject:
    run = await _await_settled(context, run_id, min(wait, _LONGEST_WAIT))
    evaluation = await context.store.evaluations.get(run.evaluation_id)
    outcomes = await context.store.gateway.runs.outcomes(run.evaluation_id, _MAX_ROLLOUTS)
    waiting = (await context.store.jobs.get(run.job_id)).waiting if run.job_id and not run.settled else None
    elapsed = (run.completed_at or now()) - (run.started_at or run.created_at)
    return {
        "runId": run_id,
        "evaluationId": run.evaluation_id,
        "status": run.status,
        "settled": run.settled,
        "avgReward": evaluation.metrics.avg_reward,
        "summary": _summary(evaluation, waiting),
        "rollouts": [
            {"task": each.task, "reward": each.reward, "verifiers": each.rewards or {}, "modelSaid": each.said}
            for each in outcomes
        ],
        "progress": {
            "stage": "rollouts" if run.started_at else "dispatched",
            "harvested": evaluation.metrics.n,
            "planned": run.planned,
            "startedAt": run.started_at,
            "completedAt": run.completed_at,
            "elapsedSeconds": max(int(elapsed.total_seconds()), 0),
        },
    }


@router.post(ENVIRONMENTS + "/runs/{run_id:path}/cancel", dependencies=SUBMIT)
async def cancel_run(run_id: Name, context: Ctx) -> JsonObject:
    store = context.store
    before = await store.gateway.runs.get(run_id, as_uuid(run_id))
    if before.job_id:
        await store.job_control.cancel(before.job_id)
    else:
        await store.gateway.filings.cancel(before.evaluation_id)
    run = await _await_settled(context, run_id, _CANCEL_WAIT)
    if not (run.cancel_requested or run.status == "CANCELLED"):
        raise ConflictError(f"The run has already finished: it is {run.status}")
    already = before.cancel_requested or before.status == "CANCELLED"
    jobs = int(before.job_id is not None and not already)
    batch = {"jobs": jobs, "terminated": jobs, "failed": 0}
    return {"runId": run_id, "status": "CANCELLED", "alreadyCancelled": already, "batch": batch}


async def _await_settled(context: Context, run_id: str, seconds: float) -> GatewayRun:
    runs, deadline = context.store.gateway.runs, anyio.current_time() + seconds
    run = await runs.get(run_id, as_uuid(run_id))
    with context.store.notifier.listen(notifier.job_ended(run.job_id or run.evaluation_id)) as ended:
        # Check again at once, in case the job ended before this began to listen.
        ended.notify()
        while not (run.settled or context.closing) and (left := deadline - anyio.current_time()) > 0:
            await ended.wait(min(left, _POLL_SECONDS))
            run = await runs.get(run_id, as_uuid(run_id))
    return run


def _summary(evaluation: Evaluation, waiting: str | None) -> str:
    graded = f"{evaluation.metrics.graded:,} of {plural(evaluation.metrics.n, 'trial')} graded"
    return "; ".join(filter(None, (graded, evaluation.error, waiting)))
