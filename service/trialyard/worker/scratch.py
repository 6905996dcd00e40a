"""A worker's own folder for temporary files.

It is locked while the worker lives. So the next worker on this home can remove the folder of one that
was killed, and take its attempts over without waiting for their leases to run out.
"""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import UUID


@dataclass(frozen=True)
class Scratch:
    """A worker's temporary folder, and the dead workers whose folders it has removed."""

    folder: Path
    killed_workers: list[UUID]


def host_folder(worker_id: UUID) -> Path:
    """Return the folder for agents on the host. It is outside the home, since agents read the folders above theirs."""
    return Path(tempfile.gettempdir(), f"trialyard-{worker_id}")


@contextmanager
def scratch_folder(home: Path, worker_id: UUID) -> Iterator[Scratch]:
    root = home / "scratch"
    root.mkdir(mode=0o700, exist_ok=True)
    scratch = Scratch(root / str(worker_id), [])
    with ExitStack() as stack:
        with _locked(root, fcntl.LOCK_EX):
            for other in root.iterdir():
                with suppress(OSError, ValueError), _locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    scratch.killed_workers.append(UUID(other.name))
                    shutil.rmtree(host_folder(scratch.killed_workers[-1]), ignore_errors=True)
                    shutil.rmtree(other)
            scratch.folder.mkdir(mode=0o700)
            stack.enter_context(_locked(scratch.folder, fcntl.LOCK_EX))
        stack.callback(shutil.rmtree, scratch.folder, ignore_errors=True)
        stack.callback(shutil.rmtree, host_folder(worker_id), ignore_errors=True)
        yield scratch


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
