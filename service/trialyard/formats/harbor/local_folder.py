"""Packs a folder on the user's machine for upload."""

import os
import re
import stat
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from trialyard.domain.errors import Finding, InvalidError
from trialyard.domain.values import storable
from trialyard.formats.archives.reader import is_os_metadata
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.archives.tree import CHUNK
from trialyard.formats.harbor.layout import FRONT_MATTER_START_BYTES, opens_front_matter


@dataclass(frozen=True)
class FolderPart:
    """A local folder, and its name in the upload."""

    name: str
    folder: Path
    within: Path | None = None
    """For somebody else's files: no link is followed out of this folder."""


def benchmark_name(file_name: str) -> str:
    name = re.sub(r"\.(tar\.gz|tgz|tar|zip)$", "", file_name)
    return re.sub(r"[^A-Za-z0-9._-]+", "-", name).lstrip("._-")[:128] or "benchmark"


def as_spelt_on_disk(base: Path, path: str) -> Path:
    """Find a path in either Unicode form. An accent can be one character or two, and macOS differs from most."""
    forms = (path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path))
    # As UTF-8 even where the locale is not.
    spellings = [base / os.fsdecode(form.encode(errors="surrogateescape")) for form in forms]
    return next(filter(os.path.exists, spellings), spellings[0])


def pack_folder(folder: Path, target: IO[bytes], *, leave_out: Path | None = None) -> list[Finding]:
    return pack_parts([FolderPart(folder.resolve().name or "tasks", folder)], target, leave_out=leave_out)


def pack_parts(parts: Iterable[FolderPart], target: IO[bytes], *, leave_out: Path | None = None) -> list[Finding]:
    """Write the folders as a tar, and return what could not be packed.

    Outside tasks, links are followed, and job folders and virtual environments are left out.
    """
    tar, left_out = TarWriter(target), leave_out.resolve() if leave_out else None
    omitted = [finding for part in parts for finding in _pack(part, tar, left_out)]
    tar.end()
    return omitted


def _pack(part: FolderPart, tar: TarWriter, left_out: Path | None) -> Iterator[Finding]:
    def add(path: Path, name: str, in_task: bool, parents: tuple[Path, ...]) -> Iterator[Finding]:
        mode = path.lstat().st_mode
        if stat.S_ISLNK(mode) and not in_task:
            if not path.exists() or (part.within and not path.resolve().is_relative_to(part.within)):
                where = "out of the repository" if path.exists() else "to nothing"
                yield Finding(file=storable(name), message=f"is a link that leads {where}, and is left out")
                return
            mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            real = path.resolve()
            if part.within and not real.is_relative_to(part.within):
                return
            is_task = not in_task and _is_task(path)
            if parents and (real == left_out or real in parents or not (in_task or is_task or _may_hold_tasks(path))):
                return
            tar.folder(name)
            for child in sorted(path.iterdir()):
                if not is_os_metadata(child.name) and (in_task or child.name != ".git"):
                    yield from add(child, f"{name}/{child.name}", in_task or is_task, (*parents, real))
        elif stat.S_ISLNK(mode):
            tar.link(name, str(path.readlink()))
        elif stat.S_ISREG(mode):
            with path.open("rb") as file:
                chunks = iter(partial(file.read, CHUNK), b"")
                tar.file(name, os.fstat(file.fileno()).st_size, chunks, executable=bool(mode & 0o100))
        else:
            yield Finding(file=storable(name), message="is a device, a pipe or a socket, and is left out")

    try:
        yield from add(part.folder.resolve(), part.name, False, ())
    except OSError as error:
        raise InvalidError(f"Cannot read {error.filename or part.folder}: {error.strerror}") from None


def _is_task(folder: Path) -> bool:
    if (folder / "task.toml").exists():
        return True
    if not (folder / "task.md").is_file():
        return False
    with (folder / "task.md").open("rb") as file:
        return opens_front_matter(file.read(FRONT_MATTER_START_BYTES))


def _may_hold_tasks(folder: Path) -> bool:
    is_job = (folder / "config.json").exists() and (folder / "result.json").exists()
    return not is_job and not (folder / "pyvenv.cfg").exists()
