"""Stored secrets. No route returns a value."""

from typing import Annotated

from fastapi import Path, Query
from pydantic import BaseModel, ConfigDict, Field

from trialyard.api.context import Ctx, Limit, guarded_router, require_scope
from trialyard.domain.jobs.request import MAX_VARIABLE_BYTES, SECRET_NAME
from trialyard.domain.redaction.redactor import MIN_SECRET_LENGTH
from trialyard.domain.resources import Page, Scope, Secret
from trialyard.domain.values import Text

router = guarded_router("secrets")

_Name = Annotated[str, Path(pattern=SECRET_NAME)]


class NewSecret(BaseModel):
    """The value of a secret to store."""

    model_config = ConfigDict(extra="forbid", strict=True)

    value: Annotated[Text, Field(min_length=MIN_SECRET_LENGTH, max_length=MAX_VARIABLE_BYTES // 4, repr=False)]
    exposable: bool = Field(default=False, description="Let any job put it into a sandbox, where it can be read.")


@router.put("/secrets/{name}", dependencies=[require_scope(Scope.ADMIN)])
async def put_secret(name: _Name, body: NewSecret, context: Ctx) -> Secret:
    """Store a secret, or replace it. Jobs that were already accepted keep the old value."""
    return await context.store.secrets.put(name, body.value, exposable=body.exposable)


@router.get("/secrets")
async def list_secrets(
    context: Ctx, limit: Limit = 100, cursor: Annotated[str | None, Query(pattern=SECRET_NAME)] = None
) -> Page[Secret]:
    return await context.store.secrets.page(cursor or "", limit)


@router.delete("/secrets/{name}", status_code=204, dependencies=[require_scope(Scope.ADMIN)])
async def delete_secret(name: _Name, context: Ctx) -> None:
    await context.store.secrets.delete(name)
