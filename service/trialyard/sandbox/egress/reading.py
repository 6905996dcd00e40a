"""Reads how a model's answer ends, as the answer passes: Messages, Chat or Responses."""

import re
from dataclasses import dataclass, field
from typing import Any

from .documents import parse_table, table, tables
from .metering import Meter

MAX_DOCUMENT_BYTES = 32 * 1024 * 1024
_MAX_ERRORS = 8
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_ERROR_EVENTS = ("error", "response.error", "response.failed")
_WORTH_PARSING = re.compile(
    '"({})"'.format("|".join(("usage", "finish_reason", "fallback", *_LAST_EVENTS, *_ERROR_EVENTS))).encode()
)
_OUTPUT = re.compile(rb'"(content|delta|text|tool_calls)":\s*("[^"]|\[\s*\{)')
# OpenRouter's finish reason is "error" also where the model itself wrote a bad call, or was stopped by a filter.
_MODELS_OWN = re.compile(
    r"malformed_\w+|\w+_tool_calls?|\w*safety|\w*recitation|\w*prohibited_content|blocklist|spii|refusal", re.IGNORECASE
)


@dataclass
class Reading:
    streamed: bool
    ended: bool = False
    """It is a whole answer: a stream with its last event, or a document of one of the APIs."""
    errors: list[dict[str, Any]] = field(default_factory=list)
    """Each is, or holds, an error."""
    meter: Meter = field(default_factory=Meter)
    _has_output: bool = False
    _event: bytes = b""
    _pending: bytearray = field(default_factory=bytearray)

    def feed(self, data: bytes) -> None:
        if len(self._pending) < MAX_DOCUMENT_BYTES:
            self._pending += data
        if self.streamed and b"\n" in data:
            *lines, self._pending = self._pending.split(b"\n")
            for line in lines:
                self._read_line(line)

    def finish(self) -> None:
        if self.streamed:
            self._read_line(self._pending)
        else:
            self._read_document(parse_table(self._pending))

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
        elif line.startswith(b"{"):
            # A provider that fails before its first event may send a plain document after all.
            self._read_document(parse_table(line))

    def _read_document(self, document: dict[str, Any]) -> None:
        self.meter.read(document)
        choices, response = tables(document.get("choices")), table(document.get("response"))
        self.ended |= document.get("type") in _LAST_EVENTS or any(choice.get("finish_reason") for choice in choices)
        if not self.streamed:
            said = [table(choice.get("message")).get(key) for choice in choices for key in ("content", "tool_calls")]
            self.ended |= any(said) or bool(document.keys() & {"content", "output"})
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
