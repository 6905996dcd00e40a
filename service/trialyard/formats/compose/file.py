"""Looks at a Compose file as it is written, for what must be known before Compose is let at it.

Compose itself reads the files that `include`, `extends` and `env_file` name, wherever they are.
"""

import posixpath
import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import islice
from typing import Any

import yaml
from yaml.composer import Composer

from trialyard.domain.errors import broken_file
from trialyard.domain.tasks.compose import MAX_LIMIT, Compose, Limits, Privilege, RequiredPrivileges
from trialyard.domain.text import decode_file, decode_loosely, whitespace_hint
from trialyard.domain.values import shorten, storable
from trialyard.formats.archives.tree import File, Folder
from trialyard.formats.compose.rules import as_list, privileges
from trialyard.formats.parsers.loose_json import table
from trialyard.system.capped_child import parsing

_MAX_BYTES = 1024 * 1024
_MAX_FILES = 50
_MAX_LIMITED_SERVICES = 50
_ASSIGNMENT = re.compile(r"""(?:export\s+)?(\w+)\s*[=:]\s*["']?([^"'#]*)""")
_CONTEXT_DIR = re.compile(r"\$(\{CONTEXT_DIR\}|CONTEXT_DIR)(?=/|$)")
_MERGE = "tag:yaml.org,2002:merge"


def inspect_compose(task: Folder, path: str) -> Compose:
    """Return the privileges and limits that a Compose file and its includes ask for. Raises InvalidError."""
    needs: RequiredPrivileges = {}
    pending = [(path, posixpath.dirname(path))]
    seen: set[tuple[str, str]] = set()
    documents = cache(partial(_documents, task))
    while pending:
        file, base = entry = pending.pop()
        if entry in seen:
            continue
        if len(seen := seen | {entry}) > _MAX_FILES:
            raise broken_file(path, f"takes in more than {_MAX_FILES} files")
        for document in documents(file):
            # Whether a profile is active is for the worker to see.
            services = table(document, "services")
            always = {name: each for name, each in services.items() if not table(each).get("profiles")}
            found = list(privileges(document | {"services": always}, partial(_may_be_inside, base)))
            for place, spelled, new_base in _references(document):
                if (located := _locate(spelled, new_base, base, posixpath.dirname(path))) is None:
                    found.append((Privilege.OUTSIDE_FILES, place))
                elif new_base is not None:
                    pending.append(located)
            for privilege, place in found:
                needs.setdefault(privilege, shorten(storable(place), 200))
    limits = _LimitReader(documents, posixpath.dirname(path)).of_project(path)
    return Compose(needs=needs, task_digest=task.digest(), limits=limits, limit_variables=_dot_env(task, path, limits))


class _LimitReader:
    """Finds the services' limits, through `include` and `extends`, so that a queued trial's size is known."""

    def __init__(self, documents: Callable[[str], list[dict[str, Any]]], context: str) -> None:
        self._documents = documents
        self._context = context
        self._known: dict[tuple[str, str, str], dict[str, str]] = {}

    def of_project(self, path: str) -> dict[str, Limits]:
        stated: dict[str, dict[str, str]] = {}
        files = [(path, self._context)]
        for file, base in files:
            for document in self._documents(file):
                for name, service in table(document, "services").items():
                    if not table(service).get("profiles"):
                        stated[name] = stated.get(name, {}) | self._of_service(file, base, name)
                for _, spelled, new_base in _references({"include": document.get("include")}):
                    entry = _locate(spelled, new_base, base, self._context)
                    if new_base is not None and entry and entry not in files:
                        files.append(entry)
        found = {shorten(storable(name), 200): Limits(**each) for name, each in stated.items() if each}
        return dict(islice(found.items(), _MAX_LIMITED_SERVICES))

    def _of_service(self, file: str, base: str, name: str, depth: int = 0) -> dict[str, str]:
        if (key := (file, base, name)) in self._known or depth > _MAX_FILES:
            return self._known.get(key, {})
        stated = self._known[key] = {}
        for document in self._documents(file):
            service = table(document, "services", name)
            extended = service.get("extends")
            spelled, other = str(table(extended).get("file") or ""), table(extended).get("service", extended)
            entry = _locate(spelled, posixpath.dirname(spelled), base, self._context) if spelled else (file, base)
            if entry and isinstance(other, str):
                stated |= self._of_service(*entry, other, depth + 1)
            limits = table(service, "deploy", "resources", "limits")
            for field, short in (("cpus", "cpus"), ("memory", "mem_limit")):
                if isinstance(value := service.get(short) or limits.get(field), str):
                    stated[field] = storable(value[:MAX_LIMIT])
        return stated


