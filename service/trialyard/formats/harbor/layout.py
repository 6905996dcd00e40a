"""Finds an upload's root, kind and tasks. Kinds are told apart as the Gateway SDK does it, and no code is run."""

import re
import tomllib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from posixpath import commonpath
from typing import TypeVar

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import Specifier
from packaging.version import Version

from trialyard.domain.errors import Finding
from trialyard.domain.tasks.versions import Kind
from trialyard.domain.text import decode, decode_loosely
from trialyard.domain.values import shorten
from trialyard.formats.archives.tree import File, Folder, Parts
from trialyard.system.capped_child import parsing

F = TypeVar("F", bound=Finding)

FRONT_MATTER_START_BYTES = 128
_MAX_FINDING_CHARACTERS = 2048
_PARTS = {"environment", "tests", "solution", "verifier", "oracle"}
_MARKERS = {"gateway-api-world.toml": Kind.API, "gateway-bundle.toml": Kind.BUNDLE, "gateway-env.toml": Kind.MOCK_TOOLS}
_SEARCHED_BYTES = 1024 * 1024
_FIRST_V1_RELEASE = (0, 2)
_LOWER_BOUNDS = (">=", ">", "~=", "==", "===")
# The SDK reads only this much of a requirement, so it accepts a malformed one such as `verifiers>=0.2.x`.
_REQUIREMENT_START = re.compile(r"verifiers(?![\w.-])\s*(?:\[[^\]]*\]\s*)?(?:(?:>=?|~=|==)\s*([0-9]+(?:\.[0-9]+)?))?")
_V1_IMPORT = re.compile(
    r"^[ \t]*(?:(?:from|import)[ \t]+verifiers\.v1\b|from[ \t]+verifiers[ \t]+import[ \t][^#\n]{0,200}\bv1\b)",
    re.MULTILINE,
)
_V0_SIGN = re.compile(r"\bload_environment\b|^[ \t]*(?:from|import)[ \t]+verifiers\b", re.MULTILINE)
_TASKSET = re.compile(r"^[ \t]*class[ \t]+\w+(?:\[[^\]\n]{0,200}\])?[ \t]*\([^)]{0,500}\bTaskset\b", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class TaskFolder:
    """A task's folder in an upload, and the name that the task gets."""

    name: str
    path: Parts
    folder: Folder
    is_the_upload: bool  # The upload has nothing outside this folder.

    def place(self, finding: F) -> F:
        """Return a finding about this task with the task's name, a path from the root, and bounded texts."""
        file = "/".join((*self.path, finding.file)) if finding.file else None
        texts = {"message": finding.message, "field": finding.field, "file": file}
        shortened = {name: text and shorten(text, _MAX_FINDING_CHARACTERS) for name, text in texts.items()}
        return finding.model_copy(update={"task": self.name, **shortened})


@dataclass(frozen=True)
class UploadLayout:
    """An upload's root, kind and tasks. `kind` is None if it is no kind of bundle."""

    root: Folder
    kind: Kind | None
    tasks: list[TaskFolder] = field(default_factory=list)


def find_layout(upload: Folder, benchmark: str) -> UploadLayout:
    """Find the root and the tasks. The same content gives the same root, with or without wrapping folders."""
    root = _unwrap(upload)
    if kind := marked_kind(root):
        return UploadLayout(root, kind)
    folders = {} if is_task(root) else dict(_task_folders(root, ()))
    if not is_task(root) and not any(map(is_task, folders.values())):
        has_broken_tasks = folders or _resembles_task(root)
        kind = python_kind(root) if is_python_package(root) or not has_broken_tasks else None
        if kind or not has_broken_tasks:
            return UploadLayout(root, kind)
    if not folders:
        # Back into the innermost wrapping folder, which names it.
        name = _name_of(root, upload) or benchmark
        root, folders = Folder({name: root}), {(name,): root, **dict(_nested_tasks(root, (name,)))}
    for folder in folders.values():
        folder.remove(".git")
    names, only = _names(list(folders)), tuple(root.entries) if len(root.entries) == 1 else None
    tasks = [TaskFolder(names[path], path, folder, path == only) for path, folder in folders.items()]
    return UploadLayout(root, Kind.HARBOR, tasks)


def opens_front_matter(start: bytes) -> bool:
    return bool(re.match(r"(\s*\n)?---[ \t]*[\r\n]", decode_loosely(start)))


def _unwrap(root: Folder) -> Folder:
    root.remove(".git")
    only = next(iter(root.entries.values())) if len(root.entries) == 1 else None
    if not isinstance(only, Folder):
        return root
    # A Python package is imported by its folder's name, so that folder is content.
    is_package = "__init__.py" in only.entries and not {"pyproject.toml", "setup.py"} & only.entries.keys()
    if is_package and not (marked_kind(only) or is_task(only) or any(_task_folders(only, ()))):
        return root
    return _unwrap(only)


def _name_of(root: Folder, wrapper: Folder) -> str | None:
    name = None
    while wrapper is not root:
        ((name, inside),) = wrapper.entries.items()
        assert isinstance(inside, Folder)
        wrapper = inside
    return name


def is_task(folder: Folder) -> bool:
    if "task.toml" in folder.entries:
        return True
    file = folder.lookup("task.md")
    return isinstance(file, File) and opens_front_matter(file.head(FRONT_MATTER_START_BYTES))


def _task_folders(folder: Folder, path: Parts) -> Iterator[tuple[Parts, Folder]]:
    """Yield the tasks below. A folder that lacks only its task.toml counts, so that it is reported as broken."""
    for name, child in sorted(folder.entries.items()):
        if not isinstance(child, Folder):
            continue
        if is_task(child):
            yield (*path, name), child
            yield from _nested_tasks(child, (*path, name))
        elif inside := list(_task_folders(child, (*path, name))):
            yield from inside
        elif _resembles_task(child):
            yield (*path, name), child


def _nested_tasks(folder: Folder, task: Parts, at: Parts = ()) -> Iterator[tuple[Parts, Folder]]:
    for name, child in sorted(folder.entries.items()):
        if isinstance(child, Folder) and not is_within_parts(inside := (*at, name)):
            if is_task(child) and is_whole_task(child):
                yield (*task, *inside), child
                yield from _nested_tasks(child, (*task, *inside))
            else:
                yield from _nested_tasks(child, task, inside)


def is_within_parts(path: Parts) -> bool:
    """Whether a path from a task's folder is the task's own material, where another task would be a fixture."""
    return path[0] in _PARTS or path[0] == "steps" or path[0].startswith(".")


def is_whole_task(folder: Folder) -> bool:
    names = folder.entries.keys()
    return "steps" in names or bool(names & {"instruction.md", "task.md"} and names & {"tests", "verifier"})


def _resembles_task(folder: Folder) -> bool:
    names = {name.lower() for name in folder.entries}
    has_parts = bool(names & _PARTS)
    return "task.toml" in names or (has_parts and bool(names & {"instruction.md", "task.md"}))


def _names(paths: list[Parts]) -> dict[Parts, str]:
    """Name each task by its folder, or by its path where folders repeat a name."""
    uses = Counter(path[-1] for path in paths)
    shared = commonpath(["/".join(path[:-1]) for path in paths]) + "/"
    return {path: path[-1] if uses[path[-1]] == 1 else "/".join(path).removeprefix(shared) for path in paths}


def marked_kind(root: Folder) -> Kind | None:
    """Return the kind that a marker file at the root declares. It wins over any tasks."""
    return next((kind for marker, kind in _MARKERS.items() if marker in root.entries), None)


def python_kind(root: Folder) -> Kind | None:
    """Return the generation of the verifiers library that the upload's Python is written for, if any."""
    requirements = _requirements(root)
    if any(_excludes_v0(bound) for each in requirements for bound in each.specifier):
        return Kind.VERIFIERS_V1
    is_v0 = bool(requirements)
    for parts, file in root.walk():
        if isinstance(file, File) and parts[-1].endswith(".py"):
            source = decode_loosely(file.head(_SEARCHED_BYTES))
            if _V1_IMPORT.search(source) or ("__all__" in source and _TASKSET.search(source)):
                return Kind.VERIFIERS_V1
            is_v0 = is_v0 or bool(_V0_SIGN.search(source))
    return Kind.VERIFIERS if is_v0 else None


def is_python_package(root: Folder) -> bool:
    """Whether the upload is Python code. A task's own Python, in tests/ or environment/, does not count."""
    if any(name == "pyproject.toml" or name.endswith(".py") for name in root.entries):
        return True
    parents = (root, root.entries.get("src"))
    return any(
        isinstance(child, Folder) and name != "tests" and "__init__.py" in child.entries
        for parent in parents
        if isinstance(parent, Folder)
        for name, child in parent.entries.items()
    )


def _excludes_v0(bound: Specifier) -> bool:
    with suppress(ValueError):
        return bound.operator in _LOWER_BOUNDS and Version(bound.version.rstrip(".*")).release >= _FIRST_V1_RELEASE
    return False


def _requirements(root: Folder) -> list[Requirement]:
    """Return the dependencies on verifiers that pyproject.toml lists."""
    file, found = root.entries.get("pyproject.toml"), []
    if isinstance(file, File):
        with suppress(ValueError, KeyError, TypeError, RecursionError), parsing("pyproject.toml"):
            for line in tomllib.loads(decode(file.head(_SEARCHED_BYTES)))["project"]["dependencies"]:
                try:
                    found.append(Requirement(line))
                except InvalidRequirement:
                    if start := _REQUIREMENT_START.match(line):
                        found.append(Requirement(f"verifiers>={start[1] or 0}"))
    return [each for each in found if each.name.lower() == "verifiers"]
