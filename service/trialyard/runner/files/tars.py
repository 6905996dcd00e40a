"""Packs tars for a sandbox, and lays a task's folder over a workdir."""

import os
import posixpath
import tarfile
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import IO

import anyio

from trialyard.formats.archives.reader import tar_members
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.harbor import staging
from trialyard.sandbox.exec.housekeeping import read_tar
from trialyard.sandbox.protocol import FileSource, Sandbox

IN_MEMORY_BYTES = 1024 * 1024
# About as much of a download as takes the time of one more call.
_ENTRIES_FOR_A_CALL = 500
_BYTES_FOR_A_CALL = 4 * 1024 * 1024


@asynccontextmanager
async def packed(
    add: Callable[[TarWriter], None], existing: Mapping[str, tarfile.TarInfo] | None = None
) -> AsyncIterator[IO[bytes]]:
    """Give a temporary tar of what `add`, in a thread, puts into it."""
    with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
        await anyio.to_thread.run_sync(add, tar := TarWriter(file, time.time(), existing))
        tar.end()
        yield file


async def lay_over(sandbox: Sandbox, folder: Path, workdir: str, *, of_stage: bool = False) -> None:
    """Copy a folder into the workdir, where what is already there keeps its owner and permissions.

    A stage's links are followed, and its setup.sh is made runnable.
    """
    workdir, existing = posixpath.normpath(f"/{workdir.lstrip('/')}"), dict[str, tarfile.TarInfo]()
    await _look_inside(sandbox, folder, workdir, existing)

    def add(tar: TarWriter) -> None:
        staging.add_contents(tar, folder, workdir, follow_links=of_stage)
        if of_stage and (folder / "setup.sh").is_file():
            staging.add_setup(tar, folder, workdir)

    async with packed(add, existing) as tar:
        await sandbox.upload(tar)


async def _look_inside(sandbox: FileSource, folder: Path, place: str, existing: dict[str, tarfile.TarInfo]) -> None:
    """Find what the folder's contents would replace: in one download, or where that costs more, in one for each."""
    children = await anyio.to_thread.run_sync(lambda: list(folder.iterdir()))
    listing = partial(_list, folder, place, len(children), existing)
    if not children or (place != "/" and await read_tar(sandbox, place, listing) is not False):
        return
    for child in children:
        path = posixpath.join(place, child.name)
        if path[1:] not in existing:
            await read_tar(sandbox, path, partial(_list, child, path, 0, existing))
        if path[1:] in existing and existing[path[1:]].isdir() and child.is_dir():
            await _look_inside(sandbox, child, path, existing)


def _list(local: Path, place: str, calls: int, existing: dict[str, tarfile.TarInfo], stream: IO[bytes]) -> bool:
    """Whether it saw all that is in `place` for the cost of that many calls."""
    entries, size = calls * _ENTRIES_FOR_A_CALL, calls * _BYTES_FOR_A_CALL
    for member, _ in tar_members(stream):
        if member.islnk():
            member.type = tarfile.REGTYPE
        inside = member.name.partition("/")[2]
        if os.path.lexists(local / inside):
            existing[posixpath.join(place, inside).strip("/")] = member
        entries, size = entries - 1, size - member.size
        # A workdir may be a link, whose download shows nothing of the folder behind it.
        if min(entries, size) < 0 or not (inside or member.isdir()):
            return False
    return True
