"""Reads `task.md`, in which BenchFlow and SkillsBench keep a task's settings and its instruction."""

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import yaml

from trialyard.domain.errors import broken_file
from trialyard.domain.text import decode_file
from trialyard.domain.values import shorten
from trialyard.formats.harbor import task_schema as schema
from trialyard.formats.harbor.task_toml import MAX_SETTINGS_BYTES, Key, TaskSettings
from trialyard.formats.parsers.plain_yaml import load_yaml
from trialyard.system.capped_child import parsing

FILE = "task.md"
_OPENING = re.compile(r"\s*?^---[ \t]*\n", re.MULTILINE)
_CLOSING = re.compile(r"^(---|\.\.\.)[ \t]*(\n|\Z)", re.MULTILINE)
_RESERVED = r"##[ \t]+(prompt|user-persona|(?:role|scene):.{1,200}?)[ \t]*$"
_FENCE = re.compile(r" {0,3}(`{3,}+(?!.*`)|~{3,})(.*)")
_HEADING = re.compile(f"^{_RESERVED}", re.MULTILINE | re.IGNORECASE)
_ESCAPED = re.compile(rf"^\\(?={_RESERVED})", re.MULTILINE | re.IGNORECASE)
_TABLES = ("metadata", "agent", "verifier", "environment", "solution", *schema.OTHER_NAMES)
_SHORTHANDS = {"image": "sandbox.docker_image", "profile": "the full settings", "profiles": "the full settings"}


@parsing(FILE)
def read_task_md(data: bytes) -> tuple[TaskSettings, str]:
    """Return the settings and the instruction. Raises InvalidError."""
    text, start, closing = _split(data)
    # Padded, so that YAML's line numbers are the file's.
    front = "\n" * text.count("\n", 0, start) + text[start : closing.start()]
    settings = TaskSettings(FILE, _tables(front), cache(partial(_lines, front)))
    for key, instead in _SHORTHANDS.items():
        if key in settings.tables:
            message = f"{key} is a shorthand that is not read; write {instead}"
            raise broken_file(FILE, message, settings.lines().get((key,)))
    return settings, _instruction(text, closing.end())


def read_instruction(data: bytes) -> str:
    """Return the instruction alone. This parses no YAML, so it needs no capped child process."""
    text, _, closing = _split(data)
    return _instruction(text, closing.end())


def _split(data: bytes) -> tuple[str, int, re.Match[str]]:
    """Return the text, where its front matter starts, and the line that closes it."""
    text = decode_file(FILE, data)
    if (opening := _OPENING.match(text)) is None:
        raise broken_file(FILE, "must begin with its settings, as YAML between two --- lines", 1)
    if (closing := _CLOSING.search(text, opening.end(), opening.end() + MAX_SETTINGS_BYTES)) is None:
        raise broken_file(FILE, f"the front matter is not closed by a --- line within {MAX_SETTINGS_BYTES:,} bytes", 1)
    return text, opening.end(), closing


def is_definitive(settings: TaskSettings) -> bool:
    """Whether the front matter is all settings. Beside a task.toml, a task.md may be a mere note."""
    tables, known = settings.tables, {*schema.TaskFile.model_fields, *schema.OTHER_NAMES}
    return bool(tables) and tables.keys() <= known and all(isinstance(tables.get(key, {}), dict) for key in _TABLES)


def _tables(front: str) -> dict[str, Any]:
    try:
        tables = load_yaml(front)
    except ValueError as error:
        place = re.search(r"at line (\d+)", str(error))
        raise broken_file(FILE, shorten(str(error), 200), int(place[1]) if place else None) from None
    if not isinstance(tables, dict | None):
        raise broken_file(FILE, "the front matter must be a table of settings", 1)
    return {str(key): value for key, value in (tables or {}).items() if value is not None}


def _instruction(text: str, start: int) -> str:
    """Return the prompt section, or else the text before any reserved one. The others are not for the agent."""
    headings = list(_headings(text, start))
    ends = [*(heading.start() for heading in headings), len(text)]
    sections = {"": text[start : ends[0]]}
    for heading, end in zip(headings, ends[1:], strict=True):
        if (name := "".join(heading[1].lower().split())) in sections:
            raise broken_file(FILE, f"the section {name} appears twice", text.count("\n", 0, heading.start()) + 1)
        sections[name] = text[heading.end() : end]
    if not (instruction := sections.get("prompt", sections[""]).strip()):
        raise broken_file(FILE, "has no instruction after its front matter")
    return _ESCAPED.sub("", instruction) + "\n"


def _headings(text: str, start: int) -> Iterator[re.Match[str]]:
    """Yield the reserved headings outside fenced code."""
    opened = ""
    for line in re.compile(r".+").finditer(text, start):
        fence = _FENCE.match(line[0])
        if opened:
            opened = "" if fence and fence[1].startswith(opened) and not fence[2].strip() else opened
        elif fence:
            opened = fence[1]
        elif heading := _HEADING.match(text, line.start()):
            yield heading
    if opened and _HEADING.search(text, start):
        raise broken_file(FILE, "a code fence is not closed, so it is unclear which sections are the agent's")


def _lines(front: str) -> dict[Key, int]:
    root = yaml.compose(front, yaml.SafeLoader)
    return dict(_places(root, ())) if root else {}


def _places(node: yaml.Node, at: Key) -> Iterator[tuple[Key, int]]:
    children = []
    if isinstance(node, yaml.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        children = [(str(number), item, item) for number, item in enumerate(node.value)]
    for name, marked, value in children:
        yield (*at, name), marked.start_mark.line + 1
        yield from _places(value, (*at, name))
