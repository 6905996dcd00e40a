"""Reads untrusted tar, tar.gz and zip archives within limits.

Their headers can cost any time or memory, so call this in a capped child process.
"""

import dataclasses
import gzip
import hashlib
import io
import re
import stat
import struct
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import lru_cache
from typing import IO, NoReturn, cast
from zipfile import BadZipFile, ZipExtFile, ZipInfo

from trialyard.domain.errors import Finding, InvalidError, TooLargeError
from trialyard.domain.values import shorten, storable
from trialyard.formats.archives.tree import CHUNK, Entry, File, Folder, IndexedFolder, Link, LinkError, Parts, TreeIndex

_OS_METADATA = {"__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini"}
_MAX_PATH_BYTES = 2048
_MAX_NAME_BYTES = 255
_MAX_DEPTH = 100
_ZIP_ENCRYPTED_FLAG = 0x1
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, struct.error, EOFError)
_UTF8_FLAG = 0x800
_ZIP64_TAG, _IN_ZIP64 = 1, 0xFFFFFFFF
# The fields that are needed of each record in PKWARE's APPNOTE, section 4.3.
_END = struct.Struct("<4s8xLL2x")
_END64 = struct.Struct("<4s36xQQ4s16x")
_ENTRY = struct.Struct("<4s4xHH4xLLLHHH4xLL")
_LOCAL = struct.Struct("<4s22xHH")
_LONGEST_TAIL = _END64.size + _END.size + 0xFFFF


@dataclasses.dataclass(frozen=True)
class ArchiveLimits:
    """The most bytes and files that an archive may unpack to."""

    unpacked_bytes: int
    files: int


def is_os_metadata(name: str) -> bool:
    """Whether it is a file that Finder or Explorer adds by itself."""
    return name in _OS_METADATA or name.startswith("._")


class ArchiveVisitor(ABC):
    """Receives an archive's entries one by one, and counts them against the limits."""

    def __init__(self, limits: ArchiveLimits) -> None:
        self.limits = limits
        self._files = 0
        self._bytes = 0

    def count(self, size: int) -> None:
        """Count an entry by its declared size, so that an archive past a limit is refused before it is unpacked."""
        self._files += 1
        self._bytes += max(size, 0)
        if self._files > self.limits.files:
            raise TooLargeError(f"The archive is past the limit of {self.limits.files:,} files")
        if self._bytes > self.limits.unpacked_bytes:
            limit = self.limits.unpacked_bytes
            raise TooLargeError(f"Unpacked, the archive is past the limit of {limit:,} bytes")

    @abstractmethod
    def add_file(self, path: str, content: IO[bytes], mode: int) -> None:
        """Take a regular file. Its content can be read only during this call."""

    @abstractmethod
    def add_hard_link(self, path: str, target: str) -> None:
        """Take a hard link to an earlier entry, and `count` it."""

    @abstractmethod
    def add_other(self, path: str, entry: Folder | Link | None) -> None:
        """Take a folder, a symbolic link, or None for a device or a pipe."""


def read_archive(source: IO[bytes], spool: IO[bytes], limits: ArchiveLimits) -> Folder:
    builder = _TreeBuilder(spool, limits)
    unpack(source, builder)
    return builder.finish()


def unpack(source: IO[bytes], visitor: ArchiveVisitor) -> None:
    source.seek(0)
    magic = source.read(4)
    source.seek(0)
    if not magic:
        raise InvalidError("The upload is empty; send a tar, tar.gz or zip archive as the request body")
    try:
        if magic in (b"PK\x03\x04", b"PK\x05\x06"):
            _read_zip(source, visitor)
        else:
            gzipped = magic.startswith(b"\x1f\x8b")
            _read_tar(cast(IO[bytes], gzip.GzipFile(fileobj=source)) if gzipped else source, visitor)
    except (*_DAMAGE, ValueError, RecursionError, OverflowError) as error:
        raise InvalidError(f"The upload is not a whole tar, tar.gz or zip archive: {error}") from None


def refuse_entry(path: str, why: str) -> NoReturn:
    finding = Finding(file=shorten(storable(path), 300), message=why)
    raise InvalidError("The archive holds an entry that cannot be accepted", [finding])


