"""Refuses what a route does not know: a misspelt `dry_run` must not start a job."""

import json
import re
from collections.abc import Callable, Collection, Coroutine, Iterable
from typing import Any

from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from trialyard.api.etags import tagged
from trialyard.domain.errors import Finding, InvalidError, TooLargeError, suggest
from trialyard.domain.values import shorten, storable

_MAX_FINDINGS = 20
_MAX_JSON_VALUES = 100_000
_JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class StrictRoute(APIRoute):
    """Checks the query, and the body of a route that takes none. A body's model refuses its own unknown fields."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        known = {parameter.alias for parameter in self.dependant.query_params}
        takes_archive = "requestBody" in (self.openapi_extra or {})

        async def handle_strictly(request: Request) -> Response:
            findings = [
                _finding(name, f"unknown parameter{suggest(name, known)}")
                for name in _first(request.query_params.keys() - known)
            ]
            if not takes_archive:
                body = await _read(request)
                findings += [] if self.body_field else _unwanted(body, known)
            if findings:
                raise InvalidError("The request is not valid", findings)
            return tagged(request, await handle(request))

        return handle_strictly


async def _read(request: Request) -> bytes:
    """Each value in a body can be a validation error, which takes hundreds of times its size."""
    try:
        body = await request.body()
    except ClientDisconnect:
        raise HTTPException(400, "The body was cut off") from None
    if _JSON_STRING.sub(b"", body).count(b",") >= _MAX_JSON_VALUES:
        raise TooLargeError(f"The request body is past the limit of {_MAX_JSON_VALUES:,} values")
    return body


def _unwanted(body: bytes, parameters: Collection[str]) -> list[Finding]:
    """Clients send `{}` or `null` for nothing."""
    try:
        document = json.loads(body) if body.strip() else None
    except (ValueError, RecursionError):
        document = body
    if not isinstance(document, dict):
        return [] if document is None else [_finding("body", "this route takes no body")]
    return [
        _finding(
            name, "belongs in the query string" if name in parameters else "unknown field; this route takes no body"
        )
        for name in _first(document)
    ]


def _first(names: Iterable[str]) -> list[str]:
    return sorted(names)[:_MAX_FINDINGS]


def _finding(name: str, message: str) -> Finding:
    # What follows the sign in a name that was typed as NAME=value may be a secret.
    return Finding(field=shorten(storable(name.partition("=")[0]), 100), message=message)
