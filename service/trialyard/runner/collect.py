"""Streams files out of a sandbox, in flat memory."""

import io
import posixpath
import re
import tarfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import IO, TypeVar, cast

import anyio

from trialyard.domain.attempts.record import TRANSCRIPT_FILE
from trialyard.domain.attempts.rewards import REWARD_FILES
from trialyard.domain.faults import InfrastructureError
from trialyard.formats.archives.tree import CHUNK
from trialyard.formats.outputs.collected import CollectedFiles
from trialyard.sandbox.protocol import FileSource, Sink

T = TypeVar("T")

_LOGS = "/logs"
_VERIFIER_RESULTS = (*REWARD_FILES, "test-stdout.txt", "ctrf.json")
_WILDCARD = re.compile(r"/[^/]*[*?\[].*", re.DOTALL)


async def collect_logs(
    sandbox: FileSource, collected: CollectedFiles, folders: Mapping[str, str], transcript_files: Sequence[str] = ()
) -> set[str]:
    """Keep those folders of /logs, in one download if that brings all of them. Returns the ones that were cut.

    Otherwise each has an allowance of its own, and so have the verifier's results and the `transcript_files`,
    which are globs under /logs/agent.
    """
    roll_back = collected.checkpoint()
    collected.want(folders)
    whole = await _read(sandbox, collected, _LOGS if len(folders) > 1 else next(iter(folders)))
    if whole is not False and not collected.has_broken_hard_link:
        return set()
    roll_back()
    first = [f"{inside}/{name}" for inside, kept in folders.items() if kept == "verifier" for name in _VERIFIER_RESULTS]
    first += [f"{_LOGS}/{TRANSCRIPT_FILE}", *(f"{_LOGS}/agent/{glob}" for glob in transcript_files)]
    for glob in first:
        if glob.startswith(tuple(f"{folder}/" for folder in folders)):
            collected.want(folders, partial(_differs, glob))
            await _read(sandbox, collected, _WILDCARD.sub("", glob))
    collected.want(folders)
    return {folder for folder in folders if await collect_one(sandbox, collected, folder) is False}


def _differs(glob: str, path: str) -> bool:
    return not fnmatchcase(path, glob)


async def collect_one(sandbox: FileSource, collected: CollectedFiles, path: str) -> bool | None:
    """Whether it all fitted, or None if it is not there."""
    if (whole := await _read(sandbox, collected, path)) is False:
        collected.note_cut(path)
    return whole


async def _read(sandbox: FileSource, collected: CollectedFiles, path: str) -> bool | None:
    return await read_tar(sandbox, path, lambda stream: collected.read(stream, posixpath.dirname(path)))


async def read_file(sandbox: FileSource, path: str, limit: int) -> bytes:
    """The start of one file, or nothing."""
    data = bytearray()

    async def keep(chunk: bytes) -> None:
        data.extend(chunk)

    await copy_file(sandbox, path, limit, keep)
    return bytes(data)


async def copy_file(sandbox: FileSource, path: str, limit: int, sink: Sink) -> None:
    """Send the start of one file, if it is there."""

    def read(stream: IO[bytes]) -> None:
        with tarfile.open(fileobj=stream, mode="r|") as tar:
            member = tar.next()
            if member and member.isreg() and (content := tar.extractfile(member)):
                for _ in range(0, min(member.size, limit), CHUNK):
                    anyio.from_thread.run(_send, sink, content.read(CHUNK))

    await read_tar(sandbox, path, read)


async def _send(sink: Sink, data: bytes) -> None:
    await sink(data)


async def read_tar(sandbox: FileSource, path: str, read: Callable[[IO[bytes]], T]) -> T | None:
    async with sandbox.download(path) as chunks:
        if chunks is None:
            return None
        try:
            # A thread of its own: it mostly waits, and must not use up the shared ones.
            limiter = anyio.CapacityLimiter(1)
            return await anyio.to_thread.run_sync(read, cast(IO[bytes], _Blocking(chunks)), limiter=limiter)
        except tarfile.TarError as error:
            raise InfrastructureError(f"the copy of {path} is damaged: {error}") from None


class _Blocking(io.RawIOBase):
    """Lets tarfile, in a thread, read from the event loop."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self._chunks = chunks

    def read(self, size: int = -1) -> bytes:
        """May return more than `size`, which tarfile's stream mode buffers."""
        return anyio.from_thread.run(self._next)

    async def _next(self) -> bytes:
        chunk = await anext(self._chunks, None)
        if chunk is None:
            # tarfile stops at the end marker, and would take a cut between files for the end too.
            raise tarfile.StreamError("it ends early")
        return chunk
