"""Reads `task.toml`."""

import re
import tomllib
from collections import Counter
from functools import cache, partial

from trialyard.domain.errors import Finding, broken_file
from trialyard.domain.tasks.task import Task
from trialyard.domain.text import UndecodableError, decode
from trialyard.domain.values import shorten
from trialyard.formats.harbor.task_settings import MAX_SETTINGS_BYTES, Key, TaskSettings
from trialyard.system.capped_child import parsing

_FILE = "task.toml"
_DEPTH = 6


def parse_task_toml(data: bytes) -> tuple[Task, list[Finding]]:
    """The task as far as this file describes it, and warnings. Raises InvalidError."""
    if len(data) > MAX_SETTINGS_BYTES:
        raise broken_file(_FILE, f"past the limit of {MAX_SETTINGS_BYTES:,} bytes")
    try:
        text = decode(data)
    except UndecodableError as error:
        raise broken_file(_FILE, str(error), error.line) from None
    try:
        with parsing(_FILE):
            tables = tomllib.loads(text)
    except RecursionError:
        raise broken_file(_FILE, "is nested too deeply") from None
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = int(place[1]) if place else text.rstrip().count("\n") + 1
        raise broken_file(_FILE, f"not valid TOML: {shorten(str(error), 200)}", line) from None
    return TaskSettings(_FILE, tables, cache(partial(_lines, text))).task()


def _lines(text: str) -> dict[Key, int]:
    """tomllib keeps no positions, so this reads the lines again."""
    lines: dict[Key, int] = {}
    lengths: Counter[Key] = Counter()
    table: Key = ()
    for number, line in enumerate(text.split("\n"), 1):
        if header := re.match(r"\s*\[(\[?)([^\[\]]+)\]", line):
            table, parts = (), _split_key(header[2])
            for at, part in enumerate(parts, 1):
                table += (part,)
                lengths[table] += bool(header[1]) and at == len(parts)
                table += (str(lengths[table] - 1),) if lengths[table] else ()
            key = table
        elif "=" in line:
            key = table + _split_key(line.partition("=")[0])
        else:
            continue
        for length in range(1, min(len(key), _DEPTH) + 1):
            lines.setdefault(key[:length], number)
    return lines


def _split_key(text: str) -> Key:
    return tuple(part.strip(" \t\"'") for part in text.split(".")[:_DEPTH])