class _TreeBuilder(ArchiveVisitor):
    def __init__(self, spool: IO[bytes], limits: ArchiveLimits) -> None:
        super().__init__(limits)
        self._spool = spool
        self._index = TreeIndex(spool)
        self._has_links = False
        self._folder = lru_cache(_MAX_DEPTH)(self._make_folder)

    def add_file(self, path: str, content: IO[bytes], mode: int) -> None:
        offset = self._spool.seek(0, io.SEEK_END)
        digest = hashlib.sha256()
        while chunk := content.read(CHUNK):
            digest.update(chunk)
            self._spool.write(chunk)
        self._add(path, File(self._spool, offset, self._spool.tell() - offset, digest.hexdigest(), bool(mode & 0o100)))

    def add_other(self, path: str, entry: Folder | Link | None) -> None:
        if entry is None:
            refuse_entry(path, "devices and pipes cannot be part of a task")
        self._add(path, entry)

    def _add(self, path: str, entry: Entry) -> None:
        parts = split_path(path)
        if not parts or any(map(is_os_metadata, parts)):
            return
        if isinstance(entry, Link) and not (0 < len(entry.target) <= _MAX_PATH_BYTES // 4):
            refuse_entry(path, "the link's target is empty or too long")
        if isinstance(entry, Link) and storable(entry.target) != entry.target:
            refuse_entry(path, "the link's target is not valid UTF-8")
        self._has_links |= isinstance(entry, Link)
        if isinstance(entry, Folder):
            self._folder(parts)
        elif not _same(self._index.add(self._folder(parts[:-1]), parts[-1], entry), entry):
            refuse_entry(path, "the path appears twice, with different content")

    def add_hard_link(self, path: str, target: str) -> None:
        original: Entry | None = None if target.startswith("/") else self._index.root
        for name in (part for part in storable(target).split("/") if part not in ("", ".")):
            original = self._index.get(original, name) if isinstance(original, IndexedFolder) else None
        if not isinstance(original, File):
            refuse_entry(path, "the hard link's target is not a file in the archive")
        self.count(original.size)
        self._add(path, original)

    def finish(self) -> Folder:
        root = self._index.root
        for parts, entry in root.walk() if self._has_links else ():
            if isinstance(entry, Link):
                try:
                    root.find("/".join(parts))
                except LinkError as error:
                    refuse_entry("/".join(parts), f"the link to {entry.target} {error} the archive")
        return root

    def _make_folder(self, parts: Parts) -> IndexedFolder:
        if not parts:
            return self._index.root
        folder = self._index.add(self._folder(parts[:-1]), parts[-1], Folder())
        if not isinstance(folder, IndexedFolder):
            refuse_entry("/".join(parts), "is a link or a file, and is used as a folder")
        if self._index.folders > self.limits.files:
            raise TooLargeError(f"The archive is past the limit of {self.limits.files:,} folders")
        return folder


def _same(one: Entry, other: Entry) -> bool:
    return one.sha256 == other.sha256 if isinstance(one, File) and isinstance(other, File) else one == other


def split_path(path: str) -> Parts:
    parts = tuple(part for part in path.split("/") if part not in ("", "."))
    if path.startswith("/") or ".." in parts or re.match(r"[A-Za-z]:/", path):
        refuse_entry(path, "the path leaves the archive")
    if storable(path) != path:
        refuse_entry(path, "the name is not valid UTF-8")
    if (size := len(path.encode())) > _MAX_PATH_BYTES or len(parts) > _MAX_DEPTH:
        refuse_entry(path, f"the path is past the limit of {_MAX_PATH_BYTES} bytes or {_MAX_DEPTH} folders")
    if size > _MAX_NAME_BYTES and any(len(part.encode()) > _MAX_NAME_BYTES for part in parts):
        refuse_entry(path, f"a name is past the limit of {_MAX_NAME_BYTES} bytes")
    return parts


class _TrackingReader(io.RawIOBase):
    """Remembers what was read last, which shows whether a tar ended with its end marker."""

    def __init__(self, source: IO[bytes]) -> None:
        self._source = source
        self._position = source.tell()
        self.last_read = b""

    def read(self, size: int = -1) -> bytes:
        self.last_read = self._source.read(size)
        self._position += len(self.last_read)
        return self.last_read

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        try:
            self._position = self._source.seek(offset, whence)
        except gzip.BadGzipFile:
            raise
        except OSError:
            raise EOFError("it points outside itself") from None
        return self._position

    def tell(self) -> int:
        # tarfile asks often, and the file would ask the kernel each time.
        return self._position

    def seekable(self) -> bool:
        return True


def _read_tar(source: IO[bytes], visitor: ArchiveVisitor) -> None:
    reader = _TrackingReader(source)
    with tarfile.open(fileobj=cast(IO[bytes], reader), mode="r:", encoding="utf-8") as tar:
        while member := tar.next():
            # tarfile would keep them all.
            tar.members.clear()  # type: ignore[attr-defined]
            if member.islnk():
                visitor.add_hard_link(member.name, member.linkname)
                continue
            visitor.count(member.size)
            if member.isdir():
                visitor.add_other(member.name, Folder())
            elif member.issym():
                visitor.add_other(member.name, Link(member.linkname))
            elif member.isreg() and (content := _tar_content(tar, member, reader)):
                visitor.add_file(member.name, content, member.mode)
            else:
                visitor.add_other(member.name, None)
    # tarfile takes a cut or damaged header for the end, which would drop tasks without a word.
    if reader.last_read != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it ends before its end marker")
    # gzip checks its CRC only at the very end.
    while reader.read(CHUNK):
        pass


def _tar_content(tar: tarfile.TarFile, member: tarfile.TarInfo, reader: _TrackingReader) -> IO[bytes] | None:
    # Most files are small, and tarfile's reader would cost more than reading them.
    if member.issparse() or not 0 <= member.size <= CHUNK or reader.tell() != member.offset_data:
        return tar.extractfile(member)
    if len(data := reader.read(member.size)) < member.size:
        raise EOFError("it ends in the middle of a file")
    return io.BytesIO(data)


def _read_zip(source: IO[bytes], visitor: ArchiveVisitor) -> None:
    for member in _zip_members(source):
        visitor.count(member.file_size)
        # Windows PowerShell separates folders with backslashes.
        path, mode = member.filename.replace("\\", "/"), member.external_attr >> 16
        if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
            refuse_entry(path, "the file is encrypted")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            refuse_entry(path, "only deflated and stored zip entries can be read")
        with _open_zip_member(source, member) as content:
            if path.endswith("/") or stat.S_ISDIR(mode):
                visitor.add_other(path, Folder())
            elif stat.S_ISLNK(mode):
                visitor.add_other(path, Link(content.read(_MAX_PATH_BYTES).decode(errors="surrogateescape")))
            else:
                visitor.add_file(path, content, mode)


def _zip_members(source: IO[bytes]) -> Iterator[ZipInfo]:
    """Yield a zip's index an entry at a time. `zipfile.ZipFile` would hold all of it, at half a kilobyte an entry."""
    position, end = _find_index(source)
    while position < end:
        source.seek(position)
        mark, flags, method, crc, packed, size, *lengths, attributes, offset = _ENTRY.unpack(source.read(_ENTRY.size))
        name, extra, _ = map(source.read, lengths)
        position += _ENTRY.size + sum(lengths)
        size, packed, offset = _with_zip64(extra, size, packed, offset)
        if mark != b"PK\x01\x02" or position > end or offset + packed > end:
            raise BadZipFile("its index is damaged")
        member = ZipInfo(_zip_name(name, flags))
        member.flag_bits, member.compress_type, member.CRC, member.external_attr = flags, method, crc, attributes
        member.file_size, member.compress_size, member.header_offset = size, packed, offset
        yield member


def _open_zip_member(source: IO[bytes], member: ZipInfo) -> IO[bytes]:
    """Return a reader that checks the CRC, and gives no more than the declared size."""
    source.seek(member.header_offset)
    mark, *lengths = _LOCAL.unpack(source.read(_LOCAL.size))
    name, _ = map(source.read, lengths)
    if mark != b"PK\x03\x04" or _zip_name(name, member.flag_bits) != member.orig_filename:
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


def _with_zip64(extra: bytes, *numbers: int) -> list[int]:
    """Replace each number that was too large for its field with the one in the Zip64 block."""
    at = 0
    while _IN_ZIP64 in numbers:
        tag, length = struct.unpack_from("<HH", extra, at)
        if tag == _ZIP64_TAG:
            wide = list(struct.unpack_from(f"<{numbers.count(_IN_ZIP64)}Q", extra, at + 4))
            return [wide.pop(0) if number == _IN_ZIP64 else number for number in numbers]
        at += 4 + length
    return list(numbers)


def _zip_name(name: bytes, flags: int) -> str:
    try:
        # macOS writes UTF-8 names without saying so.
        return name.decode()
    except UnicodeDecodeError:
        return name.decode(errors="surrogateescape") if flags & _UTF8_FLAG else name.decode("cp437")


def tar_members(stream: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Yield each entry of a tar stream in flat memory. A regular file's content can be read until the next entry."""
    with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK, encoding="utf-8") as tar:
        while member := tar.next():
            # tarfile keeps every header that it has read.
            tar.members.clear()  # type: ignore[attr-defined]
            yield member, tar.extractfile(member) if member.isreg() else None


def digest(content: IO[bytes]) -> str:
    """Return the SHA-256 of what is left of a file or an entry."""
    return hashlib.file_digest(cast(io.BufferedReader, content), "sha256").hexdigest()
