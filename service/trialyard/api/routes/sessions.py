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
from trialyard.store.access.keys import SESSION_LIFE

router = APIRouter(tags=["session"], route_class=StrictRoute, responses=RESPONSES)


class Session(Value):
    """The state of a browser's dashboard session."""

    scope: Scope | None = Field(description="Null if the browser is not signed in.")


class OpenedSession(Session):
    """A session that has just been opened."""

    csrf_token: str = Field(description=f"Send it as `{CSRF_HEADER}` with every request but a GET.")


@router.post("/session", status_code=201)
async def sign_in(request: Request, response: Response, context: Ctx) -> OpenedSession:
    """Open a session and set its cookie. Send an API key, or a sign-in link's token, as the bearer token."""
    auth = context.auth
    if (signed := await auth.sign_in(bearer_key(request.headers))) is None:
        why = "The API key is unknown or revoked, or the link is used up"
        raise HTTPException(401, why, {"WWW-Authenticate": "Bearer"})
    await context.store.sessions.close(auth.session_token(request.headers))
    new = await context.store.sessions.open(signed)
    # Behind a TLS proxy, only the browser knows the scheme.
    secure = request.headers.get("origin", str(request.url)).startswith("https:")
    life = int(SESSION_LIFE.total_seconds())
    response.set_cookie(auth.cookie, new.token, life, secure=secure, httponly=True, samesite="strict")
    response.headers["Cache-Control"] = "no-store"
    return OpenedSession(scope=signed.scope, csrf_token=new.csrf_token)


@router.get("/session")
async def get_session(request: Request, response: Response, context: Ctx) -> Session:
    """Get the session's scope. A browser is signed in only if it sends both the cookie and its CSRF token."""
    response.headers["Cache-Control"] = "no-store"
    with suppress(ForbiddenError):
        return Session(scope=await context.auth.scope_of_session(request.headers, to_write=True))
    return Session(scope=None)


@router.delete("/session", status_code=204)
async def sign_out(request: Request, response: Response, context: Ctx) -> None:
    await context.store.sessions.close(context.auth.session_token(request.headers))
    response.delete_cookie(context.auth.cookie)
