"""What routes depend on."""

import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import anyio
from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response, Security
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.requests import ClientDisconnect

from trialyard.api.access import Access
from trialyard.api.etags import tagged
from trialyard.api.meter import Meter
from trialyard.api.problems import RESPONSES
from trialyard.domain.errors import Finding, InvalidError, TooLargeError, suggest
from trialyard.domain.resources import Scope
from trialyard.domain.values import shorten, storable
from trialyard.settings import Settings
from trialyard.store.store import Store

MAX_PAGE = 1000
_UPLOADS_AT_ONCE = 2
_MAX_JSON_VALUES = 100_000
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_TRACEPARENT = re.compile(r"(?!ff|00.{53}-)[0-9a-f]{2}-((?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2})(-.*)?")


@dataclass
class Context:
    store: Store
    settings: Settings
    meter: Meter = field(default_factory=Meter)
    unpacking: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(_UPLOADS_AT_ONCE))
    importing: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(_UPLOADS_AT_ONCE))
    parsing: anyio.CapacityLimiter = field(default_factory=lambda: anyio.CapacityLimiter(_UPLOADS_AT_ONCE))
    closing: bool = False
    """Tells requests that wait or follow to answer now."""

    @cached_property
    def access(self) -> Access:
        return Access(self.store, self.settings)


async def _context(request: Request) -> Context:
    context: Context = request.app.state.context
    return context


Ctx = Annotated[Context, Depends(_context)]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Cursor = Annotated[int | None, Query(ge=0, lt=2**63, description="The `next` of the page before.")]


async def _is_admin(request: Request) -> bool:
    return request.scope["trialyard.scope"] is Scope.ADMIN


IsAdmin = Annotated[bool, Depends(_is_admin)]


async def _traceparent(request: Request) -> str | None:
    """W3C Trace Context has one that is malformed ignored."""
    found = _TRACEPARENT.fullmatch(request.headers.get("traceparent", "").strip())
    return f"00-{found[1]}" if found else None


Traceparent = Annotated[str | None, Depends(_traceparent)]
ARCHIVE_BODY = {
    "requestBody": {
        "required": True,
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}},
    }
}


def needs(scope: Scope) -> Any:
    async def check(request: Request) -> None:
        granted: Scope = request.scope["trialyard.scope"]
        if not granted.allows(scope):
            raise HTTPException(403, f"This needs a key with the scope {scope}, and this key has {granted}")

    return Depends(check)


async def _check_values(request: Request) -> None:
    """Each value in a body can be a validation error, which takes hundreds of times its size."""
    try:
        body = await request.body()
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut off") from None
    if _JSON_STRING.sub(b"", body).count(b",") >= _MAX_JSON_VALUES:
        raise TooLargeError(f"The request body is past the limit of {_MAX_JSON_VALUES:,} values")


class _StrictRoute(APIRoute):
    """Refuses unknown query parameters: a misspelt `dry_run` must not start a job."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        known = {parameter.alias for parameter in self.dependant.query_params}

        async def handle_strictly(request: Request) -> Response:
            if unknown := sorted(request.query_params.keys() - known)[:20]:
                findings = [
                    Finding(field=shorten(storable(name), 100), message=f"unknown parameter{suggest(name, known)}")
                    for name in unknown
                ]
                raise InvalidError("The request is not valid", findings)
            if self.body_field:
                await _check_values(request)
            return tagged(request, await handle(request))

        return handle_strictly


def guarded_router(tag: str, prefix: str = "/v1") -> APIRouter:
    """The gate has checked the key already; the security scheme is here for the OpenAPI document."""
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        route_class=_StrictRoute,
        responses=RESPONSES,
        dependencies=[Security(HTTPBearer(auto_error=False))],
    )
