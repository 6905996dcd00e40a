"""Liveness, readiness and metrics."""

import anyio
from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST

from trialyard import __version__
from trialyard.api.context import Ctx, guarded_router
from trialyard.api.problems import RESPONSES
from trialyard.domain.errors import TrialyardError, UnavailableError
from trialyard.store.gauges import read_gauges

_READY_SECONDS = 5

router = APIRouter(tags=["health"], responses=RESPONSES)
guarded = guarded_router("health", prefix="")


@router.get("/healthz")
async def live() -> dict[str, str]:
    """Check that the process answers."""
    return {"status": "ok", "version": __version__}


@router.get("/readyz")
async def ready(context: Ctx) -> dict[str, str]:
    """Check that Postgres and the blob store answer."""
    for name, check in (("Postgres", context.store.database.ping), ("The blob store", context.store.blobs.check)):
        try:
            with anyio.fail_after(_READY_SECONDS):
                await check()
        except (TrialyardError, TimeoutError):
            # This route needs no key, so it names no address.
            raise UnavailableError(f"{name} cannot be reached") from None
    return {"status": "ok"}


@guarded.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def metrics(context: Ctx) -> Response:
    return Response(context.metrics.render(await read_gauges(context.store.database)), media_type=CONTENT_TYPE_LATEST)