def _dot_env(task: Folder, path: str, limits: dict[str, Limits]) -> dict[str, str]:
    used = {name for each in limits.values() for name in re.findall(r"\$\{?(\w+)", f"{each.cpus} {each.memory}")}
    if not used or not isinstance(file := task.find(posixpath.join(posixpath.dirname(path), ".env")), File):
        return {}
    lines = decode_loosely(file.head(_MAX_BYTES)).splitlines()
    assigned = filter(None, (_ASSIGNMENT.match(line.strip()) for line in lines))
    return {each[1]: each[2][:MAX_LIMIT] for each in assigned if each[1] in used}


def _locate(spelled: str, new_base: str | None, base: str, context: str) -> tuple[str, str] | None:
    """Return a file that `_references` found and its base folder, as paths in the task, or None if either leaves it."""
    file, folder = (
        _inside(context, f".{path[found.end() :]}") if (found := _CONTEXT_DIR.match(path)) else _inside(base, path)
        for path in (spelled, new_base or ".")
    )
    return None if file is None or folder is None else (file, folder)


def _inside(base: str, spelled: str) -> str | None:
    """Return the path from the task's folder, or None if it may lead elsewhere."""
    path = posixpath.normpath(posixpath.join(base, spelled))
    is_plain = not any(sign in spelled for sign in "$:\\") and not spelled.startswith("~")
    return path if is_plain and not path.startswith(("/", "..")) else None


def _may_be_inside(base: str, spelled: str) -> bool:
    # A path with a variable is judged by the worker, once Compose has filled it in.
    return "$" in spelled or _inside(base, spelled) is not None


def _references(document: dict[str, Any]) -> Iterator[tuple[str, str, str | None]]:
    """Yield each file that a document names: the key, the path, and for a Compose file its base folder."""
    for entry in as_list(document.get("include")):
        given = entry if isinstance(entry, dict) else {"path": entry}
        paths = [str(path) for path in as_list(given.get("path"))]
        for path in paths:
            yield "include", path, str(given.get("project_directory") or posixpath.dirname(paths[0]))
        for path in as_list(given.get("env_file")):
            yield "include.env_file", str(path), None
    for name, service in table(document, "services").items():
        if extended := table(service, "extends").get("file"):
            yield f"{name}.extends", str(extended), posixpath.dirname(str(extended))
        for key in ("env_file", "label_file"):
            for entry in as_list(table(service).get(key)):
                yield f"{name}.{key}", str(entry.get("path") if isinstance(entry, dict) else entry), None


def _documents(task: Folder, path: str) -> list[dict[str, Any]]:
    if not isinstance(file := task.find(path), File):
        raise broken_file(path, "the file is missing")
    if file.size > _MAX_BYTES:
        raise broken_file(path, f"past the limit of {_MAX_BYTES:,} bytes")
    text = decode_file(path, file.head(_MAX_BYTES))
    try:
        with parsing(path):
            documents = read_documents(text)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        raise broken_file(path, f"not valid YAML: {error.problem}{whitespace_hint(text, is_yaml=True)}", line) from None
    except (yaml.YAMLError, RecursionError, ValueError):
        raise broken_file(path, "not valid YAML, or nested too deeply") from None
    if not all(isinstance(document, dict) for document in documents):
        raise broken_file(path, "must be a table with services in it", 1)
    return documents


class _Loader(Composer, yaml.CSafeLoader):
    """libyaml's parser takes tabs where Compose does. Its composer is left out, because deep nesting crashes it."""

    def __init__(self, text: str) -> None:
        yaml.CSafeLoader.__init__(self, text)
        Composer.__init__(self)

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        if not self.check_event(yaml.AliasEvent):
            # An anchor may be defined again.
            self.anchors.pop(getattr(self.peek_event(), "anchor", ""), None)
        return super().compose_node(parent, index)


def read_documents(text: str) -> list[Any]:
    """Parse YAML as Compose does. Every scalar but null is text, or the keys `on` and `yes` would be one."""
    loader, documents = _Loader(text), []

    def plain(node: yaml.Node) -> Any:
        if node.tag.endswith(":binary"):
            raise yaml.MarkedYAMLError(problem="!!binary is not supported", problem_mark=node.start_mark)
        if isinstance(node, yaml.MappingNode):
            own = {str(plain(key) or key.value): plain(value) for key, value in node.value if key.tag != _MERGE}
            return merged([value for key, value in node.value if key.tag == _MERGE]) | own
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    def merged(nodes: list[yaml.Node]) -> dict[str, Any]:
        # Like Compose, and unlike PyYAML, it follows each alias anew. What would stall Compose then meets the cap.
        found: dict[str, Any] = {}
        for node in nodes:
            for source in reversed(node.value) if isinstance(node, yaml.SequenceNode) else [node]:
                if not isinstance(source, yaml.MappingNode):
                    raise yaml.MarkedYAMLError(problem="<< needs a table", problem_mark=source.start_mark)
                found |= plain(source)
        return found

    while loader.check_node():
        node = loader.get_node()
        assert node is not None
        documents.append(plain(node))
    return [document for document in documents if document is not None]
