"""A version as the Gateway protocol carries it: a tar.gz with no links, and a hash of its files."""

import base64
import gzip
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, cast

from pydantic import JsonValue

from trialyard.domain.errors import InvalidError, TooLargeError
from trialyard.formats.archives.reader import digest, refuse_entry, tar_members
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.archives.tree import CHUNK, File, Folder, Link, LinkError

# Links to folders that hold links to folders can double a tree at every level.
_MAX_COPIED_ENTRIES = 100_000
_MAX_COPIED_BYTES = 4 * 1024**3
_GZIP_LEVEL = 6


@dataclass(frozen=True)
class GatewayArchive:
    """The hashes and size of a version that was packed for the Gateway protocol."""

    content_hash: str
    sha256: str  # Of the tar.gz, in base64.
    size: int
    manifest: list[dict[str, JsonValue]] = field(default_factory=list)


def content_hash(root: Folder) -> str:
    """Hash every file. The SDK leaves dot files out, which would give two different versions one hash."""
    hashed = hashlib.sha256()
    for path, entry in _flatten(root):
        if isinstance(entry, File):
            hashed.update(f"file:{path}".encode())
            for chunk in entry.chunks():
                hashed.update(chunk)
    return hashed.hexdigest()


def write_archive(root: Folder, target: IO[bytes]) -> GatewayArchive:
    """Pack the tree into `target`, which is empty and can be read back. The same tree gives the same bytes."""
    # First, because it refuses what is too large without compressing it.
    hashed = content_hash(root)
    with gzip.GzipFile("", "wb", _GZIP_LEVEL, target, mtime=0) as packed:
        tar = TarWriter(cast(IO[bytes], packed))
        for path, entry in _flatten(root):
            if isinstance(entry, File):
                tar.file(path, entry.size, entry.chunks(), executable=entry.executable)
            else:
                tar.folder(path)
        tar.end()
    size = target.tell()
    return GatewayArchive(hashed, checksum(target), size)


def manifest(root: Folder) -> list[dict[str, JsonValue]]:
    return [
        {"path": path, "isDirectory": False, "size": entry.size, "sha256": entry.sha256}
        for path, entry in _flatten(root)
        if isinstance(entry, File)
    ]


def check_upload(root: Folder, archive: IO[bytes], claimed_hash: str) -> None:
    """Refuse an archive that has links or the wrong hash. `root` is what `read_archive` made of it."""
    archive.seek(0)
    if archive.read(2) != b"\x1f\x8b":
        raise InvalidError("The upload must be a tar.gz")
    archive.seek(0)
    # From the archive, because the tree lacks the likes of Thumbs.db, which the SDK hashes.
    as_packed = hashlib.sha256()
    for member, content in tar_members(cast(IO[bytes], gzip.GzipFile(fileobj=archive, mode="rb"))):
        if member.issym() or member.islnk():
            refuse_entry(member.name, "is a link, which no Gateway client would pull")
        if content:
            as_packed.update(f"file:{member.name}".encode())
            while chunk := content.read(CHUNK):
                as_packed.update(chunk)
    if claimed_hash != as_packed.hexdigest() and claimed_hash != (actual := content_hash(root)):
        raise InvalidError(f"The upload's files have the hash {actual}, and contentHash was {claimed_hash}")


def checksum(content: IO[bytes]) -> str:
    """Return the SHA-256 in base64, and leave `content` at its start."""
    content.seek(0)
    hashed = bytes.fromhex(digest(content))
    content.seek(0)
    return base64.b64encode(hashed).decode()


def _flatten(root: Folder) -> Iterator[tuple[str, File | Folder]]:
    """Yield files and empty folders by path. A link becomes a copy, unless it leads nowhere or to a folder above."""
    copied_entries = copied_bytes = 0

    def visit(folder: Folder, prefix: str, above: set[Folder], copying: bool) -> Iterator[tuple[str, File | Folder]]:
        nonlocal copied_entries, copied_bytes
        inside, entries = {}, folder.entries
        for name, held in entries.items():
            path, is_copy = prefix + name, copying or isinstance(held, Link)
            entry = _follow(root, path) if isinstance(held, Link) else held
            copied_entries += is_copy
            copied_bytes += entry.size if is_copy and isinstance(entry, File) else 0
            if copied_entries > _MAX_COPIED_ENTRIES or copied_bytes > _MAX_COPIED_BYTES:
                raise TooLargeError(
                    f"A Gateway archive holds no links, and copies of this version's would be past the limit of "
                    f"{_MAX_COPIED_ENTRIES:,} files or {_MAX_COPIED_BYTES:,} bytes"
                )
            if entry is not None and entry not in above:
                inside[path + "/" * (isinstance(entry, Folder) and bool(entry.entries))] = entry, is_copy
        # With its slash, a folder sorts where the whole paths of its files do.
        for path, (entry, is_copy) in sorted(inside.items()):
            if isinstance(entry, Folder) and path.endswith("/"):
                yield from visit(entry, path, above | {entry}, is_copy)
            else:
                yield path, entry

    return visit(root, "", {root}, False)


def _follow(root: Folder, path: str) -> File | Folder | None:
    try:
        return root.find(path)
    except LinkError as error:
        raise InvalidError(f"A Gateway archive holds no links, and {path} {error} the version") from None
