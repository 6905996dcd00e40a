"""Gives a command a folder for its results that no other command can pick meanwhile."""

import fcntl
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from trialyard.domain.errors import InvalidError

_LOCK = ".trialyard-lock"


@contextmanager
def reserve_folder(choices: Iterable[Path], advice: str = "choose another") -> Iterator[Path]:
    """Hold the first of `choices` that is new or empty, and that nobody else holds. Raises InvalidError."""
    for folder in choices:
        with ExitStack() as stack:
            try:
                refusal = _take(folder, stack)
            except OSError as error:
                raise InvalidError(f"Cannot write to {folder}: {error.strerror}") from None
            if refusal is None:
                yield folder
                return
    raise InvalidError(f"{folder} {refusal}; {advice}")


def _take(folder: Path, stack: ExitStack) -> str | None:
    """Returns why the folder cannot be had. A lock, unlike a marker, ends with a command that is killed."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    if _has_results(folder):
        return "already holds results"
    try:
        lock = stack.enter_context((folder / _LOCK).open("ab"))
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The command that held it may have removed it since it was opened.
        is_held = os.path.samestat(os.fstat(lock.fileno()), (folder / _LOCK).stat())
    except (BlockingIOError, FileNotFoundError):
        is_held = False
    if not is_held:
        return "is being written by another command"
    stack.callback(_release, folder, is_new=is_new)
    return "already holds results" if _has_results(folder) else None


def _has_results(folder: Path) -> bool:
    return any(path.name != _LOCK for path in folder.iterdir())


def _release(folder: Path, *, is_new: bool) -> None:
    with suppress(OSError):
        (folder / _LOCK).unlink()
        if is_new:
            # Only if nothing was written.
            folder.rmdir()
