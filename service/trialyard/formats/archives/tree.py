"""The files of an upload, as a tree of names with their bytes in one spool file.

No name from an archive touches a file system here, so none can escape, collide or be too long.
"""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Union

Parts = tuple[str, ...]

CHUNK = 256 * 1024
_MAX_LINK_HOPS = 40


@dataclass(frozen=True, slots=True)
class File:
    spool: IO[bytes]
    offset: int
    size: int
    sha256: str
    executable: bool

    def chunks(self) -> Iterator[bytes]:
        for done in range(0, self.size, CHUNK):
            self.spool.seek(self.offset + done)
            yield self.spool.read(min(CHUNK, self.size - done))

    def head(self, limit: int) -> bytes:
        self.spool.seek(self.offset)
        return self.spool.read(min(limit, self.size))

    def tail(self, limit: int) -> bytes:
        self.spool.seek(self.offset + max(self.size - limit, 0))
        return self.spool.read(min(limit, self.size))


@dataclass(frozen=True, slots=True)
class Link:
    target: str


class LinkError(Exception):
    """A link leaves the folder that it is looked up in, or loops."""


class Folder:
    """Equal only to itself, whatever it holds."""

    __slots__ = ("_entries",)

    def __init__(self, entries: Mapping[str, "Entry"] | None = None) -> None:
        self._entries = dict(entries or {})

    @property
    def entries(self) -> Mapping[str, "Entry"]:
        return self._entries

    def remove(self, name: str) -> None:
        """Does nothing if there is no such entry."""
        self._entries.pop(name, None)

    def walk(self, prefix: Parts = ()) -> Iterator[tuple[Parts, "Entry"]]:
        """Everything below, sorted, each folder before its contents. Links are not followed."""
        for name in sorted(entries := self.entries):
            entry = entries[name]
            yield (*prefix, name), entry
            if isinstance(entry, Folder):
                yield from entry.walk((*prefix, name))

    def find(self, path: str) -> Union[File, "Folder", None]:
        """What `path` names once links are followed as the kernel would, or None."""
        stack: list[File | Folder | None] = [self]
        pending = path.split("/")[::-1]
        hops = 0
        while pending:
            name, here = pending.pop(), stack[-1]
            if name == "..":
                stack.pop()
                if not stack:
                    raise LinkError("points outside")
            elif name not in ("", "."):
                entry = here.entries.get(name) if isinstance(here, Folder) else None
                if not isinstance(entry, Link):
                    stack.append(entry)
                    continue
                hops += 1
                if entry.target.startswith("/"):
                    raise LinkError("points outside")
                if hops > _MAX_LINK_HOPS:
                    raise LinkError("loops inside")
                pending += entry.target.split("/")[::-1]
        return stack[-1]

    def digest(self) -> str:
        """Of paths, execute bits and bytes. Times, owners and archive order play no part."""
        digest = hashlib.sha256()
        for parts, entry in self.walk():
            match entry:
                case File():
                    content = f"{'x' if entry.executable else 'f'}{entry.sha256}"
                case Link():
                    content = f"l{entry.target}"
                case Folder():
                    content = "d"
            digest.update(f"{'/'.join(parts)}\0{content}\0".encode())
        return "sha256:" + digest.hexdigest()


Entry = File | Link | Folder
