"""Tests and solutions that reach the image, where the agent can read them."""

import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from trialyard.domain.evaluations.checks import Level, Remark, Rule
from trialyard.domain.values import shorten
from trialyard.formats.archives.tree import File, Folder, Parts
from trialyard.formats.dockerfile import instructions
from trialyard.formats.harbor.task_text import COMPOSE_FILE, DOCKERFILE, lookup, read_text

_HIDDEN = ("tests", "verifier", "solution", "oracle")
_ENTRY_SCRIPTS = ("test.sh", "solve.sh")
_MAX_COPIES = 10
_BLANK_BYTES = 64


@dataclass(frozen=True)
class Copy:
    line: int
    sources: list[str]
    target: str


def leaks(task: Folder) -> Iterator[Remark]:
    copies = list(copies_in(read_text(task, DOCKERFILE)))
    # An entry script is never the agent's input, so those come first.
    twins = sorted(_twins(task, copies), key=lambda remark: remark.level is not Level.ERROR)
    yield from twins[:_MAX_COPIES]
    if len(twins) > _MAX_COPIES:
        message = f"{len(twins) - _MAX_COPIES:,} more files are copies of the tests or the solution"
        yield Remark(level=Level.WARNING, rule=Rule.LEAK, file="environment", message=message)
    reported = {remark.line for remark in twins}
    for copy in copies:
        if copy.line not in reported and (source := _suspect(task, copy)):
            message = f"copies {shorten(source, 200)} to {shorten(copy.target, 200)}, where the agent can read it"
            yield Remark(level=Level.WARNING, rule=Rule.LEAK, file=DOCKERFILE, line=copy.line, message=message)


def _suspect(task: Folder, copy: Copy) -> str | None:
    """By name. A tests/ folder in environment/ that goes elsewhere than /tests is the project's own."""
    for source in copy.sources:
        parts = _parts(source)
        top = parts[0] if parts else ""
        is_own = top in ("tests", "verifier") and lookup(task, f"environment/{top}") is not None
        if copy.target.startswith("/") and _parts(copy.target)[:1] in [(name,) for name in _HIDDEN]:
            return source
        if (top in _HIDDEN and not is_own) or parts[-1:] == ("solve.sh",):
            return source
    return None


def _twins(task: Folder, copies: list[Copy]) -> Iterator[Remark]:
    """By content."""
    hidden: dict[str, Parts] = {}
    for parts, file in task.walk():
        inside = parts[2:] if parts[0] == "steps" else parts
        if len(inside) > 1 and inside[0] in _HIDDEN and isinstance(file, File) and not _is_blank(file):
            hidden[file.sha256] = parts if parts[-1] in _ENTRY_SCRIPTS else hidden.get(file.sha256, parts)
    context = lookup(task, "environment")
    if not isinstance(context, Folder):
        return
    # With no Dockerfile all of it goes into the workdir, and Compose can mount or build any of it.
    takes_all = not lookup(task, DOCKERFILE) or bool(lookup(task, COMPOSE_FILE))
    ignores = read_text(task, "environment/.dockerignore").split("\n")
    for parts, file in context.walk():
        if not isinstance(file, File) or parts == ("Dockerfile",) or (original := hidden.get(file.sha256)) is None:
            continue
        path, of = "/".join(("environment", *parts)), "/".join(original)
        level = Level.ERROR if original[-1] in _ENTRY_SCRIPTS else Level.WARNING
        copy = next((copy for copy in copies if any(covers(source, parts) for source in copy.sources)), None)
        if copy and not _is_ignored(ignores, parts):
            message = f"puts {path}, a copy of {of}, where the agent can read it"
            yield Remark(level=level, rule=Rule.LEAK, file=DOCKERFILE, line=copy.line, message=message)
        elif takes_all:
            yield Remark(level=level, rule=Rule.LEAK, file=path, message=f"is a copy of {of} that the agent may read")


def entry_scripts(task: Folder) -> Iterator[Parts]:
    return (parts for parts, _ in task.walk() if parts[-1] in _ENTRY_SCRIPTS and parts[0] in (*_HIDDEN, "steps"))


def _is_blank(file: File) -> bool:
    return file.size <= _BLANK_BYTES and not file.head(_BLANK_BYTES).strip()


def copies_in(dockerfile: str) -> Iterator[Copy]:
    for instruction in instructions(dockerfile):
        if instruction.keyword not in ("COPY", "ADD"):
            continue
        rest = instruction.arguments
        flags: list[str] = []
        while rest.startswith("--"):
            flag, *after = rest.split(maxsplit=1)
            rest, flags = "".join(after), [*flags, flag]
        words = _words(rest)
        if len(words) > 1 and not any(flag.startswith("--from=") for flag in flags):
            yield Copy(instruction.line, words[:-1], words[-1])


def _words(arguments: str) -> list[str]:
    try:
        listed = json.loads(arguments)
    except (ValueError, RecursionError):
        listed = None
    return list(map(str, listed)) if isinstance(listed, list) else [word.strip("\"'") for word in arguments.split()]


def _parts(path: str) -> Parts:
    """As Docker reads a source: `..` cannot leave the context."""
    return tuple(filter(None, posixpath.normpath(f"/{path}").split("/")))


def covers(pattern: str, path: Parts) -> bool:
    """Whether it matches the file, or a folder above it."""
    wanted = _parts(pattern)
    if "**" in wanted:
        at = wanted.index("**")
        before, after = "/".join(wanted[:at]), "/".join(part for part in wanted[at:] if part != "**")
        return covers(before, path) and any(covers(after, path[skipped:]) for skipped in range(at, len(path)))
    return len(wanted) <= len(path) and all(map(fnmatchcase, path, wanted))


def _is_ignored(patterns: list[str], path: Parts) -> bool:
    """The last line that matches decides."""
    for pattern in map(str.strip, reversed(patterns)):
        if pattern and not pattern.startswith("#") and covers(pattern.removeprefix("!"), path):
            return not pattern.startswith("!")
    return False
