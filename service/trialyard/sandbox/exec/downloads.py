"""Reads files and tars out of a sandbox, in flat memory."""

import io
import tarfile
from collections.abc import AsyncIterator, Callable
from typing import IO, TypeVar, cast

import anyio

from trialyard.domain.faults import InfrastructureError
from trialyard.formats.archives.tree import CHUNK
from trialyard.sandbox.protocol import FileSource, Sink

T = TypeVar("T")


async def read_file(sandbox: FileSource, path: str, limit: int) -> bytes:
    """Return about the first `limit` bytes of one file, or nothing if it is not there."""
    data = bytearray()

    async def keep(chunk: bytes) -> None:
        data.extend(chunk)

    await copy_file(sandbox, path, limit, keep)
    return bytes(data)


async def copy_file(sandbox: FileSource, path: str, limit: int, sink: Sink) -> None:
    """Send about the first `limit` bytes of one file to `sink`, if it is there."""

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
    """Return what `read`, in a thread, makes of the tar of `path`, or None if there is no such path."""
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
