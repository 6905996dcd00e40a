"""Tells the kinds of bundle that are not Harbor tasks apart, as the Gateway SDK does. None of their code is run."""

import re
import tomllib

from trialyard.domain.text import decode, has_deep_key
from trialyard.domain.versions import Kind
from trialyard.formats.tree import File, Folder

_MARKERS = {"gateway-api-world.toml": Kind.API, "gateway-bundle.toml": Kind.BUNDLE, "gateway-env.toml": Kind.MOCK_TOOLS}
_SEARCHED_BYTES = 1024 * 1024
_FIRST_V1_RELEASE = (0, 2)
_REQUIREMENT = re.compile(r"\s*verifiers\s*(?:\[[^\]]*\])?[\s(]*([<>=~!][^;]*)", re.IGNORECASE)
_LOWER_BOUND = re.compile(r"(?:>=?|~=|==)\s*v?(\d{1,9})(?:\.(\d{1,9}))?")
_V1_IMPORT = re.compile(
    rb"^[ \t]*(?:(?:from|import)[ \t]+verifiers\.v1\b|from[ \t]+verifiers[ \t]+import[ \t][^#\n]{0,200}\bv1\b)",
    re.MULTILINE,
)
_TASKSET = re.compile(rb"^[ \t]*class[ \t]+\w+(?:\[[^\]\n]{0,200}\])?[ \t]*\([^)]{0,500}\bTaskset\b", re.MULTILINE)


def marked_kind(root: Folder) -> Kind | None:
    """The kinds that a file at the root declares. They win over any tasks."""
    return next((kind for marker, kind in _MARKERS.items() if marker in root.entries), None)


def python_kind(root: Folder) -> Kind:
    """What is left once there is no marker and no task."""
    modules = (file for parts, file in root.walk() if isinstance(file, File) and parts[-1].endswith(".py"))
    return Kind.VERIFIERS_V1 if _requires_v1(root) or any(map(_uses_v1, modules)) else Kind.VERIFIERS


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


def _requires_v1(root: Folder) -> bool:
    file = root.entries.get("pyproject.toml")
    if not isinstance(file, File):
        return False
    try:
        text = decode(file.head(_SEARCHED_BYTES))
        if has_deep_key(text):
            return False
        requirements = [_REQUIREMENT.match(each) for each in tomllib.loads(text)["project"]["dependencies"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
    bounds = [bound for found in requirements if found for bound in _LOWER_BOUND.findall(found[1])]
    return any((int(major), int(minor or 0)) >= _FIRST_V1_RELEASE for major, minor in bounds)


def _uses_v1(module: File) -> bool:
    source = module.head(_SEARCHED_BYTES).removeprefix(b"\xef\xbb\xbf")
    return bool(_V1_IMPORT.search(source) or (b"__all__" in source and _TASKSET.search(source)))
