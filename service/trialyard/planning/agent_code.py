"""Checks that a Python agent's class can be imported, as far as that shows without running any of its code."""

from collections.abc import Mapping

from trialyard.domain.errors import Finding, InvalidError, refusal, suggest
from trialyard.domain.jobs.agent_code import HARBOR, REQUIREMENTS_FILE, CodeOutline, ModuleOutline, with_parents
from trialyard.domain.jobs.profiles import Profile
from trialyard.domain.jobs.request import JobRequest
from trialyard.domain.values import shorten
from trialyard.store.store import Store

_HOW_TO_UPLOAD = "send the folder that it is imported from to POST /v1/agent-code, and give that digest as agent_code"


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
        _check_imports(module, code.modules)
        _check_class(module, name, code.modules)
        return
    may_be_installed = module.partition(".")[0] == HARBOR or code.requirements or profile.requirements
    if may_be_installed and not _is_missing(module, code.modules):
        return
    if not request.agent_code:
        raise refusal("agent_code", f"is needed to import {module}; {_HOW_TO_UPLOAD}")
    raise refusal("agent", f"the uploaded code has no module {module}{_module_hint(module, code.modules)}")


def _is_missing(module: str, modules: Mapping[str, ModuleOutline]) -> bool:
    """Whether the upload lacks a module that only it could have, because the module's package is there."""
    parents = [modules[name] for name in with_parents(module) if name in modules]
    if module in modules or not parents or any(parent.names is None for parent in parents):
        return False
    return not any(name.startswith(f"{module}.") for name in modules)


def _module_hint(module: str, modules: Mapping[str, ModuleOutline]) -> str:
    if deeper := next((name for name in modules if name.endswith(f".{module}")), None):
        folder = deeper.removesuffix(f".{module}").replace(".", "/")
        return f"; it is inside {folder}/, so make that folder the archive's root"
    file = module.replace(".", "/")
    return suggest(module, modules) or f"; add {file}.py at the archive's root, or its package to {REQUIREMENTS_FILE}"


def _check_imports(first: str, modules: Mapping[str, ModuleOutline]) -> None:
    """Refuse a syntax error or a missing module in what importing `first` is sure to run."""
    pending, seen, findings = with_parents(first), set(), []
    while pending:
        if (name := pending.pop()) in seen or name not in modules:
            continue
        seen.add(name)
        module = modules[name]
        findings += [module.error] if module.error else []
        pending += module.members
        for imported, line in module.imports.items():
            pending += with_parents(imported)
            if imported.startswith("."):
                message = f"imports from {imported}, which is above its top package; import it by its full name"
                findings.append(Finding(file=module.file, line=line, message=message))
            elif _is_missing(imported, modules):
                message = f"imports {imported}, which the uploaded code does not have"
                findings.append(Finding(file=module.file, line=line, message=message))
        if findings:
            raise InvalidError(f"The module {first} cannot be imported", findings[:20])


def _check_class(module: str, name: str, modules: Mapping[str, ModuleOutline]) -> None:
    outline = modules[module]
    if outline.names is None or name in outline.names:
        return
    hint = f"; its classes are {shorten(', '.join(outline.classes), 300)}" if outline.classes else "; it defines none"
    elsewhere = next((f"; write {other}:{name}" for other, each in modules.items() if name in each.classes), "")
    raise refusal("agent", f"{outline.file} has no class {name}{elsewhere or suggest(name, outline.classes) or hint}")
