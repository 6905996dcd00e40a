"""An upload's folders, kept in a temporary database so that memory holds only those in use."""

import sqlite3
from collections.abc import Mapping
from functools import lru_cache
from typing import IO, Any
from weakref import WeakValueDictionary, finalize

from trialyard.formats.archives.tree import Entry, File, Folder, Link

_RECENT_FOLDERS = 16
_COLUMNS = "folder, target, start, size, sha256, executable"


class IndexedFolder(Folder):
    """A folder of an `Index`. Two objects for the same one are equal."""

    __slots__ = ("_index", "number")

    def __init__(self, index: "Index", number: int) -> None:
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


class Index:
    """Everything is added before the `entries` of any folder are read."""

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
        """Returns what then has the name, which is an earlier entry if there was one. A folder is added empty."""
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
