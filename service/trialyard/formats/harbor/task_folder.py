"""Reads and checks one task's folder: its settings, the files that each stage uses, and its links."""

from collections.abc import Iterator
from contextlib import suppress
from typing import TypeVar

from pathspec import GitIgnoreSpec

from trialyard.domain.attempts.record import TRANSCRIPT_FILE
from trialyard.domain.attempts.stages import stage_folder
from trialyard.domain.errors import Finding, InvalidError, broken_file
from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.compose import MAIN
from trialyard.domain.tasks.task import Environment, Layout, StageSpec, Task, VerifierEnvironment
from trialyard.domain.text import UndecodableError, decode, has_crlf, is_script
from trialyard.formats.archives.tree import Entry, File, Folder, Link, LinkError
from trialyard.formats.compose.file import inspect_compose
from trialyard.formats.harbor import pre_artifacts, task_md
from trialyard.formats.harbor.task_toml import MAX_SETTINGS_BYTES, parse_task_toml
from trialyard.system.capped_child import parsing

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
W = TypeVar("W", bound=StageSpec)
E = TypeVar("E", bound=Environment)

MAX_INSTRUCTION_BYTES = 16 * 1024 * 1024
ENTRY_SCRIPTS = {"tests": "test.sh", "solution": "solve.sh", "verifier": "test.sh", "oracle": "solve.sh"}
COMPOSE_FILE = "docker-compose.yaml"
_IGNORE_FILE = ".harborignore"
_MAX_IGNORE_BYTES = 64 * 1024

_IgnoreRules = list[tuple[int, GitIgnoreSpec]]


