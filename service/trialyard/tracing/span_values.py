"""Cuts the values of spans to size. JSON stays valid, and every cut says what it took."""

import json
from itertools import islice
from typing import Any

VALUE_CHARACTERS = 16_000
_MARK_CHARACTERS = 40
_SHORTEST_STRING = 64


def cut_text(text: str, limit: int) -> str:
    """Keeps both ends, since a command's verdict comes last."""
    if len(text) <= max(limit, _MARK_CHARACTERS):
        return text
    kept = max(limit - _MARK_CHARACTERS, 0)
    head, tail = text[: kept - kept // 3], text[len(text) - kept // 3 :]
    return f"{head}[… {len(text) - kept:,} characters cut …]{tail}"


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def cut_json(value: Any, limit: int) -> str:
    """Long strings go first, and then the ends of long arrays and objects, so that the shape is kept."""
    text = whole = to_json(value)
    characters = items = limit * 9 // 10
    while len(text) > limit and items:
        text = to_json(_clipped(value, characters, items))
        characters, items = max(characters // 2, _SHORTEST_STRING), items // 2
    return text if len(text) <= limit else to_json({"…": f"[… {len(whole):,} characters cut …]"})


def _clipped(value: Any, characters: int, items: int) -> Any:
    if isinstance(value, str):
        return cut_text(value, characters)
    if isinstance(value, list):
        kept = [_clipped(item, characters, items) for item in value[:items]]
        return kept if len(value) <= items else [*kept, f"[… {len(value) - items:,} items cut …]"]
    if isinstance(value, dict):
        fields = {
            cut_text(key, characters): _clipped(item, characters, items) for key, item in islice(value.items(), items)
        }
        return fields if len(value) <= len(fields) else fields | {"…": f"[… {len(value) - len(fields):,} keys cut …]"}
    return value
