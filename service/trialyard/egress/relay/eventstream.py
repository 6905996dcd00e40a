"""Splits an AWS event stream, in which Bedrock streams its answers, into its messages."""

import struct
import zlib
from collections.abc import Iterator

CONTENT_TYPE = "application/vnd.amazon.eventstream"

# A message's whole length, the length of its headers, and a checksum of the two.
_PRELUDE = struct.Struct(">III")
_CHECKSUM_BYTES = 4
# The size of a header's value, by the number of its type. Bytes and text come after a length of their own.
_VALUE_BYTES = (0, 0, 1, 2, 4, 8, None, None, 8, 16)


def take_messages(pending: bytearray) -> Iterator[tuple[dict[str, str], bytes]]:
    """Remove each whole message from `pending`, and yield its headers and payload. Stop at one that is damaged."""
    while len(pending) >= _PRELUDE.size:
        length, header_bytes, _ = _PRELUDE.unpack_from(pending)
        start, end = _PRELUDE.size + header_bytes, length - _CHECKSUM_BYTES
        if len(pending) < length or start > end or zlib.crc32(pending[:end]) != int.from_bytes(pending[end:length]):
            return
        message = bytes(pending[:end])
        del pending[:length]
        yield _headers(message[_PRELUDE.size : start]), message[start:]


def _headers(data: bytes) -> dict[str, str]:
    found, at = {}, 0
    while at < len(data) and (kind_at := at + 1 + data[at]) < len(data) and data[kind_at] < len(_VALUE_BYTES):
        name, size, at = data[at + 1 : kind_at], _VALUE_BYTES[data[kind_at]], kind_at + 1
        if size is None:
            size, at = int.from_bytes(data[at : at + 2]), at + 2
            found[name.decode(errors="replace")] = data[at : at + size].decode(errors="replace")
        at += size
    return found
