"""A sandbox's working directory as a folder on the host, and back."""

import os
import stat
import tarfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

from trialyard.domain.faults import TaskError

MAX_BYTES = 8 * 1024**3
MAX_FILES = 500_000


class OriginalStat(NamedTuple):
    """A file's owner and mode in the sandbox, and the mode that it got on the host."""

    owner: tuple[int, int]
    mode: int
    mode_on_host: int


@dataclass
class CopiedWorkdir:
    """The owners and modes to restore when a working directory goes back to the sandbox."""

    originals: dict[str, OriginalStat] = field(default_factory=dict)
    owner: tuple[int, int] = (0, 0)  # The workdir's owner, which new files get.


def unpack(stream: IO[bytes], target: Path) -> CopiedWorkdir:
    """Unpack a tar of one folder. Devices, and links that leave the folder, stay behind in the sandbox."""
    copied, size = CopiedWorkdir(), 0
    with tarfile.open(fileobj=stream, mode="r|", encoding="utf-8") as tar:
        for count, member in enumerate(tar):
            if (size := size + member.size) > MAX_BYTES or count > MAX_FILES:
                raise TaskError(f"the workdir is past {MAX_BYTES:,} bytes or {MAX_FILES:,} files, too much to copy")
            member.name = member.name.partition("/")[2]
            member.linkname = member.linkname.partition("/")[2] if member.islnk() else member.linkname
            if not member.name:
                copied.owner = member.uid, member.gid
                continue
            with suppress(tarfile.FilterError):
                tar.extract(member, target, filter="data")
                on_host = stat.S_IMODE((target / member.name).lstat().st_mode)
                copied.originals[member.name] = OriginalStat((member.uid, member.gid), member.mode, on_host)
    return copied


def pack(folder: Path, tar: tarfile.TarFile, destination: str, copied: CopiedWorkdir) -> set[str]:
    """Add the folder to a tar without following links, and return the names added.

    What came from the sandbox gets its owner back, and its mode unless that was changed on the host.
    """
    names = set()
    for parent, folders, files in os.walk(folder):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if stat.S_IFMT(path.lstat().st_mode) in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
                names.add(name := path.relative_to(folder).as_posix())
                member = tar.gettarinfo(path, f"{destination.strip('/')}/{name}")
                original, member.uname, member.gname = copied.originals.get(name), "", ""
                member.uid, member.gid = original.owner if original else copied.owner
                if original and stat.S_IMODE(member.mode) == original.mode_on_host:
                    member.mode = original.mode if member.isdir() else original.mode & 0o777
                if member.isreg():
                    with path.open("rb") as file:
                        tar.addfile(member, file)
                else:
                    tar.addfile(member)
    return names
