"""Reads a zip's index one entry at a time. `zipfile.ZipFile` would hold all of it, at half a kilobyte an entry."""

import io
import struct
from collections.abc import Iterator
from typing import IO, cast
from zipfile import BadZipFile, ZipExtFile, ZipInfo

_UTF8_FLAG = 0x800
_ZIP64_TAG, _IN_ZIP64 = 1, 0xFFFFFFFF
# The fields that are needed of each record in PKWARE's APPNOTE, section 4.3.
_END = struct.Struct("<4s8xLL2x")
_END64 = struct.Struct("<4s36xQQ4s16x")
_ENTRY = struct.Struct("<4s4xHH4xLLLHHH4xLL")
_LOCAL = struct.Struct("<4s22xHH")
_LONGEST_TAIL = _END64.size + _END.size + 0xFFFF


def members(source: IO[bytes]) -> Iterator[ZipInfo]:
    """`source` may be read between entries. Raises BadZipFile or struct.error."""
    position, end = _find_index(source)
    while position < end:
        source.seek(position)
        mark, flags, method, crc, packed, size, *lengths, attributes, offset = _ENTRY.unpack(source.read(_ENTRY.size))
        name, extra, _ = map(source.read, lengths)
        position += _ENTRY.size + sum(lengths)
        size, packed, offset = _widened(extra, size, packed, offset)
        if mark != b"PK\x01\x02" or position > end or offset + packed > end:
            raise BadZipFile("its index is damaged")
        member = ZipInfo(_decoded(name, flags))
        member.flag_bits, member.compress_type, member.CRC, member.external_attr = flags, method, crc, attributes
        member.file_size, member.compress_size, member.header_offset = size, packed, offset
        yield member


def open_member(source: IO[bytes], member: ZipInfo) -> IO[bytes]:
    """It checks the CRC, and gives no more than the declared size."""
    source.seek(member.header_offset)
    mark, *lengths = _LOCAL.unpack(source.read(_LOCAL.size))
    name, _ = map(source.read, lengths)
    if mark != b"PK\x03\x04" or _decoded(name, member.flag_bits) != member.orig_filename:
        raise BadZipFile("an entry differs from what its index says")
    return cast(IO[bytes], ZipExtFile(source, "r", member))


def _find_index(source: IO[bytes]) -> tuple[int, int]:
    tail_start = source.seek(max(source.seek(0, io.SEEK_END) - _LONGEST_TAIL, 0))
    tail = source.read()
    if (at := tail.rfind(b"PK\x05\x06", 0, len(tail) - _END.size + 4)) < 0:
        raise BadZipFile("it ends before its index")
    _, size, start = _END.unpack_from(tail, at)
    if at >= _END64.size:
        mark, *wide, locator = _END64.unpack_from(tail, at - _END64.size)
        if (mark, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
            (size, start), at = wide, at - _END64.size
    if start + size != tail_start + at:
        raise BadZipFile("its index is not where it should be")
    return start, start + size


def _widened(extra: bytes, *numbers: int) -> list[int]:
    """Each number that was too large for its field is in the Zip64 block, in the same order."""
    at = 0
    while _IN_ZIP64 in numbers:
        tag, length = struct.unpack_from("<HH", extra, at)
        if tag == _ZIP64_TAG:
            wide = list(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", extra, at + 4))
            return [wide.pop(0) if number == _IN_ZIP64 else number for number in numbers]
        at += 4 + length
    return list(numbers)


def _decoded(name: bytes, flags: int) -> str:
    try:
        # macOS writes UTF-8 names without saying so.
        return name.decode()
    except UnicodeDecodeError:
        return name.decode(errors="surrogateescape") if flags & _UTF8_FLAG else name.decode("cp437")
