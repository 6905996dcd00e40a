"""HTTP/1.1 on asyncio streams."""

import asyncio
import json
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Self

import h11

Headers = list[tuple[bytes, bytes]]

CHUNK = 64 * 1024
BROKEN = (OSError, EOFError, h11.ProtocolError)
_HOP_BY_HOP = {
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade", b"expect"),
    *(b"proxy-authorization", b"proxy-authenticate", b"proxy-connection"),
}


class Peer:
    """One end of a connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, serving: bool) -> None:
        self.reader = reader
        self.writer = writer
        self._role = h11.SERVER if serving else h11.CLIENT
        self.http = h11.Connection(self._role, CHUNK)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.writer.close()

    @property
    def has_hung_up(self) -> bool:
        return self.reader.at_eof() or self.reader.exception() is not None

    def restart(self) -> bytes:
        """After a CONNECT. Returns what came behind it."""
        early, _ = self.http.trailing_data
        self.http = h11.Connection(self._role, CHUNK)
        return early

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            if self.http.they_are_waiting_for_100_continue:
                await self.send(h11.InformationalResponse(status_code=100, headers=[]))
            self.http.receive_data(await self.reader.read(CHUNK))
        return event

    async def response(self) -> h11.Response:
        while not isinstance(event := await self.receive(), h11.Response):
            if not isinstance(event, h11.InformationalResponse):
                raise EOFError("the connection was closed with no answer")
        return event

    async def body(self) -> AsyncIterator[bytes]:
        while isinstance(event := await self.receive(), h11.Data):
            yield bytes(event.data)

    async def send(self, *events: h11.Event) -> None:
        self.writer.write(b"".join(self.http.send(event) or b"" for event in events))
        await self.writer.drain()

    async def refuse(self, status: int, message: str) -> None:
        """In a shape that the clients of every model API can show."""
        error = {"type": "error", "error": {"type": "trialyard_proxy", "message": f"Trialyard: {message}"}}
        body = json.dumps(error).encode()
        headers = [("content-type", "application/json"), ("content-length", str(len(body))), ("connection", "close")]
        with suppress(*BROKEN):
            await self.send(h11.Response(status_code=status, headers=headers), h11.Data(body), h11.EndOfMessage())


def end_to_end(headers: Iterable[tuple[bytes, bytes]], *without: bytes) -> Headers:
    return [(name, value) for name, value in headers if name not in _HOP_BY_HOP and name not in without]


def header(headers: Iterable[tuple[bytes, bytes]], name: bytes) -> str:
    return next((value.decode("latin-1") for key, value in headers if key == name), "")


async def splice(one: Peer, other: Peer) -> None:
    """Until both directions have ended, or one has broken."""
    async with asyncio.TaskGroup() as group:
        group.create_task(_pump(one, other))
        group.create_task(_pump(other, one))


async def _pump(source: Peer, target: Peer) -> None:
    try:
        while data := await source.reader.read(CHUNK):
            target.writer.write(data)
            await target.writer.drain()
        if target.writer.can_write_eof():
            target.writer.write_eof()
        else:
            target.writer.close()
    except OSError:
        source.writer.transport.abort()
        target.writer.transport.abort()
