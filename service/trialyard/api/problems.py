"""Renders errors: as RFC 9457 problem documents, or in the Gateway protocol's shape on its routes."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any, Protocol, get_args

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from trialyard.domain import errors
from trialyard.domain.errors import Finding, field_finding, suggest
from trialyard.domain.values import storable

MEDIA_TYPE = "application/problem+json"
_FINDINGS_IN_DETAIL = 5
_MAX_FIELD_ERRORS = 50
_STATUSES = {
    errors.TooLargeError: 413,
    errors.InvalidError: 422,
    errors.ForbiddenError: 403,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.GoneError: 410,
    errors.UnavailableError: 503,
    errors.TrialyardError: 500,
}
_GATEWAY_CODES = {
    400: "invalid_request",
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    405: "method_not_allowed",
    409: "conflict",
    413: "too_large",
    422: "invalid_request",
    503: "unavailable",
}


class ErrorRenderer(Protocol):
    """A function that renders an error in the shape of one protocol."""

    def __call__(
        self, status: int, detail: str, findings: Sequence[Finding] = (), headers: Mapping[str, str] | None = None
    ) -> Response:
        """Return the response for an error with this HTTP status."""


class Problem(BaseModel):
    """An error, as an RFC 9457 problem document. `errors` lists each thing that is wrong with the input."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: list[Finding]


RESPONSES: dict[int | str, dict[str, Any]] = {
    "default": {
        "description": "A problem document",
        "content": {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}},
    }
}


def problem(
    status: int, detail: str, findings: Sequence[Finding] = (), headers: Mapping[str, str] | None = None
) -> Response:
    detail = summarize(detail, findings, " in `errors`")
    body = Problem(title=HTTPStatus(status).phrase, status=status, detail=storable(detail), errors=list(findings))
    headers = {**(headers or {}), **({"Retry-After": "2"} if status == 503 else {})}
    return Response(body.model_dump_json(exclude_none=True), status, headers, MEDIA_TYPE)


def gateway_problem(
    status: int,
    detail: str,
    findings: Sequence[Finding] = (),
    headers: Mapping[str, str] | None = None,
    code: str | None = None,
) -> Response:
    """Render an error in the Gateway's shape. The message leaves out the findings, because the SDK appends them."""
    body: dict[str, object] = {
        "message": storable(detail),
        "code": code or _GATEWAY_CODES.get(status, "internal_error"),
    }
    if findings:
        body["error"] = [{"path": _gateway_path(each), "message": each.message} for each in findings]
    return JSONResponse(body, status, headers)


def _gateway_path(finding: Finding) -> list[str]:
    place = finding.file or finding.task
    return ([place] if place else []) + (finding.field.split(".") if finding.field else [])


def summarize(detail: str, findings: Sequence[Finding], rest_is: str = "") -> str:
    if not findings:
        return detail
    more = len(findings) - _FINDINGS_IN_DETAIL
    shown = "; ".join(map(str, findings[:_FINDINGS_IN_DETAIL]))
    return f"{detail}: {shown}" + (f"; and {more:,} more{rest_is}" if more > 0 else "")


def error_response(error: errors.TrialyardError, render: ErrorRenderer = problem) -> Response:
    status = next(status for kind, status in _STATUSES.items() if isinstance(error, kind))
    return render(status, str(error), error.findings if isinstance(error, errors.InvalidError) else ())


def install(app: FastAPI, render: ErrorRenderer = problem) -> None:
    @app.exception_handler(errors.TrialyardError)
    async def on_known(request: Request, error: errors.TrialyardError) -> Response:
        return error_response(error, render)

    @app.exception_handler(HTTPException)
    async def on_http(request: Request, error: HTTPException) -> Response:
        if isinstance(error.__cause__, UnicodeDecodeError | RecursionError):
            return render(400, "The body must be JSON in UTF-8, and not nested too deeply")
        return render(error.status_code, str(error.detail), headers=error.headers)

    @app.exception_handler(RequestValidationError)
    async def on_invalid(request: Request, error: RequestValidationError) -> Response:
        findings = [_finding(request, item) for item in error.errors()[:_MAX_FIELD_ERRORS]]
        return render(422, "The request is not valid", findings)

    @app.exception_handler(Exception)
    async def on_unexpected(request: Request, error: Exception) -> Response:
        return render(500, "Trialyard failed unexpectedly; its log has the details")


def _finding(request: Request, item: Mapping[str, Any]) -> Finding:
    """Describe one validation error. It never quotes the value, which may be a secret."""
    if item["type"] == "json_invalid":
        return Finding(field="body", message=f"not valid JSON: {item['ctx']['error']} at character {item['loc'][1]}")
    location, message = item["loc"][1:] or item["loc"], item["msg"]
    if item["type"] == "extra_forbidden":
        body = request.scope["route"].body_field
        annotation = body.field_info.annotation if body else None
        # An optional body is a union with None.
        known = [name for model in (annotation, *get_args(annotation)) for name in getattr(model, "model_fields", ())]
        message = "unknown field" + suggest(str(location[-1]).partition("=")[0], known)
    return field_finding(location, message)
