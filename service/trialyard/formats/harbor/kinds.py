"""Tells the kinds of bundle that are not Harbor tasks apart, as the Gateway SDK does. None of their code is run."""

import re
import tomllib
from contextlib import suppress

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import Specifier
from packaging.version import Version

from trialyard.domain.tasks.versions import Kind
from trialyard.domain.text import decode, decode_loosely
from trialyard.formats.archives.tree import File, Folder
from trialyard.system.capped_child import parsing

_MARKERS = {"gateway-api-world.toml": Kind.API, "gateway-bundle.toml": Kind.BUNDLE, "gateway-env.toml": Kind.MOCK_TOOLS}
_SEARCHED_BYTES = 1024 * 1024
_FIRST_V1_RELEASE = (0, 2)
_LOWER_BOUNDS = (">=", ">", "~=", "==", "===")
_V1_IMPORT = re.compile(
    r"^[ \t]*(?:(?:from|import)[ \t]+verifiers\.v1\b|from[ \t]+verifiers[ \t]+import[ \t][^#\n]{0,200}\bv1\b)",
    re.MULTILINE,
)
_V0_SIGN = re.compile(r"\bload_environment\b|^[ \t]*(?:from|import)[ \t]+verifiers\b", re.MULTILINE)
_TASKSET = re.compile(r"^[ \t]*class[ \t]+\w+(?:\[[^\]\n]{0,200}\])?[ \t]*\([^)]{0,500}\bTaskset\b", re.MULTILINE)


def marked_kind(root: Folder) -> Kind | None:
    """The kinds that a file at the root declares. They win over any tasks."""
    return next((kind for marker, kind in _MARKERS.items() if marker in root.entries), None)


def python_kind(root: Folder) -> Kind | None:
    """None unless the upload's Python is written for the verifiers library."""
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


def _excludes_v0(bound: Specifier) -> bool:
    try:
        release = Version(bound.version.removesuffix(".*")).release
    except ValueError:
        return False
    return bound.operator in _LOWER_BOUNDS and release >= _FIRST_V1_RELEASE


def _requirements(root: Folder) -> list[Requirement]:
    """Return the dependencies on verifiers that pyproject.toml lists."""
    file, found = root.entries.get("pyproject.toml"), []
    if isinstance(file, File):
        with suppress(ValueError, KeyError, TypeError, RecursionError), parsing("pyproject.toml"):
            for line in tomllib.loads(decode(file.head(_SEARCHED_BYTES)))["project"]["dependencies"]:
                with suppress(InvalidRequirement):
                    found.append(Requirement(line))
    return [each for each in found if each.name.lower() == "verifiers"]
