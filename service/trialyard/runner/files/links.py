"""Follows symbolic links from outside a sandbox, one name at a time, so that the sandbox need not run."""

import posixpath
import stat
import tarfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import IO, Protocol

import anyio.lowlevel

from trialyard.domain.tasks.compose import MAIN
from trialyard.formats.archives.reader import tar_members
from trialyard.formats.archives.tree import CHUNK
from trialyard.formats.outputs.artifacts import ArtifactEntry, is_within
from trialyard.sandbox.exec.housekeeping import read_tar
from trialyard.sandbox.protocol import FileSource

# The agent decides how many links there are, and how long. Each lookup is a call to the engine.
_MAX_LOOKUPS = 400
_MAX_NAMES = 2_000_000
# As in Linux.
_MAX_LINKS_ON_THE_WAY = 40
_KERNELS_FOLDERS = ("/proc", "/sys", "/dev")


EntryConsumer = Callable[[tarfile.TarInfo, Iterable[bytes]], bool]


class FileTree(Protocol):
    """Files with their headers, in a sandbox or in what was saved of one."""

    async def header(self, path: str) -> tarfile.TarInfo | None:
        """Return the header of that path in `main`, without following a link there."""

    async def read(self, entry: ArtifactEntry, take: EntryConsumer) -> None:
        """Give `take` the entries of an artifact, each with its content, for as long as that returns True."""


class SandboxFiles:
    """The `FileTree` of a sandbox and its services."""

    def __init__(self, source: Callable[[str], FileSource]) -> None:
        """`source` gives a service by its name."""
        self._source = source

    async def header(self, path: str) -> tarfile.TarInfo | None:
        return await read_tar(self._source(MAIN), path, lambda stream: next(tar_members(stream), (None,))[0])

    async def read(self, entry: ArtifactEntry, take: EntryConsumer) -> None:
        def read(stream: IO[bytes]) -> None:
            for member, content in tar_members(stream):
                if not take(member, iter(partial(content.read, CHUNK), b"") if content else ()):
                    return

        await read_tar(self._source(entry.service), entry.source, read)


@dataclass(frozen=True)
class ReadRights:
    """Whose rights a link is followed with. Files are copied as root, and must not show an agent more than it saw."""

    is_root: bool
    uid: int = 0

    def may_read(self, header: tarfile.TarInfo) -> bool:
        needed = stat.S_IXOTH if header.isdir() else stat.S_IROTH
        return self.is_root or header.issym() or header.uid == self.uid != 0 or bool(header.mode & needed)


@dataclass(frozen=True)
class LinkTarget:
    """Where a link leads, as a path with no link in it."""

    path: str
    is_folder: bool


class LinkResolver:
    """Follows links among `FileTree`, within a limit on lookups."""

    def __init__(self, files: FileTree, avoids: Callable[[str], bool] = lambda _: False) -> None:
        self._files = files
        self._avoids = avoids
        self._lookups = self._names = 0
        self.headers: dict[str, tarfile.TarInfo | None] = {}
        """What is known, by path."""

    async def follow(self, path: str, reader: ReadRights) -> LinkTarget | None:
        """Return the regular file or folder that the path leads to, unless that is the root or cannot be reached."""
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
    """Return whether a path is valid UTF-8, as it must be to be put in a request."""
    return path == path.encode(errors="replace").decode()
