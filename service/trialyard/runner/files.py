"""Reads files with their headers, from a sandbox or from what was saved of one."""

import tarfile
from collections.abc import Callable, Iterable
from functools import partial
from typing import IO, Protocol

from trialyard.domain.tasks.compose import MAIN
from trialyard.formats.archives.reader import tar_members
from trialyard.formats.archives.tree import CHUNK
from trialyard.formats.outputs.artifacts import ArtifactEntry
from trialyard.runner.collect import read_tar
from trialyard.sandbox.protocol import FileSource

Take = Callable[[tarfile.TarInfo, Iterable[bytes]], bool]


class Files(Protocol):
    async def header(self, path: str) -> tarfile.TarInfo | None:
        """Of that path in `main`, which is not followed if it is a link."""

    async def read(self, entry: ArtifactEntry, take: Take) -> None:
        """Gives `take` the entries of its tar, each with its content, for as long as that returns True."""


class SandboxFiles:
    def __init__(self, source: Callable[[str], FileSource]) -> None:
        """`source` gives a service by its name."""
        self._source = source

    async def header(self, path: str) -> tarfile.TarInfo | None:
        return await read_tar(self._source(MAIN), path, lambda stream: next(tar_members(stream), (None,))[0])

    async def read(self, entry: ArtifactEntry, take: Take) -> None:
        def read(stream: IO[bytes]) -> None:
            for member, content in tar_members(stream):
                if not take(member, iter(partial(content.read, CHUNK), b"") if content else ()):
                    return

        await read_tar(self._source(entry.service), entry.source, read)
