"""Finds the files that each stage of a task uses, and says which are missing."""

from collections.abc import Iterator
from typing import TypeVar

from trialyard.domain.attempts.stages import stage_folder
from trialyard.domain.errors import Finding
from trialyard.domain.tasks.compose import MAIN
from trialyard.domain.tasks.task import Environment, Layout, Separate, Task, Work
from trialyard.domain.text import UndecodableError, decode
from trialyard.formats.archives.tree import File, Folder
from trialyard.formats.compose.file import inspect_compose
from trialyard.formats.harbor import task_md

W = TypeVar("W", bound=Work)
E = TypeVar("E", bound=Environment)

MAX_INSTRUCTION_BYTES = 16 * 1024 * 1024
ENTRY_SCRIPTS = {"tests": "test.sh", "solution": "solve.sh", "verifier": "test.sh", "oracle": "solve.sh"}
COMPOSE_FILE = "docker-compose.yaml"


def has(folder: Folder, path: str) -> bool:
    return isinstance(folder.find(path), File)


def lay_out(folder: Folder, task: Task, settings_file: str) -> Task:
    finder = _Finder(folder, task, settings_file)
    stages = [finder.place(stage, stage_folder(stage.name)) for stage in task.stages]
    placed = task if stages else finder.place(task, "")
    return placed.model_copy(update={"environment": finder.environment, "stages": stages})


class _Finder:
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

    def _builds(self, context: str) -> bool:
        return has(self._folder, f"{context}/Dockerfile") or has(self._folder, f"{context}/{COMPOSE_FILE}")

    def _built_from(self, environment: E, context: str) -> E:
        found = self._folder.find(context)
        files = found if isinstance(found, Folder) else Folder()
        path = f"{context}/{COMPOSE_FILE}"
        compose = inspect_compose(self._folder, path) if has(self._folder, path) else None
        copies = bool(files.entries) and context == "environment" and not self._builds(context)
        return environment.model_copy(
            update={"context": context, "build_digest": files.digest(), "copy_to_workdir": copies, "compose": compose}
        )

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

    def _separate(self, given: Separate, at: str) -> tuple[Separate, bool]:
        """Its environment, and whether its image brings the tests. A step's image comes before the task's."""
        for level, context in (("step", at and f"{at}tests"), ("task", self._tests)):
            if given.image_named_by == level:
                return given, True
            if context and self._builds(context):
                return self._built_from(given.model_copy(update={"image": None}), context), True
        as_agents = {
            name: getattr(self.environment, name)
            for name in ("image", "context", "build_digest", "copy_to_workdir", "compose")
        }
        return given.model_copy(update=as_agents), False


def missing_files(folder: Folder, task: Task) -> Iterator[Finding]:
    if task.environment.image is None and not any(
        has(folder, f"environment/{n}") for n in ("Dockerfile", COMPOSE_FILE)
    ):
        yield Finding(file="environment/Dockerfile", message="the file is missing, and no docker_image is set")
    services = {part.service for work in task.works for part in work.artifacts} | {
        hook.service for work in task.works for hook in work.hooks
    }
    services -= {MAIN}
    if services and task.environment.compose is None:
        yield Finding(
            file=f"environment/{COMPOSE_FILE}", message=f"the file is missing, and the service {min(services)} is named"
        )
    for layout in (work.layout for work in task.works):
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
