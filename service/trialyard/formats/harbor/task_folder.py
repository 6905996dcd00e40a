"""Checks one task folder."""

from collections.abc import Iterator
from contextlib import suppress

from trialyard.domain.attempts.record import TRANSCRIPT_FILE
from trialyard.domain.errors import Finding, InvalidError, broken_file
from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.task import Task
from trialyard.domain.text import has_crlf, is_script
from trialyard.formats.archives.tree import File, Folder, Link, LinkError
from trialyard.formats.harbor import pre_artifacts, task_md
from trialyard.formats.harbor.harborignore import drop_ignored
from trialyard.formats.harbor.task_layout import (
    COMPOSE_FILE,
    ENTRY_SCRIPTS,
    MAX_INSTRUCTION_BYTES,
    has,
    lay_out,
    missing_files,
)
from trialyard.formats.harbor.task_settings import MAX_SETTINGS_BYTES
from trialyard.formats.harbor.task_toml import parse_task_toml

# Links in the folders that go into a sandbox are replaced by what they point to.
_MAX_LINKED_ENTRIES = 100_000
_MAX_LINKED_BYTES = 2 * 1024**3
_MAX_LINKED_DEPTH = 100
# Stages inherit settings and YAML has aliases, so a small file can describe a task that is costly to load.
_MAX_TASK_BYTES = 2 * 1024 * 1024
_NAMED_FILES = 5
_SEARCHED_BYTES = 256 * 1024
ARTIFACTS_LOG = "logs/artifacts"
_STEP_LOGS = (
    "verifier/test-stdout.txt",
    TRANSCRIPT_FILE,
    *(f"agent/{name}.txt" for name in ("oracle", "claude-code", "codex", "goose", "mini-swe-agent")),
)


def read_task(folder: Folder) -> tuple[Task, list[Finding]]:
    """The task and its warnings, with paths from the task's folder. Raises InvalidError.

    What a `.harborignore` names is taken out of `folder`, so that it is neither stored nor in any digest.
    """
    drop_ignored(folder)
    if problems := list(_link_problems(folder)):
        raise InvalidError("The task is broken", problems[:20])
    file, task, warnings = _read_settings(folder)
    task = _with_pre_artifacts(folder, lay_out(folder, task, file))
    if problems := list(missing_files(folder, task)):
        raise InvalidError("The task is broken", problems[:20])
    if len(task.model_dump_json()) > _MAX_TASK_BYTES:
        raise broken_file(
            file, f"written out for each stage and alias, the settings are past {_MAX_TASK_BYTES:,} bytes"
        )
    caveats = list(_caveats(folder))
    from_files = {
        "unsupported": task.unsupported + _unsupported_files(folder, task),
        "caveats": [caveat.message for caveat in caveats],
        "logs_used_by_tests": _logs_used_by_tests(folder, task),
    }
    return task.model_copy(update=from_files), warnings + caveats


def _read_settings(folder: Folder) -> tuple[str, Task, list[Finding]]:
    toml, markdown = folder.find("task.toml"), folder.find(task_md.FILE)
    if not isinstance(toml, File):
        if not isinstance(markdown, File):
            raise broken_file("task.toml", "the file is missing")
        return task_md.FILE, *task_md.read_task_md(markdown.head(MAX_INSTRUCTION_BYTES))[0].task()
    settings = None
    with suppress(InvalidError):
        settings = task_md.read_task_md(markdown.head(MAX_INSTRUCTION_BYTES))[0] if isinstance(markdown, File) else None
    if settings is None or not task_md.is_definitive(settings):
        return "task.toml", *parse_task_toml(toml.head(MAX_SETTINGS_BYTES + 1))
    task, warnings = settings.task()
    with suppress(InvalidError):
        if parse_task_toml(toml.head(MAX_SETTINGS_BYTES + 1))[0] == task:
            return task_md.FILE, task, warnings
    return task_md.FILE, task, [*warnings, Finding(file="task.toml", message="differs from task.md, which is used")]


def _with_pre_artifacts(folder: Folder, task: Task) -> Task:
    if not isinstance(script := folder.find(pre_artifacts.FILE), File):
        return task
    try:
        return pre_artifacts.with_hook(task, pre_artifacts.command_of(script.head(pre_artifacts.MAX_BYTES + 1)))
    except TaskError as error:
        raise broken_file(pre_artifacts.FILE, str(error).removeprefix(f"{pre_artifacts.FILE} ")) from None


