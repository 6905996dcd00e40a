"""What a Compose file shows the agent, and what of it would be refused."""

import posixpath
from collections.abc import Iterator
from typing import Any

import yaml

from trialyard.domain.evaluations.checks import Level, Remark, Rule
from trialyard.domain.tasks.compose import MAIN
from trialyard.domain.tasks.task import Task
from trialyard.domain.values import shorten, storable
from trialyard.formats.archives.tree import Folder
from trialyard.formats.compose.loader import read_documents
from trialyard.formats.compose.project import unsupported_keys
from trialyard.formats.compose.rules import as_list, as_table, bound_path, build_paths
from trialyard.formats.harbor.task_text import COMPOSE_FILE, read_text
from trialyard.formats.lint.leaks import copies_in, covers, entry_scripts
from trialyard.system.capped_child import parsing


def compose_remarks(folder: Folder, task: Task) -> Iterator[Remark]:
    for compose in task.composes:
        for privilege, place in compose.needs.items():
            yield _warning(f"{place} needs {privilege}, so it runs only where the compose_allow setting has that")
    try:
        with parsing(COMPOSE_FILE):
            documents = read_documents(read_text(folder, COMPOSE_FILE))
    except (yaml.YAMLError, RecursionError):
        return
    for document in documents:
        for name, service in as_table(as_table(document).get("services")).items():
            for key in sorted(unsupported_keys(service) - {"extends"})[:10]:
                yield _warning(f"{name}.{key} is unknown or not supported")
            if name == MAIN:
                yield from _leaks(folder, as_table(service))


def _warning(message: str) -> Remark:
    return Remark(level=Level.WARNING, rule=Rule.FORMAT, file=COMPOSE_FILE, message=shorten(storable(message), 300))


def _leaks(folder: Folder, main: dict[str, Any]) -> Iterator[Remark]:
    ways: list[tuple[str, int | None, str, str]] = [
        (COMPOSE_FILE, None, "mounts", _from_task(path))
        for path in filter(None, map(bound_path, as_list(main.get("volumes"))))
    ]
    if build := main.get("build"):
        context, dockerfile = build_paths(build)
        context = _from_task(context)
        dockerfile = posixpath.normpath(posixpath.join(context, dockerfile))
        for copy in copies_in(read_text(folder, dockerfile)):
            ways += [(dockerfile, copy.line, "copies", f"{context}/{source}") for source in copy.sources]
    for file, line, verb, path in ways:
        if not path.startswith(("/", "..")) and (
            script := next((each for each in entry_scripts(folder) if covers(path, each)), None)
        ):
            message = f"{verb} {'/'.join(script)} where the agent can read it"
            yield Remark(level=Level.ERROR, rule=Rule.LEAK, file=file, line=line, message=message)


def _from_task(path: str) -> str:
    return posixpath.normpath(posixpath.join("environment", path))
