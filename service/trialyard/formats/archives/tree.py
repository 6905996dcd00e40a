"""The files of an upload, as a tree of names with their bytes in one spool file.

No name from an archive touches a file system here, so none can escape, collide or be too long.
"""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import IO, Any
from weakref import WeakValueDictionary, finalize

Parts = tuple[str, ...]

CHUNK = 256 * 1024
_MAX_LINK_HOPS = 40
_RECENT_FOLDERS = 16
_COLUMNS = "folder, target, start, size, sha256, executable"


@dataclass(frozen=True, slots=True)
class File:
    """A regular file, as a range of bytes in a spool file."""

    spool: IO[bytes]
    offset: int
    size: int
    sha256: str = ""
    executable: bool = False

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
    """A symbolic link."""

    target: str


class LinkError(Exception):
    """A link leaves the folder that it is looked up in, or loops."""


class Folder:
    """A folder of an upload. It is equal only to itself, whatever it holds."""

    __slots__ = ("_entries",)

    def __init__(self, entries: Mapping[str, "Entry"] | None = None) -> None:
        self._entries = dict(entries or {})

    @property
    def entries(self) -> Mapping[str, "Entry"]:
        return self._entries

    def remove(self, name: str) -> None:
        self._entries.pop(name, None)

    def walk(self, prefix: Parts = ()) -> Iterator[tuple[Parts, "Entry"]]:
        """Yield everything below, sorted, each folder before its contents. Links are not followed."""
        for name in sorted(entries := self.entries):
            entry = entries[name]
            yield (*prefix, name), entry
            if isinstance(entry, Folder):
                yield from entry.walk((*prefix, name))

    def find(self, path: str) -> "File | Folder | None":
        """Return what `path` names, following links as the kernel would, or None. Raises LinkError."""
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

    def lookup(self, path: str) -> "File | Folder | None":
        """As `find`, but None for a link that leaves this folder or loops."""
        try:
            return self.find(path)
        except LinkError:
            return None

    def digest(self) -> str:
        """Hash the paths, execute bits and bytes below. Times, owners and archive order play no part."""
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


class IndexedFolder(Folder):
    """A folder of an `TreeIndex`. Two objects for the same one are equal."""

    __slots__ = ("_index", "number")

    def __init__(self, index: "TreeIndex", number: int) -> None:
        self._index = index
        self.number = number

    @property
    def entries(self) -> Mapping[str, Entry]:
        return self._index.entries(self.number)

    def remove(self, name: str) -> None:
        self._index.remove(self.number, name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IndexedFolder) and other.number == self.number

    def __hash__(self) -> int:
        return self.number


class _Entries(dict[str, Entry]):
    """Unlike a plain dict, it can be referred to weakly."""


class TreeIndex:
    """Keeps a tree in a temporary database, to save memory. Add everything before reading any folder's `entries`."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        # The garbage collector closes it, in whichever thread it happens to run.
        self._database = sqlite3.connect("", check_same_thread=False)
        finalize(self, self._database.close)
        self._database.execute("PRAGMA journal_mode = OFF")
        self._database.execute(
            f"CREATE TABLE entries (parent, name TEXT, {_COLUMNS}, PRIMARY KEY (parent, name)) WITHOUT ROWID"
        )
        # A walk holds the folders above it, so a wide one is not read again for each of its children.
        self._held: WeakValueDictionary[int, _Entries] = WeakValueDictionary()
        self.entries = lru_cache(_RECENT_FOLDERS)(self._load)
        self.root = IndexedFolder(self, 0)
        self.folders = 0

    def add(self, parent: IndexedFolder, name: str, entry: Entry) -> Entry:
        """Add an entry unless the name is taken, and return what has the name now. A folder is added empty."""
        values: tuple[object, ...]
        match entry:
            case File():
                values = (None, None, entry.offset, entry.size, entry.sha256, entry.executable)
            case Link():
                values = (None, entry.target, None, None, None, None)
            case Folder():
                values = (self.folders + 1, None, None, None, None, None)
        insert = "INSERT OR IGNORE INTO entries VALUES (?, ?, ?, ?, ?, ?, ?, ?)"
        if self._database.execute(insert, (parent.number, name, *values)).rowcount:
            self.folders += isinstance(entry, Folder)
            return self._entry(*values)
        return self.get(parent, name) or entry

    def get(self, parent: IndexedFolder, name: str) -> Entry | None:
        select = f"SELECT {_COLUMNS} FROM entries WHERE parent = ? AND name = ?"
        row = self._database.execute(select, (parent.number, name)).fetchone()
        return self._entry(*row) if row else None

    def remove(self, parent: int, name: str) -> None:
        if self.entries(parent).pop(name, None):
            self._database.execute("DELETE FROM entries WHERE parent = ? AND name = ?", (parent, name))

    def _load(self, parent: int) -> _Entries:
        if (entries := self._held.get(parent)) is None:
            rows = self._database.execute(f"SELECT name, {_COLUMNS} FROM entries WHERE parent = ?", (parent,))
            entries = self._held[parent] = _Entries((name, self._entry(*values)) for name, *values in rows)
        return entries

    def _entry(self, *values: Any) -> Entry:
        folder, target, start, size, sha256, executable = values
        if folder:
            return IndexedFolder(self, folder)
        return Link(target) if target else File(self._spool, start, size, sha256, bool(executable))