def storage_mb_in(settings: bytes, *, is_markdown: bool) -> int | None:
    declared, _ = task_md.read_task_md(settings)[0].task() if is_markdown else parse_task_toml(settings)
    return declared.environment.storage_mb


def _unsupported_files(folder: Folder, task: Task) -> list[str]:
    history = f"steps/{task.stages[0].name}/trajectory.json" if task.stages else "trajectory.json"
    return [f"a preloaded conversation ({history})"] * has(folder, history)


def _caveats(folder: Folder) -> Iterator[Finding]:
    if crlf := list(_unmended_crlf(folder)):
        others = f" and {len(crlf) - _NAMED_FILES:,} more" if len(crlf) > _NAMED_FILES else ""
        yield Finding(message=f"CRLF line ends in {', '.join(crlf[:_NAMED_FILES])}{others} may make the task fail")
    for other in ("docker-compose.yml", "compose.yaml", "compose.yml"):
        if has(folder, f"environment/{other}") and not has(folder, f"environment/{COMPOSE_FILE}"):
            yield Finding(message=f"environment/{other} starts no services; as in Harbor, only {COMPOSE_FILE} does")


def _unmended_crlf(folder: Folder) -> Iterator[str]:
    """Scripts, and in a Windows checkout data too. `staging` mends the scripts beside a CRLF entry script."""
    steps = folder.entries.get("steps")
    levels = ["", *(f"steps/{name}/" for name in (steps.entries if isinstance(steps, Folder) else ()))]
    mended = tuple(
        f"{at}{name}/"
        for at in levels
        for name, script in ENTRY_SCRIPTS.items()
        if isinstance(entry := folder.find(f"{at}{name}/{script}"), File) and has_crlf(entry.head(4096))
    )
    for parts, file in folder.walk():
        if (
            isinstance(file, File)
            and len(parts) > 1
            and parts[-1] != "Dockerfile"
            and has_crlf(start := file.head(4096))
        ):
            script = is_script(parts[-1], start)
            is_mended = (path := "/".join(parts)).startswith(mended) or (parts[0], *parts[2:]) == (
                "steps",
                "workdir",
                "setup.sh",
            )
            if not is_mended if script else bool(mended) and b"\0" not in start:
                yield path


def _logs_used_by_tests(folder: Folder, task: Task) -> list[str]:
    used = set()
    for tests in map(folder.find, {path for work in task.works for path in work.layout.tests}):
        for _, file in tests.walk() if isinstance(tests, Folder) else ():
            text = file.head(_SEARCHED_BYTES) if isinstance(file, File) else b""
            used |= {log for log in _STEP_LOGS if log.partition("/")[2].encode() in text}
            used |= {ARTIFACTS_LOG} if ARTIFACTS_LOG.encode() in text else set()
    return sorted(used)


def _link_problems(folder: Folder) -> Iterator[Finding]:
    links = [("/".join(parts), entry) for parts, entry in folder.walk() if isinstance(entry, Link)]
    any_broken = False
    for path, link in links:
        try:
            folder.find(path)
        except LinkError as error:
            any_broken = True
            yield Finding(file=path, message=f"the link to {link.target} {error} the task")
    if links and not any_broken:
        yield from _expansion_problems(folder)


def _expansion_problems(task: Folder) -> Iterator[Finding]:
    entries = size = 0
    pending: list[tuple[str, tuple[Folder, ...]]] = [
        (name, ()) for name in (*ENTRY_SCRIPTS, "steps") if name in task.entries
    ]
    while pending:
        path, ancestors = pending.pop()
        try:
            found = task.find(path)
        except LinkError:
            found = None
        entries += 1
        size += found.size if isinstance(found, File) else 0
        if found is None:
            yield Finding(file=path, message="the link points to nothing")
        elif found in ancestors or len(ancestors) > _MAX_LINKED_DEPTH:
            yield Finding(file=path, message="the link loops")
            return
        elif entries > _MAX_LINKED_ENTRIES or size > _MAX_LINKED_BYTES:
            yield Finding(file=path, message="with its links followed, the folder is too large")
            return
        elif isinstance(found, Folder):
            pending += [(f"{path}/{name}", (*ancestors, found)) for name in found.entries]