def read_task(folder: Folder) -> tuple[Task, list[Finding]]:
    """Return the task and its warnings, with paths from the task's folder. Raises InvalidError.

    What a `.harborignore` names is taken out of `folder`, so that it is neither stored nor in any digest.
    """
    _drop_ignored(folder)
    if problems := list(_link_problems(folder)):
        raise InvalidError("The task is broken", problems[:20])
    file, task, warnings = _read_settings(folder)
    task = _with_pre_artifacts(folder, _with_layout(folder, task, file))
    if problems := list(_missing_files(folder, task)):
        raise InvalidError("The task is broken", problems[:20])
    if len(task.model_dump_json()) > _MAX_TASK_BYTES:
        message = f"written out for each stage and alias, the settings are past {_MAX_TASK_BYTES:,} bytes"
        raise broken_file(file, message)
    caveats = list(_caveats(folder))
    history = f"steps/{task.stages[0].name}/trajectory.json" if task.stages else "trajectory.json"
    from_files = {
        "unsupported": task.unsupported + [f"a preloaded conversation ({history})"] * has(folder, history),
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


def _caveats(folder: Folder) -> Iterator[Finding]:
    if crlf := list(_crlf_files(folder)):
        others = f" and {len(crlf) - _NAMED_FILES:,} more" if len(crlf) > _NAMED_FILES else ""
        yield Finding(message=f"CRLF line ends in {', '.join(crlf[:_NAMED_FILES])}{others} may make the task fail")
    for other in ("docker-compose.yml", "compose.yaml", "compose.yml"):
        if has(folder, f"environment/{other}") and not has(folder, f"environment/{COMPOSE_FILE}"):
            yield Finding(message=f"environment/{other} starts no services; as in Harbor, only {COMPOSE_FILE} does")


def _levels(task: Folder) -> dict[str, Entry]:
    """Return the task's folder and each step's, by the prefix of its paths."""
    steps = task.entries.get("steps")
    inside = steps.entries if isinstance(steps, Folder) else {}
    return {"": task, **{f"steps/{name}/": step for name, step in inside.items()}}


def _crlf_files(folder: Folder) -> Iterator[str]:
    """Yield the files whose CRLF will reach the sandbox: scripts, and in a Windows checkout data files too."""
    # `staging` normalizes a stage's setup.sh, and the scripts beside an entry script with CRLF.
    normalized = tuple(
        f"{at}{name}/"
        for at in _levels(folder)
        for name, script in ENTRY_SCRIPTS.items()
        if isinstance(entry := folder.find(f"{at}{name}/{script}"), File) and has_crlf(entry.head(4096))
    )
    for parts, file in folder.walk():
        start = file.head(4096) if isinstance(file, File) and len(parts) > 1 and parts[-1] != "Dockerfile" else b""
        if has_crlf(start):
            path, is_setup = "/".join(parts), (parts[0], *parts[2:]) == ("steps", "workdir", "setup.sh")
            is_normalized = is_setup or path.startswith(normalized)
            if not is_normalized if is_script(parts[-1], start) else bool(normalized) and b"\0" not in start:
                yield path


def _logs_used_by_tests(folder: Folder, task: Task) -> list[str]:
    used = set()
    for tests in map(folder.find, {path for work in task.stage_specs for path in work.layout.tests}):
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
    pending = [(name, tuple[Folder, ...]()) for name in (*ENTRY_SCRIPTS, "steps") if name in task.entries]
    while pending:
        path, ancestors = pending.pop()
        found = task.lookup(path)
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


def has(folder: Folder, path: str) -> bool:
    return isinstance(folder.find(path), File)


def _builds(folder: Folder, context: str) -> bool:
    return has(folder, f"{context}/Dockerfile") or has(folder, f"{context}/{COMPOSE_FILE}")


def _with_layout(folder: Folder, task: Task, settings_file: str) -> Task:
    finder = _LayoutFinder(folder, task, settings_file)
    stages = [finder.place(stage, stage_folder(stage.name)) for stage in task.stages]
    placed = task if stages else finder.place(task, "")
    return placed.model_copy(update={"environment": finder.environment, "stages": stages})


class _LayoutFinder:
    def __init__(self, folder: Folder, task: Task, settings_file: str) -> None:
        self._folder = folder
        self._is_md = settings_file == task_md.FILE
        self._tests, self._solution = self._first("tests", "verifier"), self._first("solution", "oracle")
        self.environment = self._built_from(task.environment, "environment")

    def _first(self, *names: str) -> str:
        preferred = names[::-1] if self._is_md else names
        return next((name for name in preferred if self._is_folder(name)), preferred[0])

    def _is_folder(self, path: str) -> bool:
        return isinstance(self._folder.find(path), Folder)

    def _built_from(self, environment: E, context: str) -> E:
        found = self._folder.find(context)
        files = found if isinstance(found, Folder) else Folder()
        path = f"{context}/{COMPOSE_FILE}"
        compose = inspect_compose(self._folder, path) if has(self._folder, path) else None
        copies = bool(files.entries) and context == "environment" and not _builds(self._folder, context)
        built = {"context": context, "build_digest": files.digest(), "copy_to_workdir": copies, "compose": compose}
        return environment.model_copy(update=built)

    def place(self, work: W, at: str) -> W:
        tests = list(filter(self._is_folder, [self._tests, *([f"{at}tests"] if at else [])])) or [f"{at}{self._tests}"]
        solution = f"{at}solution" if at and self._is_folder(f"{at}solution") else self._solution
        separate = None
        if work.separate:
            separate, brings_tests = self._separate(work.separate, at)
            tests = [] if brings_tests else tests
        layout = Layout(
            instruction=task_md.FILE if self._is_md and not at else f"{at}instruction.md",
            tests=tests,
            solution=solution if has(self._folder, f"{solution}/solve.sh") else None,
            workdir=f"{at}workdir" if at and self._is_folder(f"{at}workdir") else None,
            has_setup=bool(at) and has(self._folder, f"{at}workdir/setup.sh"),
        )
        return work.model_copy(update={"layout": layout, "separate": separate})

    def _separate(self, given: VerifierEnvironment, at: str) -> tuple[VerifierEnvironment, bool]:
        """Return the verifier's environment, and whether its image has the tests. A step's image comes first."""
        for level, context in (("step", at and f"{at}tests"), ("task", self._tests)):
            if given.image_named_by == level:
                return given, True
            if context and _builds(self._folder, context):
                return self._built_from(given.model_copy(update={"image": None}), context), True
        inherited = ("image", "context", "build_digest", "copy_to_workdir", "compose")
        return given.model_copy(update={name: getattr(self.environment, name) for name in inherited}), False


def _missing_files(folder: Folder, task: Task) -> Iterator[Finding]:
    if task.environment.image is None and not _builds(folder, "environment"):
        yield Finding(file="environment/Dockerfile", message="the file is missing, and no docker_image is set")
    users = [each for work in task.stage_specs for each in work.artifacts + work.hooks]
    if (services := {each.service for each in users} - {MAIN}) and task.environment.compose is None:
        message = f"the file is missing, and the service {min(services)} is named"
        yield Finding(file=f"environment/{COMPOSE_FILE}", message=message)
    for layout in (work.layout for work in task.stage_specs):
        if layout.tests and not any(has(folder, f"{tests}/test.sh") for tests in layout.tests):
            yield Finding(file=f"{layout.tests[-1]}/test.sh", message="the file is missing")
        instruction = folder.find(layout.instruction)
        if not isinstance(instruction, File):
            yield Finding(file=layout.instruction, message="the file is missing")
        elif instruction.size > MAX_INSTRUCTION_BYTES:
            yield Finding(file=layout.instruction, message=f"past the limit of {MAX_INSTRUCTION_BYTES:,} bytes")
        else:
            try:
                decode(instruction.head(MAX_INSTRUCTION_BYTES))
            except UndecodableError as error:
                yield Finding(file=layout.instruction, line=error.line, message=str(error))


def _drop_ignored(task: Folder) -> None:
    for at, level in _levels(task).items():
        for name in ("tests", "solution", "verifier", "oracle"):
            if isinstance(level, Folder) and isinstance(folder := level.entries.get(name), Folder):
                _drop(folder, f"{at}{name}/", [])


def _drop(folder: Folder, at: str, rules: _IgnoreRules) -> None:
    """Remove what the ignore files name. Each of `rules` has the length of the path that it starts from."""
    if (file := folder.entries.get(_IGNORE_FILE)) is not None:
        folder.remove(_IGNORE_FILE)
        rules = [*rules, (len(at), _read_ignore_file(file, at + _IGNORE_FILE))]
    for name, entry in list(folder.entries.items()):
        path = at + name + "/" * isinstance(entry, Folder)
        if _is_ignored(path, rules):
            folder.remove(name)
        elif isinstance(entry, Folder):
            _drop(entry, path, rules)


def _is_ignored(path: str, rules: _IgnoreRules) -> bool:
    # The deepest file that matches decides.
    for start, spec in reversed(rules):
        with parsing(path[:start] + _IGNORE_FILE):
            if (verdict := spec.check_file(path[start:]).include) is not None:
                return verdict
    return False


def _read_ignore_file(file: object, path: str) -> GitIgnoreSpec:
    if not isinstance(file, File) or file.size > _MAX_IGNORE_BYTES:
        raise broken_file(path, f"must be a regular file of at most {_MAX_IGNORE_BYTES:,} bytes")
    try:
        with parsing(path):
            return GitIgnoreSpec.from_lines(decode(file.head(_MAX_IGNORE_BYTES)).split("\n"))
    except ValueError as error:
        raise broken_file(path, str(error)) from None
