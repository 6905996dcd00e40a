"""Writes tar entries that by default depend on nothing but their content: root-owned, all with one time."""

import tarfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import IO

_LARGEST = 8**11
_PLAIN = tarfile.TarInfo().tobuf(tarfile.PAX_FORMAT)
_OWNER, _REST = _PLAIN[108:124], _PLAIN[156:]
# A checksum counts its own eight bytes as spaces.
_SUM_OF_REST = sum(b" " * 8 + _REST)


class TarWriter:
    """Writes a tar. Unlike `tarfile`, it takes content as chunks and lets the caller note offsets."""

    def __init__(
        self, target: IO[bytes], mtime: float = 0, existing: Mapping[str, tarfile.TarInfo] | None = None
    ) -> None:
        """`existing` has, by path, the files that the tar will be unpacked over. They keep their owners and modes."""
        self._target = target
        self._mtime = int(mtime)
        self._existing = existing or {}

    def folder(self, path: str, mode: int = 0o755) -> None:
        if not (path in self._existing and self._existing[path].isdir()):
            self._header(path, tarfile.DIRTYPE, mode)

    def link(self, path: str, target: str) -> None:
        self._header(path, tarfile.SYMTYPE, 0o777, link=target)

    def copy(self, member: tarfile.TarInfo, path: str, chunks: Iterable[bytes] = (), link: str = "") -> None:
        """Add an entry of another tar, with its owner, time and mode, less the bits that raise a program's rights."""
        header, kept_bits = tarfile.TarInfo(path), 0o3777 if member.isdir() else 0o777
        header.type = tarfile.REGTYPE if member.isreg() else member.type
        header.size, header.linkname, header.mode = member.size * member.isreg(), link, member.mode & kept_bits
        header.uid, header.gid, header.mtime = member.uid, member.gid, member.mtime
        self._target.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
        self._content(header.size, chunks)

    def file(
        self, path: str, size: int, chunks: Iterable[bytes], *, executable: bool = False, mode: int = 0o644
    ) -> None:
        if (old := self._existing.get(path)) and old.isreg():
            new = tarfile.TarInfo()
            new.uid, new.gid, new.size, new.mtime = old.uid, old.gid, size, self._mtime
            new.mode = old.mode | ((old.mode & 0o444) >> 2 if executable else 0)
            self.copy(new, path, chunks)
            return
        self._header(path, tarfile.REGTYPE, 0o755 if executable else mode, size)
        self._content(size, chunks)

    @contextmanager
    def writing(self, path: str, size: int) -> Iterator[None]:
        """Add a file whose content the caller writes to the target inside the `with` block."""
        self._header(path, tarfile.REGTYPE, 0o644, size)
        yield
        self._content(size, ())

    def _content(self, size: int, chunks: Iterable[bytes]) -> None:
        self._target.writelines(chunks)
        self._target.write(bytes(-size % tarfile.BLOCKSIZE))

    def data(self, path: str, data: bytes, *, executable: bool = False) -> None:
        self.file(path, len(data), [data], executable=executable)

    def end(self) -> None:
        self._target.write(bytes(2 * tarfile.BLOCKSIZE))

    def _header(self, path: str, kind: bytes, mode: int, size: int = 0, link: str = "") -> None:
        fits_ustar = len(path) <= 100 and path.isascii() and size < _LARGEST and 0 <= self._mtime < _LARGEST
        if kind == tarfile.REGTYPE and fits_ustar:
            # The same bytes as below, in a tenth of the time.
            start = b"%b%07o\0%b%011o\0%011o\0" % (path.encode().ljust(100, b"\0"), mode, _OWNER, size, self._mtime)
            self._target.write(b"%b%06o\0 %b" % (start, sum(start) + _SUM_OF_REST, _REST))
            return
        header = tarfile.TarInfo(path)
        header.type, header.mode, header.size, header.linkname, header.mtime = kind, mode, size, link, self._mtime
        self._target.write(header.tobuf(tarfile.PAX_FORMAT, "utf-8"))
