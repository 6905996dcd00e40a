"""Drops from a task's tests and solutions what their `.harborignore` files name, in git's syntax."""

from pathspec import GitIgnoreSpec

from trialyard.domain.errors import broken_file
from trialyard.domain.text import decode
from trialyard.formats.archives.tree import File, Folder
from trialyard.system.capped_child import parsing

_NAME = ".harborignore"
_MAX_BYTES = 64 * 1024

_Rules = list[tuple[int, GitIgnoreSpec]]


def drop_ignored(task: Folder) -> None:
    steps = task.entries.get("steps")
    levels = {"": task} | {
        f"steps/{name}/": step for name, step in (steps.entries if isinstance(steps, Folder) else {}).items()
    }
    for at, level in levels.items():
        for name in ("tests", "solution", "verifier", "oracle"):
            if isinstance(level, Folder) and isinstance(folder := level.entries.get(name), Folder):
                _drop(folder, f"{at}{name}/", [])


def _drop(folder: Folder, at: str, rules: _Rules) -> None:
    """Each of `rules` has the length of the path that it starts from."""
    if (file := folder.entries.get(_NAME)) is not None:
        folder.remove(_NAME)
        rules = [*rules, (len(at), _read(file, at + _NAME))]
    for name, entry in list(folder.entries.items()):
        path = at + name + "/" * isinstance(entry, Folder)
        if _is_ignored(path, rules):
            folder.remove(name)
        elif isinstance(entry, Folder):
            _drop(entry, path, rules)


def _is_ignored(path: str, rules: _Rules) -> bool:
    """The deepest file that matches decides."""
    for start, spec in reversed(rules):
        with parsing(path[:start] + _NAME):
            if (verdict := spec.check_file(path[start:]).include) is not None:
                return verdict
    return False


def _read(file: object, path: str) -> GitIgnoreSpec:
    if not isinstance(file, File) or file.size > _MAX_BYTES:
        raise broken_file(path, f"must be a regular file of at most {_MAX_BYTES:,} bytes")
    try:
        with parsing(path):
            return GitIgnoreSpec.from_lines(decode(file.head(_MAX_BYTES)).split("\n"))
    except ValueError as error:
        raise broken_file(path, str(error)) from None
