"""Follows symbolic links from outside a sandbox, one name at a time, so that the sandbox need not run."""

import posixpath
import stat
import tarfile
from collections.abc import Callable
from dataclasses import dataclass

import anyio.lowlevel

from trialyard.formats.outputs.artifacts import is_within
from trialyard.runner.files import Files

# The agent decides how many links there are, and how long. Each lookup is a call to the engine.
_MAX_LOOKUPS = 400
_MAX_NAMES = 2_000_000
# As in Linux.
_MAX_LINKS_ON_THE_WAY = 40
_KERNELS_FOLDERS = ("/proc", "/sys", "/dev")


@dataclass(frozen=True)
class Reader:
    """Whose rights a link is followed with. Files are copied as root, and must not show an agent more than it saw."""

    is_root: bool
    uid: int = 0

    def may_read(self, header: tarfile.TarInfo) -> bool:
        needed = stat.S_IXOTH if header.isdir() else stat.S_IROTH
        return self.is_root or header.issym() or header.uid == self.uid != 0 or bool(header.mode & needed)


@dataclass(frozen=True)
class LinkTarget:
    path: str
    """With no link in it."""
    is_folder: bool


class Links:
    def __init__(self, files: Files, avoids: Callable[[str], bool] = lambda _: False) -> None:
        self._files = files
        self._avoids = avoids
        self._lookups = self._names = 0
        self.headers: dict[str, tarfile.TarInfo | None] = {}
        """What is known, by path."""

    async def follow(self, path: str, reader: Reader) -> LinkTarget | None:
        """The regular file or the folder that the path leads to, unless that is the root or cannot be reached."""
        await anyio.lowlevel.checkpoint()
        names, at, is_folder, links = path.split("/")[::-1], "/", True, 0
        while names:
            self._names += 1
            if not is_folder or self._names > _MAX_NAMES:
                return None
            if (name := names.pop()) in ("", ".", ".."):
                at = posixpath.dirname(at) if name == ".." else at
                continue
            header = await self._header(posixpath.join(at, name))
            if header is None or not reader.may_read(header) or links > _MAX_LINKS_ON_THE_WAY:
                return None
            if header.issym():
                names += header.linkname.split("/")[::-1]
                at, links = "/" if header.linkname.startswith("/") else at, links + 1
            elif header.isdir() or header.isreg():
                at, is_folder = posixpath.join(at, name), header.isdir()
            else:
                return None
        return None if at == "/" else LinkTarget(at, is_folder)

    async def _header(self, path: str) -> tarfile.TarInfo | None:
        is_private = path.startswith("/.trialyard") or any(is_within(path, folder) for folder in _KERNELS_FOLDERS)
        if is_private or self._avoids(path) or not _is_text(path):
            return None
        if path not in self.headers and self._lookups < _MAX_LOOKUPS:
            self._lookups += 1
            self.headers[path] = await self._files.header(path)
        return self.headers.get(path)


def _is_text(path: str) -> bool:
    """Other bytes cannot be put in a request."""
    return path == path.encode(errors="replace").decode()
