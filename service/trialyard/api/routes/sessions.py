"""Signing in and out of the dashboard. Each takes a header or a method that no other site can have a browser send."""

from contextlib import suppress

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import Field

from trialyard.api.access import CSRF_HEADER, bearer_key
from trialyard.api.context import Ctx
from trialyard.api.problems import RESPONSES
from trialyard.api.strict import StrictRoute
from trialyard.domain.errors import ForbiddenError
from trialyard.domain.resources import Scope
from trialyard.domain.values import Value
from trialyard.store.access.sessions import SESSION_LIFE

router = APIRouter(tags=["session"], route_class=StrictRoute, responses=RESPONSES)


class Session(Value):
    scope: Scope | None = Field(description="Null if the browser is not signed in.")


class OpenedSession(Session):
    csrf_token: str = Field(description=f"Send it as `{CSRF_HEADER}` with every request but a GET.")


@router.post("/session", status_code=201)
async def sign_in(request: Request, response: Response, context: Ctx) -> OpenedSession:
    """With an API key, or a sign-in link's token, as the bearer. Sets the session's cookie."""
    access = context.access
    if (signed := await access.to_sign_in(bearer_key(request.headers))) is None:
        why = "The API key is unknown or revoked, or the link is used up"
        raise HTTPException(401, why, {"WWW-Authenticate": "Bearer"})
    await context.store.sessions.close(access.session_token(request.headers))
    new = await context.store.sessions.open(signed)
    # Behind a TLS proxy, only the browser knows the scheme.
    secure = request.headers.get("origin", str(request.url)).startswith("https:")
    life = int(SESSION_LIFE.total_seconds())
    response.set_cookie(access.cookie, new.token, life, secure=secure, httponly=True, samesite="strict")
    response.headers["Cache-Control"] = "no-store"
    return OpenedSession(scope=signed.scope, csrf_token=new.csrf_token)


@router.get("/session")
async def get_session(request: Request, response: Response, context: Ctx) -> Session:
    """Signed in means having both the cookie and its CSRF token."""
    response.headers["Cache-Control"] = "no-store"
    with suppress(ForbiddenError):
        return Session(scope=await context.access.of_session(request.headers, to_write=True))
    return Session(scope=None)


@router.delete("/session", status_code=204)
async def sign_out(request: Request, response: Response, context: Ctx) -> None:
    await context.store.sessions.close(context.access.session_token(request.headers))
    response.delete_cookie(context.access.cookie)
