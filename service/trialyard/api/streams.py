"""Sends large bodies in small chunks, so that a client that is slow, or has left, costs little memory."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import ExitStack, aclosing, suppress
from pathlib import Path
from typing import IO

import anyio
from fastapi.responses import StreamingResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from trialyard.store.blobs import READ_BYTES


async def streamed(chunks: AsyncIterator[bytes], media_type: str, headers: Mapping[str, str]) -> StreamingResponse:
    """Return a response that sends `chunks`. The first is read now, while an outage can still get a status."""
    return _ChunkResponse(_in_pieces([await anext(chunks, b"")], chunks), media_type, headers)


async def _in_pieces(first: list[bytes], rest: AsyncIterator[bytes]) -> AsyncGenerator[bytes]:
    """Yield the chunks in small pieces. `first` is a list, so that its chunk can be freed once it is sent."""
    try:
        chunk: bytes | None = first.pop()
        while chunk is not None:
            for start in range(0, len(chunk) or 1, READ_BYTES):
                yield chunk[start : start + READ_BYTES]
            chunk = await anext(rest, None)
    finally:
        if isinstance(rest, AsyncGenerator):
            await rest.aclose()


class _ChunkResponse(StreamingResponse):
    """Stops between two chunks when its client leaves. A source that waits must yield empty chunks meanwhile.

    Starlette would cancel the source instead, and the traceback keeps its buffers until a garbage collection.
    """

    def __init__(self, chunks: AsyncGenerator[bytes], media_type: str, headers: Mapping[str, str]) -> None:
        super().__init__(chunks, media_type=media_type, headers=headers)
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        listening = asyncio.create_task(self.listen_for_disconnect(receive))
        try:
            async with aclosing(self._chunks):
                await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
                async for chunk in self._chunks:
                    await send(_body(chunk))
                    await anyio.lowlevel.checkpoint()
                    if listening.done():
                        return
            await send(_body(b"", more=False))
        finally:
            listening.cancel()


class SpoolingMiddleware:
    """Moves a large body that a route made in one piece to disk, and sends it once the route's objects are freed."""

    def __init__(self, app: ASGIApp, folder: Path) -> None:
        self._app = app
        self._folder = folder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        spooled: list[IO[bytes]] = []
        with ExitStack() as files:

            async def send_or_spool(message: Message) -> None:
                if len(body := message.get("body", b"")) > 2 * READ_BYTES and not message.get("more_body"):
                    # The API must still answer when the disk is full.
                    with suppress(OSError):
                        file = files.enter_context(tempfile.TemporaryFile(dir=self._folder, buffering=0))
                        if file.write(body) == len(body):
                            spooled.append(file)
                            return
                await send(message)

            await self._app(scope, receive, send_or_spool)
            for file in spooled:
                file.seek(0)
                while chunk := file.read(READ_BYTES):
                    await send(_body(chunk))
                await send(_body(b"", more=False))


def _body(chunk: bytes, *, more: bool = True) -> Message:
    return {"type": "http.response.body", "body": chunk, "more_body": more}
