"""Reads an untrusted tar, tar.gz or zip, within limits. Its headers can take any time or memory, so it needs a cap."""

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
from functools import lru_cache
from typing import IO, NoReturn, cast

from trialyard.domain.errors import Finding, InvalidError, TooLargeError
from trialyard.domain.values import shorten, storable
from trialyard.formats.archives import zip_reader
from trialyard.formats.archives.tree import CHUNK, Entry, File, Folder, Link, LinkError, Parts
from trialyard.formats.archives.tree_index import Index, IndexedFolder

_LITTER = {"__MACOSX", ".DS_Store", "Thumbs.db", "desktop.ini"}
_MAX_PATH_BYTES = 2048
_MAX_NAME_BYTES = 255
_MAX_DEPTH = 100
_ZIP_ENCRYPTED_FLAG = 0x1
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, gzip.BadGzipFile, zlib.error, struct.error, EOFError)


@dataclasses.dataclass(frozen=True)
class ArchiveLimits:
    unpacked_bytes: int
    files: int


def is_litter(name: str) -> bool:
    """What Finder and Explorer add by themselves."""
    return name in _LITTER or name.startswith("._")


class Receiver(ABC):
    """Takes an archive's entries, one by one."""

    def __init__(self, limits: ArchiveLimits) -> None:
        self.limits = limits
        self._files = 0
        self._bytes = 0

    def count(self, size: int) -> None:
        """Called with the declared size, so an archive past a limit is refused before it is unpacked."""
        self._files += 1
        self._bytes += max(size, 0)
        if self._files > self.limits.files:
            raise TooLargeError(f"The archive is past the limit of {self.limits.files:,} files")
        if self._bytes > self.limits.unpacked_bytes:
            limit = self.limits.unpacked_bytes
            raise TooLargeError(f"Unpacked, the archive is past the limit of {limit:,} bytes")

    @abstractmethod
    def add_file(self, path: str, content: IO[bytes], mode: int) -> None: ...

    @abstractmethod
    def add_hard_link(self, path: str, target: str) -> None: ...

    @abstractmethod
    def add_other(self, path: str, entry: Folder | Link | None) -> None:
        """None is a device or a pipe."""


def read_archive(source: IO[bytes], spool: IO[bytes], limits: ArchiveLimits) -> Folder:
    builder = _Builder(spool, limits)
    unpack(source, builder)
    return builder.finish()


def unpack(source: IO[bytes], receiver: Receiver) -> None:
    source.seek(0)
    magic = source.read(4)
    source.seek(0)
    if not magic:
        raise InvalidError("The upload is empty; send a tar, tar.gz or zip archive as the request body")
    try:
        if magic in (b"PK\x03\x04", b"PK\x05\x06"):
            _read_zip(source, receiver)
        else:
            gzipped = magic.startswith(b"\x1f\x8b")
            _read_tar(cast(IO[bytes], gzip.GzipFile(fileobj=source)) if gzipped else source, receiver)
    except (*_DAMAGE, ValueError, RecursionError, OverflowError) as error:
        raise InvalidError(f"The upload is not a whole tar, tar.gz or zip archive: {error}") from None


def _refuse(path: str, why: str) -> NoReturn:
    finding = Finding(file=shorten(storable(path), 300), message=why)
    raise InvalidError("The archive holds an entry that cannot be accepted", [finding])


