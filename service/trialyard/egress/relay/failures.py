"""Classifies a provider's errors. The status is not enough, because each one has several meanings."""

import math
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from enum import StrEnum
from typing import Any

from ..connections import Headers, header
from .documents import as_object, as_objects, parse_object

# 424 is Bedrock's status for an error of the model behind it.
_TRANSIENT_STATUSES = (408, 409, 424, 429)
_LONGEST_WAIT = 3600


class FailureCause(StrEnum):
    """The causes of a failed call that decide whether it is retried, and whose fault it is."""

    REFUSAL = "refusal"
    """The provider declines the content, by its policy or as an image that it cannot take."""
    LENGTH = "length"
    """The prompt or the answer does not fit."""
    LASTING_LIMIT = "lasting"
    TEMPORARY_LIMIT = "temporary"
    REQUEST_LIMIT = "request"
    """This one request is larger than the account's whole rate limit."""
    KEY = "key"
    """The key is wrong, has expired or may not call the model. Google and AWS have no 401 for that."""


# Matched with each code and type of an error. The first cause that matches holds.
_CODES = {
    FailureCause.REFUSAL: r"\w+_policy(_violation)?|refusal|content_filter|invalid_prompt|(\w+_)?image(_\w+)?"
    r"|tool_use_failed|data_inspection_failed",
    FailureCause.LENGTH: r"context_length_exceeded|max_tokens_exceeded|string_too_long",
    FailureCause.LASTING_LIMIT: r"insufficient_quota|credit_balance_exhausted|billing_(hard_limit_reached|not_active)"
    r"|(\w+_)?(spend|usage)_limit_(reached|exceeded)|usage_not_included|budget_exceeded|exceeded_current_quota_error"
    r"|openrouter_(credits|key_limit|guardrail_budget|workspace_budget)|Generate\w*PerDay[\w-]*|BILLING_DISABLED",
    FailureCause.TEMPORARY_LIMIT: r"openrouter_in_flight_budget|rate_limit_(error|exceeded)|slow_down|flex_unavailable"
    r"|(Throttling|ServiceQuotaExceeded)Exception",
    FailureCause.KEY: r"API_KEY_\w+|(AccessDenied|UnrecognizedClient|InvalidSignature|ExpiredToken)Exception"
    r"|IAM_PERMISSION_DENIED|SERVICE_DISABLED|CONSUMER_INVALID",
}
# How the messages begin of the errors that have no code of their own. These come before the codes.
_MESSAGES = {
    FailureCause.REFUSAL: r"Output blocked by content filtering policy|Could not process image"
    r"|messages\.[\w.]+\.image\.|Unable to process input image|Model produced invalid sequence as part of ToolUse",
    FailureCause.LENGTH: r"prompt is too long|Could not finish the message because max_tokens"
    r"|Input is too long for requested model|The input token count (\(\d+\) )?exceeds the maximum"
    r"|This model's maximum context length is",
    FailureCause.LASTING_LIMIT: r"Your credit balance is too low|You have reached your [\w ]*API usage limits"
    r"|Rate limit exceeded: free-models-per-day|Too many tokens per day|Your prepayment credits are depleted"
    r"|Your [\w ]+ has exceeded its (monthly )?spending cap",
    FailureCause.REQUEST_LIMIT: r"Request too large for \S+ .*on tokens per",
    FailureCause.KEY: r"Please pass a valid API key|Your API key was reported as leaked",
}
# Bedrock puts this before the words of the model's own API.
_PASSED_ON = "The model returned the following errors: "
# An error that comes after a 200 has only a code where its status would have been.
_CODES_OF_STATUS = {
    400: r"data_residency_mismatch|invalid_request(_error)?|token_limit_exceeded|ValidationException",
    401: r"authentication(_error)?|invalid_api_key",
    402: r"billing_error|payment_required",
    403: r"permission_(denied|error)",
    404: r"model_not_found|not_found(_error)?",
    408: r"ModelTimeoutException",
    412: r"precondition_failed",
    413: r"(payload|request)_too_large",
    422: r"unprocessable",
    424: r"ModelStreamErrorException",
    503: r"ServiceUnavailableException",
}
_STATUS_OF_LIMIT = {
    FailureCause.LASTING_LIMIT: 402,
    FailureCause.TEMPORARY_LIMIT: 429,
    FailureCause.REQUEST_LIMIT: 429,
}


