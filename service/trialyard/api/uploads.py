"""Receives uploaded archives: each is written to disk, and then read in a child process with limits."""

import io
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, TypeVar

import anyio
from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from trialyard.api.context import Context
from trialyard.domain.errors import TrialyardError, UnavailableError
from trialyard.formats.archives.reader import ArchiveLimits
from trialyard.formats.archives.tree import CHUNK
from trialyard.formats.uploads import SMALL_BYTES, read_capped
from trialyard.settings import MIB, Settings

T = TypeVar("T")


@contextmanager
def spool(settings: Settings) -> Iterator[IO[bytes]]:
    try:
        # Not /tmp, which is often memory.
        with tempfile.TemporaryFile(dir=settings.home, buffering=CHUNK) as file:
            yield file
    except OSError as error:
        raise UnavailableError(f"The archive could not be written to disk: {error.strerror}") from None


async def receive(request: Request, target: IO[bytes]) -> None:
    if request.headers.get("content-type", "").startswith("multipart/"):
        raise HTTPException(415, "Send the archive itself as the body, not a form: curl --data-binary @FILE")
    try:
        async for chunk in request.stream():
            target.write(chunk)
    except ClientDisconnect:
        raise HTTPException(400, "The upload was cut off") from None


def upload_limits(settings: Settings) -> ArchiveLimits:
    return ArchiveLimits(settings.max_unpacked_mb * MIB, settings.max_upload_files)


async def read_archive(context: Context, archive: IO[bytes], read: Callable[[], T]) -> T:
    """Call `read` in a child process. Small archives have their own queue, so they never wait for a large one."""
    size = archive.seek(0, io.SEEK_END)
    async with context.reading_small if size <= SMALL_BYTES else context.reading_large:
        return await read_capped(read, size, context.settings.home)


async def read_upload(request: Request, context: Context, archive: IO[bytes], read: Callable[[], T]) -> T:
    """Call `read_archive` for the body of a request, and stop if the client disconnects."""

    async def cancel_on_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        group.cancel_scope.cancel()

    failure: Exception = HTTPException(400, "The upload was abandoned")
    async with anyio.create_task_group() as group:
        group.start_soon(cancel_on_disconnect)
        try:
            return await read_archive(context, archive, read)
        except (TrialyardError, OSError) as error:
            # Raised in here, it would be wrapped in an ExceptionGroup.
            failure = error
        finally:
            group.cancel_scope.cancel()
    raise failure