class _Builder(Receiver):
    def __init__(self, spool: IO[bytes], limits: ArchiveLimits) -> None:
        super().__init__(limits)
        self._spool = spool
        self._index = Index(spool)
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
            _refuse(path, "devices and pipes cannot be part of a task")
        self._add(path, entry)

    def _add(self, path: str, entry: Entry) -> None:
        parts = split_path(path)
        if not parts or any(map(is_litter, parts)):
            return
        if isinstance(entry, Link) and not (0 < len(entry.target) <= _MAX_PATH_BYTES // 4):
            _refuse(path, "the link's target is empty or too long")
        if isinstance(entry, Link) and storable(entry.target) != entry.target:
            _refuse(path, "the link's target is not valid UTF-8")
        self._has_links |= isinstance(entry, Link)
        if isinstance(entry, Folder):
            self._folder(parts)
        elif not _same(self._index.add(self._folder(parts[:-1]), parts[-1], entry), entry):
            _refuse(path, "the path appears twice, with different content")

    def add_hard_link(self, path: str, target: str) -> None:
        original: Entry | None = None if target.startswith("/") else self._index.root
        for name in (part for part in storable(target).split("/") if part not in ("", ".")):
            original = self._index.get(original, name) if isinstance(original, IndexedFolder) else None
        if not isinstance(original, File):
            _refuse(path, "the hard link's target is not a file in the archive")
        self.count(original.size)
        self._add(path, original)

    def finish(self) -> Folder:
        root = self._index.root
        for parts, entry in root.walk() if self._has_links else ():
            if isinstance(entry, Link):
                try:
                    root.find("/".join(parts))
                except LinkError as error:
                    _refuse("/".join(parts), f"the link to {entry.target} {error} the archive")
        return root

    def _make_folder(self, parts: Parts) -> IndexedFolder:
        if not parts:
            return self._index.root
        folder = self._index.add(self._folder(parts[:-1]), parts[-1], Folder())
        if not isinstance(folder, IndexedFolder):
            _refuse("/".join(parts), "is a link or a file, and is used as a folder")
        if self._index.folders > self.limits.files:
            raise TooLargeError(f"The archive is past the limit of {self.limits.files:,} folders")
        return folder


def _same(one: Entry, other: Entry) -> bool:
    if isinstance(one, File) and isinstance(other, File):
        return one.sha256 == other.sha256
    return one == other


def split_path(path: str) -> Parts:
    parts = tuple(part for part in path.split("/") if part not in ("", "."))
    if path.startswith("/") or ".." in parts or re.match(r"[A-Za-z]:/", path):
        _refuse(path, "the path leaves the archive")
    if storable(path) != path:
        _refuse(path, "the name is not valid UTF-8")
    if (size := len(path.encode())) > _MAX_PATH_BYTES or len(parts) > _MAX_DEPTH:
        _refuse(path, f"the path is past the limit of {_MAX_PATH_BYTES} bytes or {_MAX_DEPTH} folders")
    if size > _MAX_NAME_BYTES and any(len(part.encode()) > _MAX_NAME_BYTES for part in parts):
        _refuse(path, f"a name is past the limit of {_MAX_NAME_BYTES} bytes")
    return parts


class _Reader(io.RawIOBase):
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
        """tarfile asks often, and the file would ask the kernel each time."""
        return self._position

    def seekable(self) -> bool:
        return True


def _read_tar(source: IO[bytes], receiver: Receiver) -> None:
    reader = _Reader(source)
    with tarfile.open(fileobj=cast(IO[bytes], reader), mode="r:", encoding="utf-8") as tar:
        while member := tar.next():
            # tarfile would keep them all.
            tar.members.clear()  # type: ignore[attr-defined]
            if member.islnk():
                receiver.add_hard_link(member.name, member.linkname)
                continue
            receiver.count(member.size)
            if member.isdir():
                receiver.add_other(member.name, Folder())
            elif member.issym():
                receiver.add_other(member.name, Link(member.linkname))
            elif member.isreg() and (content := _content(tar, member, reader)):
                receiver.add_file(member.name, content, member.mode)
            else:
                receiver.add_other(member.name, None)
    # tarfile takes a cut or damaged header for the end, which would drop tasks without a word.
    if reader.last_read != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it ends before its end marker")
    # gzip checks its CRC only at the very end.
    while reader.read(CHUNK):
        pass


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo, reader: _Reader) -> IO[bytes] | None:
    """Most files are small, and tarfile's reader would cost more than reading them."""
    if member.issparse() or not 0 <= member.size <= CHUNK or reader.tell() != member.offset_data:
        return tar.extractfile(member)
    if len(data := reader.read(member.size)) < member.size:
        raise EOFError("it ends in the middle of a file")
    return io.BytesIO(data)


def _read_zip(source: IO[bytes], receiver: Receiver) -> None:
    for member in zip_reader.members(source):
        receiver.count(member.file_size)
        # Windows PowerShell separates folders with backslashes.
        path, mode = member.filename.replace("\\", "/"), member.external_attr >> 16
        if member.flag_bits & _ZIP_ENCRYPTED_FLAG:
            _refuse(path, "the file is encrypted")
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            _refuse(path, "only deflated and stored zip entries can be read")
        with zip_reader.open_member(source, member) as content:
            if path.endswith("/") or stat.S_ISDIR(mode):
                receiver.add_other(path, Folder())
            elif stat.S_ISLNK(mode):
                receiver.add_other(path, Link(content.read(_MAX_PATH_BYTES).decode(errors="surrogateescape")))
            else:
                receiver.add_file(path, content, mode)
