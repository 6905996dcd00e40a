"""What the Gateway's requests have in common."""

import json
from typing import Annotated, Any, TypeVar
from uuid import UUID

import anyio
from fastapi import HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic.alias_generators import to_camel
from starlette.requests import ClientDisconnect

from trialyard.api.context import Context, require_scope
from trialyard.api.middleware import GATEWAY
from trialyard.api.uploads import spool
from trialyard.domain.errors import NotFoundError, TooLargeError
from trialyard.domain.jobs.request import BENCHMARK_NAME
from trialyard.domain.resources import Scope
from trialyard.domain.text import decode_chunks
from trialyard.domain.values import Text
from trialyard.formats.archives.tree import File
from trialyard.formats.parsers.json_stream import JsonStream
from trialyard.formats.parsers.loose_json import pieces_of
from trialyard.settings import MIB

CONTAINERS = f"{GATEWAY}/benchmark-containers"
ENVIRONMENTS = f"{GATEWAY}/environments"
SUBMIT = [require_scope(Scope.SUBMIT)]
# What the largest body takes once it is parsed, if it is mostly text.
_MAX_WEIGHT = 320 * MIB

JsonObject = dict[str, Any]
Slug = Annotated[str, Field(pattern=BENCHMARK_NAME)]
Name = Annotated[Text, Field(min_length=1, max_length=255)]
Limit = Annotated[int, Query(ge=1, le=10_000)]


class Body(BaseModel):
    """The base of Gateway request bodies. Unknown fields are ignored, because newer SDKs add them."""

    model_config = ConfigDict(alias_generator=to_camel, strict=True, allow_inf_nan=False, protected_namespaces=())


B = TypeVar("B", bound=Body)


def validated(model: type[B], body: object) -> B:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise RequestValidationError([{**item, "loc": ("body", *item["loc"])} for item in error.errors()]) from None


async def read_large(request: Request, model: type[B]) -> B:
    """Read a large JSON body. Unlike a body parameter, it is read after the scope check and parsed in a thread."""
    context: Context = request.app.state.context
    try:
        with spool(context.settings) as body:
            async for chunk in request.stream():
                body.write(chunk)
            file = File(body, 0, body.tell(), sha256="", executable=False)
            return await anyio.to_thread.run_sync(lambda: validated(model, _parse(file)), limiter=context.parsing)
    except (ValueError, RecursionError, ClientDisconnect):
        raise HTTPException(400, "The body must be whole JSON in UTF-8, and not nested too deeply") from None


def _parse(body: File) -> Any:
    stream = JsonStream(decode_chunks(pieces_of(body), "surrogatepass"), strict=json.loads)
    value = stream.read(_MAX_WEIGHT)
    if stream.lost_members:
        raise TooLargeError("The body holds too many values; send it in smaller batches")
    if stream.broken or stream.peek():
        raise ValueError("is not whole JSON")
    return value


def as_uuid(text: str | None) -> UUID | None:
    try:
        return UUID(text) if text else None
    except ValueError:
        return None


def id_of(what: str, text: str) -> UUID:
    """Parse an id. Ids are opaque to a client, so one that is no UUID is reported as unknown, not as invalid."""
    if found := as_uuid(text):
        return found
    raise NotFoundError(f"There is no {what} {text!r}")
