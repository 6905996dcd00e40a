"""`verifier/state.json`, in which a task's simulated world reports on an episode and lists the calls made to it."""

from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

from trialyard.formats.parsers.loose_json import Object, count, parse, read_document, string, table, tables

# Several times what the calls of one trace take.
_MAX_WEIGHT = 96 * 1024 * 1024


@dataclass(frozen=True)
class WorldCall:
    """One tool call that the simulated world logged."""

    seq: int | None
    tool: str
    arguments: Any
    preview: Any
    error: Any
    args_hash: str
    result_hash: str
    timestamp: Any


@dataclass(frozen=True)
class WorldState:
    """The report and the calls in a state file."""

    case: str
    report: Any
    calls: list[WorldCall]
    notes: list[str]


def read_state(path: str, data: bytes) -> WorldState:
    """Return whatever can be read of a state file. This never raises."""
    document = read_document(path, data, max_weight=_MAX_WEIGHT)
    root = document.root
    audits = tables(root.get("audit_entries"))
    waiting: dict[int | None, deque[int]] = defaultdict(deque)
    for index, audit in enumerate(audits):
        waiting[count(audit.get("seq"))].append(index)
    calls = []
    for logged in tables(root.get("call_log")):
        # A hash must never be shown on another call, so entries without a number are not joined.
        matches = None if (seq := count(logged.get("seq"))) is None else waiting[seq]
        calls.append(_call(logged, audits[matches.popleft()] if matches else {}))
    calls += [_call({}, audits[index]) for index in sorted(index for left in waiting.values() for index in left)]
    calls.sort(key=lambda call: (call.seq is None, call.seq or 0))
    case, report = string(table(root, "case_state").get("title")), root.get("report")
    notes = document.notes
    if (notes and not root) or data.lstrip().startswith(b"["):
        return WorldState("", None, [], [f"Skipped {path}: not a JSON object."])
    return WorldState(case, report, calls, notes)


def _call(logged: Object, audit: Object) -> WorldCall:
    return WorldCall(
        seq=count((logged or audit).get("seq")),
        tool=string(logged.get("tool")) or string(audit.get("tool")) or "unknown",
        arguments=_unwrapped(logged.get("arguments")),
        preview=_unwrapped(logged.get("result_preview")),
        error=logged.get("error"),
        args_hash=string(audit.get("args_hash")),
        result_hash=string(audit.get("result_hash")),
        timestamp=audit.get("timestamp", logged.get("timestamp")),
    )


def _unwrapped(value: Any) -> Any:
    # Worlds write JSON in a string as often as not.
    return parsed if isinstance(value, str) and isinstance(parsed := parse(value), dict | list) else value
