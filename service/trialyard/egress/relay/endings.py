"""Reads how a model's answer ends, as the answer passes: Messages, Chat, Responses, Gemini's or Bedrock's."""

import base64
import re
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ..wire import Headers, header
from . import eventstream
from .documents import parse_table, parse_tables, table, tables
from .metering import BEDROCK_METRICS, UsageMeter

MAX_DOCUMENT_BYTES = 32 * 1024 * 1024
_MAX_ERRORS = 8
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_ERROR_EVENTS = ("error", "response.error", "response.failed")
_BEDROCK_ENDINGS = ("stopReason", "amazon-bedrock-guardrailAction", BEDROCK_METRICS)
_BEDROCK_COUNTS = {
    "inputTokenCount": b"input-token-count",
    "outputTokenCount": b"output-token-count",
    "cacheReadInputTokenCount": b"cache-read-input-token-count",
    "cacheWriteInputTokenCount": b"cache-write-input-token-count",
}
_TELLING_KEYS = (
    "usage",
    "finish_reason",
    "fallback",
    "usageMetadata",
    "groundingMetadata",
    "finishReason",
    "blockReason",
)
_WORTH_PARSING = re.compile('"({})"'.format("|".join((*_TELLING_KEYS, *_LAST_EVENTS, *_ERROR_EVENTS))).encode())
_OUTPUT = re.compile(rb'"(content|delta|text|tool_calls)":\s*("[^"]|\[\s*\{)')
# OpenRouter's finish reason is "error" also where the model itself wrote a bad call, or was stopped by a filter.
_MODELS_OWN = re.compile(
    r"malformed_\w+|\w+_tool_calls?|\w*safety|\w*recitation|\w*prohibited_content|blocklist|spii|refusal", re.IGNORECASE
)


@dataclass
class AnswerEnding:
    headers: Headers = field(default_factory=list)
    ended: bool = False
    """It is a whole answer: a stream with its last event, or a document of one of the APIs."""
    errors: list[dict[str, Any]] = field(default_factory=list)
    """Each is, or holds, an error."""
    meter: UsageMeter = field(default_factory=UsageMeter)
    _has_output: bool = False
    _event: bytes = b""
    _pending: bytearray = field(default_factory=bytearray)
    _outside_events: bytearray = field(default_factory=bytearray)

    @property
    def streamed(self) -> bool:
        return self._is_aws_stream or "event-stream" in header(self.headers, b"content-type")

    @property
    def _is_aws_stream(self) -> bool:
        return eventstream.CONTENT_TYPE in header(self.headers, b"content-type")

    def feed(self, data: bytes) -> None:
        if len(self._pending) < MAX_DOCUMENT_BYTES:
            self._pending += data
        if self._is_aws_stream:
            for headers, payload in eventstream.take_messages(self._pending):
                self._read_aws_message(headers, parse_table(payload))
        elif self.streamed and b"\n" in data:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                self._read_line(line)

    def finish(self) -> None:
        if self.streamed:
            self._read_line(self._pending)
        elif kind := header(self.headers, b"x-amzn-errortype"):
            self._add_aws_error(kind.partition(":")[0], parse_table(self._pending))
        elif counts := _bedrock_counts(self.headers):
            self._read_document({BEDROCK_METRICS: counts})
        self.meter.read({"service_tier": header(self.headers, b"x-amzn-bedrock-service-tier")})
        # Unless it is asked for server-sent events, Gemini streams one array.
        for document in parse_tables(self._outside_events if self.streamed else self._pending):
            self._read_document(document)

    def _read_aws_message(self, headers: dict[str, str], payload: dict[str, Any]) -> None:
        if kind := headers.get(":exception-type") or headers.get(":error-code"):
            self._add_aws_error(kind, payload or {"message": headers.get(":error-message")})
        elif headers.get(":event-type") == "chunk":
            # InvokeModel wraps each event of the model's own API.
            with suppress(ValueError):
                self._read_document(parse_table(base64.b64decode(str(payload.get("bytes")))))
        else:
            self._read_document(payload)

    def _add_aws_error(self, kind: str, said: dict[str, Any]) -> None:
        """A stream spells the same error with a small first letter, and may have the status of the model's own API."""
        message = said.get("originalMessage") or said.get("message") or said.get("Message")
        error = {
            "type": kind[:1].upper() + kind[1:],
            "message": message or kind,
            "code": said.get("originalStatusCode"),
        }
        self._add_error(said if said.get("error") else {"error": error})

    def _read_line(self, line: bytearray) -> None:
        if line.startswith(b"event:") or not line.strip():
            self._event = bytes(line[6:].strip())
        elif line.startswith(b"data:") and self._event == b"error":
            self._add_error(parse_table(line[5:]) or {"message": line[5:].decode(errors="replace").strip()})
        elif line.startswith(b"data:"):
            self._has_output = self._has_output or bool(_OUTPUT.search(line))
            self.ended |= self._has_output and line[5:].strip() == b"[DONE]"
            if _WORTH_PARSING.search(line):
                self._read_document(parse_table(line[5:]))
        elif line.startswith(b"{") and (document := parse_table(line)):
            # A provider that fails may send a plain document after all. Gemini's has several lines.
            self._read_document(document)
        elif line.startswith((b"{", b"[", b"}", b"]", b" ")) and len(self._outside_events) < MAX_DOCUMENT_BYTES:
            self._outside_events += line

    def _read_document(self, document: dict[str, Any]) -> None:
        self.meter.read(document)
        choices, response = tables(document.get("choices")), table(document.get("response"))
        self.ended |= document.get("type") in _LAST_EVENTS or any(choice.get("finish_reason") for choice in choices)
        self.ended |= _ends_gemini_answer(document) or any(document.get(key) for key in _BEDROCK_ENDINGS)
        if not self.streamed:
            said = [table(choice.get("message")).get(key) for choice in choices for key in ("content", "tool_calls")]
            self.ended |= any(said) or bool(document.keys() & {"content", "output"})
            if isinstance(document.get("message"), str) and not (self.ended or document.get("error")):
                self._add_error(document)
        for holder in (response, document):
            if holder.get("error") or holder.get("type") in _ERROR_EVENTS or holder.get("status") == "failed":
                self._add_error(holder)
        for choice in choices:
            is_models_own = _MODELS_OWN.fullmatch(str(choice.get("native_finish_reason"))[:100])
            if choice.get("error") or (choice.get("finish_reason") == "error" and not is_models_own):
                self._add_error({"error": choice.get("error") or "its finish reason is `error`"})

    def _add_error(self, envelope: dict[str, Any]) -> None:
        if len(self.errors) < _MAX_ERRORS:
            self.errors.append(envelope)


def _ends_gemini_answer(document: dict[str, Any]) -> bool:
    """A prompt that is blocked gets no candidate."""
    reasons = [candidate.get("finishReason") for candidate in tables(document.get("candidates"))]
    return any([*reasons, table(document.get("promptFeedback")).get("blockReason")])


def _bedrock_counts(headers: Headers) -> dict[str, int]:
    """Return the counts that InvokeModel has in its headers, whatever the model, under their names in a stream."""
    said = {name: header(headers, b"x-amzn-bedrock-" + suffix) for name, suffix in _BEDROCK_COUNTS.items()}
    return {name: int(text) for name, text in said.items() if re.fullmatch("[0-9]{1,12}", text)}
