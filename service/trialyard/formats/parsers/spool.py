"""Collections that grow with a log: lists that are kept in a temporary file, and a compact index of ids."""

import hashlib
import heapq
import io
import marshal
import tempfile
import weakref
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from operator import itemgetter

from trialyard.domain.attempts.record import MAX_LOG_BYTES

# A log is spooled once as it is parsed and once as steps, which can be longer than what they are made of.
_MAX_BYTES = 8 * MAX_LOG_BYTES
_PENDING_BYTES = 4 * 1024 * 1024
_PAGE_BYTES = 32 * 1024
_ENTRY_BYTES = 128
_LENGTH_BYTES = 4
_DIGEST_BYTES, _NUMBER_BYTES = 11, 5
_BUCKETS = 16_384

_Entry = tuple[int, bytes]


class SpoolFullError(Exception):
    """Reading a log would take more room on disk than any real one does."""


class Spool:
    """One temporary file for many lists. It is removed when the last of them is dropped."""

    def __init__(self, checkpoint: Callable[[], object] = lambda: None) -> None:
        """`checkpoint` is called often while the lists are used, and may raise to end the work."""
        self.checkpoint = checkpoint
        self._file = tempfile.SpooledTemporaryFile(_PENDING_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._pending: defaultdict[int, list[_Entry]] = defaultdict(list)
        self._pending_bytes = 0
        self._runs: list[list[array[int]]] = []
        """For each list its sorted runs, and for each run the offsets of its pages."""
        self._last_positions: list[int] = []

    def new_list(self) -> int:
        self._runs.append([])
        self._last_positions.append(0)
        return len(self._runs) - 1

    def add(self, number: int, data: bytes, position: int = 0) -> None:
        self._pending[number].append((position, data))
        self._pending_bytes += len(data) + _ENTRY_BYTES
        if self._pending_bytes > _PENDING_BYTES:
            self._flush()

    def entries(self, number: int) -> Iterator[_Entry]:
        """Yield a list's entries by position. Those at one position come in the order in which they were added."""
        self._flush()
        return heapq.merge(*map(self._read, self._runs[number]), key=itemgetter(0))

    def _flush(self) -> None:
        self.checkpoint()
        for number, entries in self._pending.items():
            entries.sort(key=itemgetter(0))
            runs = self._runs[number]
            if not runs or entries[0][0] < self._last_positions[number]:
                runs.append(array("q"))
            self._last_positions[number] = entries[-1][0]
            start = size = 0
            for end, (_, data) in enumerate(entries, 1):
                size += len(data) + _ENTRY_BYTES
                if size > _PAGE_BYTES or end == len(entries):
                    runs[-1].append(self._write(entries[start:end]))
                    start, size = end, 0
        self._pending.clear()
        self._pending_bytes = 0

    def _write(self, page: list[_Entry]) -> int:
        if (offset := self._file.seek(0, io.SEEK_END)) > _MAX_BYTES:
            raise SpoolFullError
        data = marshal.dumps(page)
        self._file.write(len(data).to_bytes(_LENGTH_BYTES) + data)
        return offset

    def _read(self, run: "array[int]") -> Iterator[_Entry]:
        for offset in run:
            self.checkpoint()
            self._file.seek(offset)
            yield from marshal.loads(self._file.read(int.from_bytes(self._file.read(_LENGTH_BYTES))))


class SpooledList:
    """A list of byte strings in a spool."""

    def __init__(self, spool: Spool) -> None:
        self._spool = spool
        self._number = spool.new_list()
        self._length = 0

    def add(self, data: bytes, position: int = 0) -> None:
        self._spool.add(self._number, data, position)
        self._length += 1

    def entries(self) -> Iterator[_Entry]:
        return self._spool.entries(self._number)

    def __len__(self) -> int:
        return self._length


class IdIndex:
    """A map from ids to numbers that takes 16 bytes for each, where a dict would take more than the id's log line."""

    def __init__(self) -> None:
        self._buckets: defaultdict[int, bytearray] = defaultdict(bytearray)

    def get(self, *key: str | int) -> int | None:
        bucket, _, at = self._find(key)
        return None if at < 0 else int.from_bytes(bucket[at + _DIGEST_BYTES : at + _DIGEST_BYTES + _NUMBER_BYTES])

    def has(self, *key: str | int) -> bool:
        return self._find(key)[2] >= 0

    def put(self, *key: str | int, number: int = 0) -> bool:
        """Store the number, and return whether the key is new."""
        bucket, digest, at = self._find(key)
        start, entry = len(bucket) if at < 0 else at, digest + number.to_bytes(_NUMBER_BYTES)
        bucket[start : start + len(entry)] = entry
        return at < 0

    def remove(self, *key: str | int) -> None:
        bucket, _, at = self._find(key)
        if at >= 0:
            del bucket[at : at + _DIGEST_BYTES + _NUMBER_BYTES]

    def _find(self, key: tuple[str | int, ...]) -> tuple[bytearray, bytes, int]:
        digest = hashlib.blake2s(repr(key).encode(), digest_size=_DIGEST_BYTES).digest()
        bucket = self._buckets[hash(key) % _BUCKETS]
        return bucket, digest, bucket.find(digest)
