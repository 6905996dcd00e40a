"""Tells the kinds of bundle that are not Harbor tasks apart, as the Gateway SDK does. None of their code is run."""

import re
import tomllib

from trialyard.domain.tasks.versions import Kind
from trialyard.domain.text import decode
from trialyard.formats.archives.tree import File, Folder
from trialyard.system.capped_child import parsing

_MARKERS = {"gateway-api-world.toml": Kind.API, "gateway-bundle.toml": Kind.BUNDLE, "gateway-env.toml": Kind.MOCK_TOOLS}
_SEARCHED_BYTES = 1024 * 1024
_FIRST_V1_RELEASE = (0, 2)
_REQUIREMENT = re.compile(r"\s*verifiers(?![\w.-])\s*(?:\[[^\]]*\])?[\s(]*([<>=~!][^;]*)?", re.IGNORECASE)
_LOWER_BOUND = re.compile(r"(?:>=?|~=|==)\s*v?(\d{1,9})(?:\.(\d{1,9}))?")
_V1_IMPORT = re.compile(
    rb"^[ \t]*(?:(?:from|import)[ \t]+verifiers\.v1\b|from[ \t]+verifiers[ \t]+import[ \t][^#\n]{0,200}\bv1\b)",
    re.MULTILINE,
)
_V0_SIGN = re.compile(rb"\bload_environment\b|^[ \t]*(?:from|import)[ \t]+verifiers\b", re.MULTILINE)
_TASKSET = re.compile(rb"^[ \t]*class[ \t]+\w+(?:\[[^\]\n]{0,200}\])?[ \t]*\([^)]{0,500}\bTaskset\b", re.MULTILINE)


def marked_kind(root: Folder) -> Kind | None:
    """The kinds that a file at the root declares. They win over any tasks."""
    return next((kind for marker, kind in _MARKERS.items() if marker in root.entries), None)


def python_kind(root: Folder) -> Kind | None:
    """None unless the upload's Python is written for the verifiers library."""
    requirements = _requirements(root)
    bounds = [bound for each in requirements for bound in _LOWER_BOUND.findall(each)]
    if any((int(major), int(minor or 0)) >= _FIRST_V1_RELEASE for major, minor in bounds):
        return Kind.VERIFIERS_V1
    is_v0 = bool(requirements)
    for parts, file in root.walk():
        if isinstance(file, File) and parts[-1].endswith(".py"):
            source = file.head(_SEARCHED_BYTES).removeprefix(b"\xef\xbb\xbf")
            if _V1_IMPORT.search(source) or (b"__all__" in source and _TASKSET.search(source)):
                return Kind.VERIFIERS_V1
            is_v0 = is_v0 or bool(_V0_SIGN.search(source))
    return Kind.VERIFIERS if is_v0 else None


def is_python_package(root: Folder) -> bool:
    """A task's own Python, in tests/ or environment/, does not count."""
    if any(name == "pyproject.toml" or name.endswith(".py") for name in root.entries):
        return True
    holders = (root, root.entries.get("src"))
    return any(
        isinstance(child, Folder) and name != "tests" and "__init__.py" in child.entries
        for holder in holders
        if isinstance(holder, Folder)
        for name, child in holder.entries.items()
    )


def _requirements(root: Folder) -> list[str]:
    """The versions that each dependency on verifiers asks for, which may be empty."""
    file = root.entries.get("pyproject.toml")
    if not isinstance(file, File):
        return []
    try:
        with parsing("pyproject.toml"):
            listed = tomllib.loads(decode(file.head(_SEARCHED_BYTES)))["project"]["dependencies"]
            return [found[1] or "" for found in map(_REQUIREMENT.match, listed) if found]
    except (ValueError, KeyError, TypeError, RecursionError):
        return []
