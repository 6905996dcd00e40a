"""Checks that a Python agent's class can be imported, as far as that shows without running any of its code."""

from collections.abc import Iterator, Mapping
from itertools import islice

import anyio

from trialyard.domain.errors import Finding, InvalidError, refusal, suggest
from trialyard.domain.jobs.agent_code import HARBOR, REQUIREMENTS_FILE, CodeOutline, ModuleOutline
from trialyard.domain.jobs.profiles import Profile
from trialyard.domain.jobs.request import JobRequest
from trialyard.domain.values import shorten
from trialyard.store.store import Store

_HOW_TO_UPLOAD = "send the folder that it is imported from to POST /v1/agent-code, and give that digest as agent_code"
_MAX_FINDINGS = 20


class _ModuleTree:
    """The modules of an upload and the packages above them, indexed so that no question scans them all."""

    def __init__(self, modules: Mapping[str, ModuleOutline]) -> None:
        self._parents: dict[str, list[str]] = {"": []}
        for name in modules:
            while name not in self._parents:
                self._parents[name], name = [], name.rpartition(".")[0]
        for name in sorted(self._parents.keys() - {""}, key=len):
            self._parents[name] = self._parents[name.rpartition(".")[0]] + [name] * (name in modules)
        self._complete = {
            name
            for name, parents in self._parents.items()
            if parents and all(modules[parent].names is not None for parent in parents)
        }

    def nearest(self, module: str) -> str:
        """Return the module if the upload has it, or else the nearest package that it has, or else no text."""
        while module not in self._parents:
            module = module.rpartition(".")[0]
        return module

    def with_parents(self, module: str) -> list[str]:
        """Return the uploaded modules that Python runs for a name, in order: a, a.b and a.b.c."""
        return self._parents[self.nearest(module)]

    def lacks(self, module: str) -> bool:
        """Whether the upload lacks a module that only it could have, because the module's package is there."""
        return module not in self._parents and self.nearest(module) in self._complete


async def check_agent_code(request: JobRequest, profile: Profile, store: Store) -> None:
    if profile.import_path is None:
        if request.agent_code:
            raise refusal("agent_code", f"{profile.name} is no Python class; give agent as module:Class, or omit this")
        return
    code = await store.agent_code.outline(request.agent_code) if request.agent_code else CodeOutline()
    if code is None:
        digest = shorten(request.agent_code or "", 100)
        raise refusal("agent_code", f"no code has the digest {digest!r}; upload it to POST /v1/agent-code")
    module, _, name = profile.import_path.partition(":")
    if module in code.modules:
        await anyio.to_thread.run_sync(_check_imports, module, code.modules)
        _check_class(module, name, code.modules)
        return
    may_be_installed = module.partition(".")[0] == HARBOR or code.requirements or profile.requirements
    if may_be_installed and not _ModuleTree(code.modules).lacks(module):
        return
    if not request.agent_code:
        raise refusal("agent_code", f"is needed to import {module}; {_HOW_TO_UPLOAD}")
    raise refusal("agent", f"the uploaded code has no module {module}{_module_hint(module, code.modules)}")


def _module_hint(module: str, modules: Mapping[str, ModuleOutline]) -> str:
    if deeper := next((name for name in modules if name.endswith(f".{module}")), None):
        folder = deeper.removesuffix(f".{module}").replace(".", "/")
        return f"; it is inside {folder}/, so make that folder the archive's root"
    file = module.replace(".", "/")
    return suggest(module, modules) or f"; add {file}.py at the archive's root, or its package to {REQUIREMENTS_FILE}"


def _check_imports(first: str, modules: Mapping[str, ModuleOutline]) -> None:
    """Refuse a syntax error or a missing module in what importing `first` is sure to run."""
    tree, seen = _ModuleTree(modules), set[str]()
    pending = list(tree.with_parents(first))
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        module = modules[name]
        if findings := list(islice(_import_problems(module, tree), _MAX_FINDINGS)):
            raise InvalidError(f"The module {first} cannot be imported", findings)
        for imported in dict.fromkeys(map(tree.nearest, [*module.members, *module.imports])):
            pending += [each for each in tree.with_parents(imported) if each not in seen]


def _import_problems(module: ModuleOutline, tree: _ModuleTree) -> Iterator[Finding]:
    if module.error:
        yield module.error
    for imported, line in module.imports.items():
        if imported.startswith("."):
            message = f"imports from {imported}, which is above its top package; import it by its full name"
            yield Finding(file=module.file, line=line, message=message)
        elif tree.lacks(imported):
            message = f"imports {imported}, which the uploaded code does not have"
            yield Finding(file=module.file, line=line, message=message)


def _check_class(module: str, name: str, modules: Mapping[str, ModuleOutline]) -> None:
    outline = modules[module]
    if outline.names is None or name in outline.names:
        return
    hint = f"; its classes are {shorten(', '.join(outline.classes), 300)}" if outline.classes else "; it defines none"
    elsewhere = next((f"; write {other}:{name}" for other, each in modules.items() if name in each.classes), "")
    raise refusal("agent", f"{outline.file} has no class {name}{elsewhere or suggest(name, outline.classes) or hint}")
