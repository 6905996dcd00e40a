"""Agents' logs of any size, in each format and in each shape that is costly to parse."""

import json
from itertools import count

FORMATS = ["atif", "claude-code", "codex", "goose", "mini-swe-agent"]
MB = 1_000_000
# By shape: what goes in front, what is repeated, and what goes behind.
_VALUES = {
    "one huge string": ('"\U0001f600', "x", '"'),
    "tiny objects": ("[", "{},", "0]"),
    "tiny numbers": ("[", "0.5,", "0]"),
    "JSON in a string": ('"{\\"a\\":[', "{},", '0]}"'),
}
SHAPES = ["short steps", "one long reply", "deep nesting", *_VALUES]
_DOCUMENTS = {
    "atif": '{"schema_version":"ATIF-v1.7","agent":{"name":"it","version":"1"},"steps":[',
    "mini-swe-agent": '{"messages":[',
}


def _record(kind, number, arguments, reply):
    """A model's call of a tool. `reply` is the id of the reply that it is a part of."""
    key = f"c{number}"
    if kind == "atif":
        call = {"tool_call_id": key, "function_name": "bash", "arguments": "ARGUMENTS"}
        record = {"step_id": number, "source": "agent", "message": "ok", "tool_calls": [call]}
    elif kind == "claude-code":
        call = {"type": "tool_use", "id": key, "name": "bash", "input": "ARGUMENTS"}
        record = {"type": "assistant", "sessionId": "s", "uuid": key, "message": {"id": reply, "content": [call]}}
    elif kind == "codex":
        call = {"type": "function_call", "call_id": key, "name": "bash", "arguments": "ARGUMENTS"}
        record = {"type": "response_item", "payload": call}
    elif kind == "goose":
        call = {"type": "toolRequest", "id": key, "toolCall": {"value": {"name": "bash", "arguments": "ARGUMENTS"}}}
        record = {"type": "message", "message": {"id": reply, "role": "assistant", "content": [call]}}
    else:
        call = {"id": key, "function": {"name": "bash", "arguments": "ARGUMENTS"}}
        record = {"role": "assistant", "tool_calls": [call]}
    return json.dumps(record, separators=(",", ":")).replace('"ARGUMENTS"', arguments)


def _short_step(kind, number):
    if kind == "atif":
        return f'{{"step_id":{number},"source":"agent","message":"step {number}","metrics":{{"prompt_tokens":9}}}}'
    said = {
        "claude-code": {"type": "user", "sessionId": "s", "uuid": f"u{number}", "message": {"content": "go"}},
        "codex": {"type": "response_item", "payload": {"type": "message", "content": "go"}},
        "goose": {"type": "message", "message": {"role": "user", "content": [{"text": "go"}]}},
        "mini-swe-agent": {"role": "user", "content": "go"},
    }
    return json.dumps(said[kind]) if number % 2 else _record(kind, number, "{}", f"r{number}")


def log(kind, shape, size):
    """About `size` bytes. The last step is a call with the arguments {"last": true}."""
    if shape == "deep nesting":
        records = [_record(kind, 1, "[" * (size // 2) + "]" * (size // 2), "r")]
    elif shape in _VALUES:
        start, unit, end = _VALUES[shape]
        records = [_record(kind, 1, start + unit * (size // len(unit)) + end, "r")]
    else:
        records, numbers = [], count(1)
        while size > 0:
            number = next(numbers)
            records.append(_short_step(kind, number) if shape == "short steps" else _record(kind, number, "{}", "r"))
            size -= len(records[-1]) + 1
    records.append(_record(kind, len(records) + 1, '{"last":true}', "last"))
    return (_DOCUMENTS[kind] + ",".join(records) + "]}" if kind in _DOCUMENTS else "\n".join(records)).encode()
