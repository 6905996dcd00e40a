"""Assembles the Gateway's routes, as an application of their own: they have their own errors, and never redirect."""

from fastapi import FastAPI, Request, Response

from trialyard.api import problems
from trialyard.api.context import Context
from trialyard.api.gateway import environments, ingest, objects, run_configs, runs, versions
from trialyard.api.gateway.run_configs import NotRunnableError


def create_gateway(context: Context) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.context = context
    problems.install(app, problems.gateway_problem)
    # Environments before runs, for a benchmark that is named "runs".
    for routes in (versions, objects, run_configs, environments, runs, ingest):
        app.include_router(routes.router)

    @app.exception_handler(NotRunnableError)
    async def on_not_runnable(request: Request, error: NotRunnableError) -> Response:
        return problems.gateway_problem(409, str(error), code="benchmark_substrate_mismatch")

    @app.exception_handler(404)
    async def on_no_route(request: Request, error: Exception) -> Response:
        return problems.gateway_problem(404, f"Trialyard does not serve {request.method} {request.url.path}")

    return app