@dataclass(frozen=True)
class CallFailure:
    """Why a call to a provider failed."""

    status: int | None
    """None if the provider could not be reached, or its answer was cut."""
    message: str
    cause: FailureCause | None = None
    retry_after: float | None = None

    @property
    def limit(self) -> FailureCause | None:
        return self.cause if self.cause in _STATUS_OF_LIMIT else None

    @property
    def is_transient(self) -> bool:
        """Whether the same call may succeed later."""
        if self.cause:
            return self.cause is FailureCause.TEMPORARY_LIMIT
        return self.status is None or self.status >= 500 or self.status in _TRANSIENT_STATUSES

    @property
    def is_ambiguous(self) -> bool:
        """Whether a bad request and a closed account could both cause it: each gets a 400 or a 403."""
        # Nor does the message tell, because it may quote the request.
        return not self.is_transient and self.status not in (401, 402, 429) and self.cause is not FailureCause.LENGTH


def read_failure(envelope: dict[str, Any], status: int | None = None, wait: float | None = None) -> CallFailure:
    """Classify the error that `envelope` is or holds. `status` is the response's, unless that was a success."""
    error = as_object(envelope.get("error")) or envelope
    message = str(error.get("message") or envelope.get("error") or "")
    codes, wait = _codes(envelope), _retry_delay(error) if wait is None else wait
    cause = FailureCause.REFUSAL if _is_passed_on_refusal(as_object(error.get("metadata"))) else _cause(codes, message)
    if status is None and re.fullmatch(r"[45][0-9][0-9]", str(error.get("code"))):
        status = int(error["code"])
    if status is None:
        known = (each for code in codes for each, pattern in _CODES_OF_STATUS.items() if re.fullmatch(pattern, code))
        status = _STATUS_OF_LIMIT.get(cause, 400) if cause else next(known, 500)
    if cause is None and status in (402, 429):
        # OpenRouter sends a Retry-After only with the 402 that is worth waiting out.
        cause = FailureCause.LASTING_LIMIT if status == 402 and wait is None else FailureCause.TEMPORARY_LIMIT
    if cause is FailureCause.TEMPORARY_LIMIT and (wait or 0) > _LONGEST_WAIT:
        cause = FailureCause.LASTING_LIMIT
    return CallFailure(status, message, cause, wait and min(wait, _LONGEST_WAIT))


def retry_after(headers: Headers) -> float | None:
    """Return the seconds that the headers ask a client to wait, if they do."""
    for name, unit in ((b"retry-after-ms", 0.001), (b"retry-after", 1)):
        with suppress(ValueError):
            if 0 <= (seconds := float(header(headers, name)) * unit) < math.inf:
                return seconds
    with suppress(ValueError, OverflowError):
        return max(parsedate_to_datetime(header(headers, b"retry-after")).timestamp() - time.time(), 0)
    return None


def _retry_delay(error: dict[str, Any]) -> float | None:
    # Google says how long to wait among an error's details, and not in a header.
    texts = (str(each.get("retryDelay")) for each in as_objects(error.get("details")))
    delays = (re.fullmatch(r"([0-9]{1,9}(\.[0-9]+)?)s", text) for text in texts)
    return next((float(delay[1]) for delay in delays if delay), None)


def _codes(envelope: dict[str, Any]) -> list[str]:
    error = as_object(envelope.get("error")) or envelope
    # A whole response has metadata too, but that is the agent's own.
    is_bare = envelope.keys() == {"error", "metadata"}
    metadata = as_object(error.get("metadata")) or as_object(envelope["metadata"] if is_bare else None)
    details = as_objects(error.get("details"))
    codes = [metadata.get("limit_source"), as_object(error.get("details")).get("error_code")]
    codes += [each.get("reason") for each in details]
    codes += [quota.get("quotaId") for each in details for quota in as_objects(each.get("violations"))]
    # OpenRouter's own type is exact, and the API's code beside it is only the nearest that there is.
    if exact := [parent["error_type"] for parent in (metadata, error, envelope) if parent.get("error_type")]:
        codes += exact
    elif is_bare and error.get("code") == "invalid_prompt":
        # From OpenAI this code is a refusal. In this envelope it is OpenRouter's for any bad request.
        codes.append("invalid_request")
    else:
        codes += [error.get("code"), error.get("type")]
    return [str(code)[:100] for code in codes if code]


def _cause(codes: list[str], message: str) -> FailureCause | None:
    words = message[:500].removeprefix(_PASSED_ON)
    by_message = [cause for cause, pattern in _MESSAGES.items() if re.match(pattern, words)]
    by_code = [cause for cause, pattern in _CODES.items() if any(re.fullmatch(pattern, code) for code in codes)]
    return next(iter(by_message + by_code), None)


def _is_passed_on_refusal(metadata: dict[str, Any]) -> bool:
    """Return whether OpenRouter's moderation or guardrails, or the provider behind it, refused the content."""
    raw = metadata.get("raw")
    upstream = parse_object(raw) if isinstance(raw, str) else as_object(raw)
    codes = [str(metadata.get("provider_code"))[:100], *_codes(upstream)]
    message = str(as_object(upstream.get("error")).get("message"))
    return bool(metadata.keys() & {"flagged_input", "patterns"}) or _cause(codes, message) is FailureCause.REFUSAL
