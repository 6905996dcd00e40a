"""Reads an upload, or a file from one, in a child process with a cap that fits its size."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from trialyard.domain.errors import InvalidError
from trialyard.domain.tasks.task import Task
from trialyard.formats.harbor import task_md
from trialyard.formats.harbor.task_folder import storage_mb_in
from trialyard.system import capped

T = TypeVar("T")

SMALL_BYTES = 1024 * 1024
_LEAST_SECONDS, _MOST_SECONDS = 3, 3600
# Tasks that are nearly alike compress to about 100 bytes each, and take a few milliseconds each.
_BYTES_A_SECOND = 2048


async def read_capped(read: Callable[[], T], size: int, scratch: Path) -> T:
    """`size` is that of the input as it was sent, since a small archive can unpack to any size."""
    seconds = min(_LEAST_SECONDS + size / _BYTES_A_SECOND, _MOST_SECONDS)
    return await capped.call(read, capped.Cap(seconds, memory_mb=256 if size <= SMALL_BYTES else 512), scratch)


async def declared_storage_mb(folder: Path, task: Task, scratch: Path) -> int | None:
    """The `storage_mb` of a task's own settings file, for a version that was stored without that field."""
    if "storage_mb" in task.environment.model_fields_set:
        return None
    is_markdown = task.layout.instruction == task_md.FILE or not (folder / "task.toml").is_file()
    with suppress(InvalidError, FileNotFoundError):
        if b"storage" in (data := (folder / (task_md.FILE if is_markdown else "task.toml")).read_bytes()):
            return await read_capped(partial(storage_mb_in, data, is_markdown=is_markdown), len(data), scratch)
    return None
