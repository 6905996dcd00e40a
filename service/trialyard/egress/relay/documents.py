"""Reads JSON whose shape cannot be relied on."""

import json
from typing import Any

MAX_DOCUMENT_BYTES = 32 * 1024 * 1024
_MAX_COUNT = 10**12


def parse_object(text: str | bytes | bytearray) -> dict[str, Any]:
    return as_object(_parse(text))


def parse_objects(text: bytes | bytearray) -> list[dict[str, Any]]:
    """Return the one object in `text`, or those of its array."""
    value = _parse(text)
    return as_objects(value if isinstance(value, list) else [value])


def _parse(text: str | bytes | bytearray) -> object:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def as_object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def as_objects(value: object) -> list[dict[str, Any]]:
    return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []


def amount(value: object) -> float | None:
    return value if isinstance(value, int | float) and 0 <= value < _MAX_COUNT else None


def count(parent: object, key: str) -> int:
    return int(amount(as_object(parent).get(key)) or 0)
