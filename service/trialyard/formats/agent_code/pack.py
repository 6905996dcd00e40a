"""Turns an upload of a Python agent's code into a tar that depends only on its files, and an outline of its modules."""

import hashlib
import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from trialyard.domain.errors import Finding, InvalidError
from trialyard.domain.jobs.agent_code import (
    HARBOR,
    MAX_CODE_BYTES,
    MAX_CODE_FILES,
    REQUIREMENTS_FILE,
    AgentCode,
    CodeOutline,
    ModuleOutline,
)
from trialyard.formats.agent_code.requirements import RequirementList, package_name, parse_requirement
from trialyard.formats.agent_code.source import MAX_PARSED_BYTES, normalize_source, outline
from trialyard.formats.archives.link_copier import LinkCopier
from trialyard.formats.archives.reader import ArchiveLimits
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.archives.tree import File, Folder
from trialyard.system.capped_child import parsing

CODE_LIMITS = ArchiveLimits(MAX_CODE_BYTES, MAX_CODE_FILES)
_LEFT_OUT = re.compile(r"__pycache__|.*\.pyc|\.git|\.env(\..*)?")
_MODULE_FILE = re.compile(r"((?:[^./]+/)*[^./]+)(?:\.py|(?:\.[^./]+)?\.so)")
# With one hash, pip wants one for every package, which Harbor's cannot have.
_HASH = re.compile(r" --hash[= ]\S+|^--require-hashes$")
_MAX_WARNINGS = 100


@dataclass(frozen=True)
class PackedCode:
    """An upload as it is stored. The tar has files and folders, and no links."""

    code: AgentCode
    outline: CodeOutline
    tar: bytes = field(repr=False)


def read_code(upload: Folder, harbor_version: str) -> PackedCode:
    root = LinkCopier("agent's code", CODE_LIMITS).resolve(_without_junk(upload))
    entries = {"/".join(parts): entry for parts, entry in root.walk() if isinstance(entry, File)}
    files = {path: entry.head(entry.size) for path, entry in entries.items()}
    files |= {path: normalize_source(data) for path, data in files.items() if path.endswith(".py")}
    modules = dict(_outlines(files))
    if shadow := modules.get(HARBOR):
        finding = Finding(file=shadow.file, message="would take the place of Harbor; rename it or leave it out")
        raise InvalidError("The agent's code cannot be used", [finding])

    requirements = RequirementList(files.get)
    with parsing(REQUIREMENTS_FILE):
        requirements.add_file(REQUIREMENTS_FILE)
        given = requirements.lines()
        lines = [bare for line in given if package_name(line) != HARBOR and (bare := _HASH.sub("", line))]
        warnings = [*_other_harbors(given, harbor_version), *requirements.warnings]
    if any(map(_HASH.search, given)):
        warnings.insert(0, Finding(message="the requirements' hashes are left out, because Harbor is installed too"))
    files.pop(REQUIREMENTS_FILE, None)
    if lines:
        files[REQUIREMENTS_FILE] = "".join(f"{line}\n" for line in lines).encode()
    elif not modules:
        raise InvalidError(f"The archive holds no Python module, and no {REQUIREMENTS_FILE} that names a package")

    tar = _write_tar(files, {path for path, entry in entries.items() if entry.executable} - {REQUIREMENTS_FILE})
    code = AgentCode(
        digest="sha256:" + hashlib.sha256(tar).hexdigest(),
        files=len(files),
        size=sum(map(len, files.values())),
        modules=sorted({name.partition(".")[0] for name in modules}),
        requirements=lines,
        warnings=warnings[:_MAX_WARNINGS],
    )
    return PackedCode(code, CodeOutline(modules=modules, requirements=lines), tar)


def _without_junk(folder: Folder) -> Folder:
    kept = {name: entry for name, entry in folder.entries.items() if not _LEFT_OUT.fullmatch(name)}
    return Folder({name: _without_junk(entry) if isinstance(entry, Folder) else entry for name, entry in kept.items()})


def _outlines(files: Mapping[str, bytes]) -> Iterator[tuple[str, ModuleOutline]]:
    """Yield the modules. Of several with one name, the last is the one that Python prefers."""
    paths = sorted(files, key=lambda path: ("/__init__." in path, path.endswith(".so")))
    matches = filter(None, map(_MODULE_FILE.fullmatch, paths))
    names = {found[0]: found[1].removesuffix("/__init__").replace("/", ".") for found in matches}
    modules = set(names.values())
    for path, name in names.items():
        is_readable = path.endswith(".py") and len(files[path]) <= MAX_PARSED_BYTES
        with parsing(path):
            module = outline(path, files[path]) if is_readable else ModuleOutline(file=path)
        yield name, module.model_copy(update={"members": sorted(modules.intersection(module.members))})


def _other_harbors(lines: list[str], version: str) -> Iterator[Finding]:
    for line in lines:
        asked = parse_requirement(line)
        if package_name(line) == HARBOR and (asked is None or asked.url or version not in asked.specifier):
            wanted = asked.specifier if asked and not asked.url else " from a URL"
            yield Finding(message=f"the requirements ask for {HARBOR}{wanted}, but the agent runs on Harbor {version}")


def _write_tar(files: Mapping[str, bytes], executable: set[str]) -> bytes:
    packed = io.BytesIO()
    tar = TarWriter(packed)
    folders = {path[: slash.start()] for path in files for slash in re.finditer("/", path)}
    for path in sorted({*folders, *files}):
        if path in files:
            tar.data(path, files[path], executable=path in executable)
        else:
            tar.folder(path)
    tar.end()
    return packed.getvalue()
