"""The sandbox's only resolver.

In a restricted phase no query leaves it. An allowed name gets the proxy's own address, so that
programs that ignore the proxy variables arrive here too.
"""

import asyncio
import re
import socket
import struct
from contextlib import suppress
from pathlib import Path

from .filter import EgressFilter

PORT = 53
_HEADER = struct.Struct("!2sHHHHH")
_A = 1
_SERVER_FAILURE, _NO_SUCH_NAME = 2, 3
_AT_ONCE = 32
_LOOKUP_SECONDS = 5


class DnsServer:
    """Answers DNS queries over UDP by the rules of the current phase."""

    def __init__(self, egress_filter: EgressFilter, address: str) -> None:
        self._filter = egress_filter
        self._address = address
        self._socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self._socket.setblocking(False)
        self._socket.bind((address, PORT))

    async def serve(self) -> None:
        loop, slots = asyncio.get_running_loop(), asyncio.Semaphore(_AT_ONCE)

        async def reply(query: bytes, sender: tuple[str, int]) -> None:
            with suppress(OSError, ValueError, IndexError, struct.error):
                self._socket.sendto(await self._answer(query), sender)
            slots.release()

        async with asyncio.TaskGroup() as group:
            while await slots.acquire():
                group.create_task(reply(*await loop.sock_recvfrom(self._socket, 4096)))

    async def _answer(self, query: bytes) -> bytes:
        labels, at = [], _HEADER.size
        while length := query[at]:
            labels.append(query[at + 1 : at + 1 + length].decode("ascii", "replace").lower())
            at += length + 1
        name, (kind, _), question = ".".join(labels), struct.unpack_from("!HH", query, at + 1), query[: at + 5]
        if not self._filter.phase["public"]:
            if not self._filter.decide(name, PORT):
                return _response(question, code=_NO_SUCH_NAME)
            return _response(question, *([self._address] if kind == _A else []))
        try:
            async with asyncio.timeout(_LOOKUP_SECONDS):
                # Addresses come from the C library, which also knows the operator's extra hosts.
                return _response(question, *await _addresses(name)) if kind == _A else await _forward(query)
        except OSError as error:
            return _response(question, code=_NO_SUCH_NAME if error.errno == socket.EAI_NONAME else _SERVER_FAILURE)


def _response(question: bytes, *addresses: str, code: int = 0) -> bytes:
    """Build an answer with a TTL of 0, because the next phase may answer differently."""
    records = [struct.pack("!HHHIH", 0xC00C, _A, 1, 0, 4) + socket.inet_aton(address) for address in addresses[:12]]
    header = _HEADER.pack(question[:2], 0x8180 | code, 1, len(records), 0, 0)
    return header + question[_HEADER.size :] + b"".join(records)


async def _addresses(name: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(name, None, family=socket.AF_INET, type=socket.SOCK_STREAM)
    return [str(each[4][0]) for each in found]


def _own_resolver() -> str:
    named = re.search(r"^nameserver\s+([\d.]+)\s*$", Path("/etc/resolv.conf").read_text(), re.MULTILINE)
    return named[1] if named else "127.0.0.1"


async def _forward(query: bytes) -> bytes:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as upstream:
        upstream.setblocking(False)
        upstream.connect((_own_resolver(), PORT))
        upstream.send(query)
        return await asyncio.get_running_loop().sock_recv(upstream, 65535)
