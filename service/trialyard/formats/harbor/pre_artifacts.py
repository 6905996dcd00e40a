"""Pier's `pre_artifacts.sh`, which Trialyard runs as the first collect hook of each stage."""

from pathlib import Path
from typing import TypeVar

from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.task import Hook, Stage, StageSpec, Task
from trialyard.domain.text import normalize_script

W = TypeVar("W", bound=StageSpec)

FILE = "pre_artifacts.sh"
# A hook's command is one argument, which Linux allows 128 KiB.
MAX_BYTES = 64 * 1024
_BUDGET = 300


def command_of(script: bytes) -> str:
    """Return the script as a hook's command. Raises TaskError."""
    mended = normalize_script(script)
    command = mended.decode(errors="replace")
    if max(len(script), len(command.encode())) > MAX_BYTES or b"\0" in mended:
        raise TaskError(f"{FILE} must be text of at most {MAX_BYTES:,} bytes")
    return command


def missing_from(task: Task, folder: Path) -> str | None:
    """Return the script's command, if the task was stored without its hook. Raises TaskError."""
    if not (folder / FILE).is_file():
        return None
    with (folder / FILE).open("rb") as file:
        command = command_of(file.read(MAX_BYTES + 1))
    return None if any(hook.command == command for hook in task.stage_specs[0].hooks) else command


def with_hook(task: Task, command: str) -> Task:
    if task.stages:
        return task.model_copy(update={"stages": [_with_hook(stage, command) for stage in task.stages]})
    return _with_hook(task, command)


def _with_hook(work: W, command: str) -> W:
    # Pier runs it as the agent's user in a stage, and otherwise as the image's.
    hook = Hook(command=command, budget=_BUDGET, user=work.agent.user if isinstance(work, Stage) else None)
    return work.model_copy(update={"hooks": [hook, *work.hooks]})
