"""Removes secrets from bytes, however they are split into chunks: no 16 characters in a row of one get through."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from trialyard.domain.values import storable

if TYPE_CHECKING:
    from trialyard.domain.redaction.search import SecretIndex

MARK = b"[REDACTED]"
# Replacing every "1" or "true" would wreck logs and JSON files, and hide nothing.
MIN_SECRET_LENGTH = 6
_SHARED_INDEX_BYTES = 16 * 1024
_SLICE_BYTES = 64 * 1024
# More than the longest match, with an escape at each end.
_CONTEXT_BYTES = 1200
_MAX_HIDDEN_BYTES = 1024 * 1024
_HARMLESS_BYTES = 3

# What lies between the quotes that could open or close a JSON string.
_PIECE = re.compile(rb'(?:[^"\\]|\\.?|(?<=[^:,\[{\s])"(?=\s*[^:,\]}\s]))++', re.DOTALL)
_BETWEEN_STRINGS = re.compile(
    rb"(?:[\s:,\[\]{}\d]|true|false|null|(?<=\d)[eE]|[-+.](?=\d|\Z))*+(?:t|tr|tru|f|fa|fal|fals|n|nu|nul)?"
)
_LAST_VALUE = re.compile(rb"[-+.\w]*[\s:,\[\]{}]*")
"""Matches reversed text, to find the JSON value that ends it."""
_OF_JSON = re.compile(rb'[,\[\]{}]|":|\s\s')
_ONLY_PUNCTUATION = re.compile(rb"[^\s\w]{%d,}" % MIN_SECRET_LENGTH)
_AFTER_STRING = re.compile(rb"\s*(?:[:,\]}]|\Z)")
_BEFORE_STRING = (b":", b",", b"[", b"{", b"")
_NINES = bytes.maketrans(b"012345678", b"9" * 9)

_indexes: "WeakValueDictionary[frozenset[str], SecretIndex]" = WeakValueDictionary()


class Redactor:
    """Replaces secrets in whole texts. `RedactedStream` does the same for a text that arrives in chunks."""

    def __init__(self, secrets: Iterable[str] = (), own: Iterable[str] = ()) -> None:
        """Hide both `secrets` and `own`. Redactors with the same large set of `secrets` share one index of it."""
        shared, others = _long_enough(secrets), _long_enough(own)
        groups = [shared, others] if sum(map(len, shared)) > _SHARED_INDEX_BYTES else [shared | others]
        self._groups = [group for group in groups if group]

    @cached_property
    def indexes(self) -> "list[SecretIndex]":
        return [_index(group) for group in self._groups]

    def data(self, data: bytes) -> bytes:
        return RedactedStream(self).end(data) if self._groups and len(data) >= MIN_SECRET_LENGTH else data

    def text(self, text: str) -> str:
        """Return text that is safe to store: redacted, valid UTF-8 and free of NUL."""
        return storable(self.data(storable(text).encode()).decode(errors="replace"))

    def has_whole_secret(self, text: str) -> bool:
        """Return whether a text contains all of some secret, and not just a part such as a URL's host."""
        return any(secret in text for group in self._groups for secret in group)


def _long_enough(secrets: Iterable[str]) -> frozenset[str]:
    stripped = (secret.strip() if len(secret.strip()) >= MIN_SECRET_LENGTH else secret for secret in secrets)
    return frozenset(secret for secret in stripped if len(secret) >= MIN_SECRET_LENGTH)


def _index(secrets: frozenset[str]) -> "SecretIndex":
    # Imported here, so that a command with no secrets does not wait for numpy.
    from trialyard.domain.redaction.search import SecretIndex

    return _indexes.get(secrets) or _indexes.setdefault(secrets, SecretIndex(secrets))


class RedactedStream:
    """Redacts a stream chunk by chunk, with the same result as redacting all of it at once."""

    def __init__(self, redactor: Redactor) -> None:
        self._indexes = redactor.indexes
        self._buffer = b""
        self._done = 0
        """The length of the processed start of the buffer, which is kept because a match may begin in it."""
        self._hidden = bytearray()
        """The current run of matched bytes, which the next chunk may extend."""
        self._before = b""
        """The last bytes before that run."""
        self.changed = False

    def feed(self, data: bytes) -> bytes:
        if not self._indexes:
            return data
        return b"".join(self._process(data[at : at + _SLICE_BYTES]) for at in range(0, len(data), _SLICE_BYTES))

    def end(self, data: bytes = b"", *, cut: bool = False) -> bytes:
        """Return the remaining output. If the input was `cut`, drop an ending that could be the start of a secret."""
        if not self._indexes:
            return data
        ready = self.feed(data[:-_SLICE_BYTES])
        if cut and len(self._buffer) - self._done > _HARMLESS_BYTES:
            self._buffer, self._done = b"", 0
        return ready + self._process(data[-_SLICE_BYTES:], last=True) + self._replacement()

    def _process(self, data: bytes, *, last: bool = False) -> bytes:
        from trialyard.domain.redaction.search import SecretSearch

        buffer, done, parts = self._buffer + data, self._done, list[bytes]()
        search = SecretSearch(self._indexes, buffer)
        final_until = len(buffer) if last else max(search.final_until(), done)
        for start, end in (*search.spans(), (final_until, final_until)):
            if (start := min(start, final_until)) > done:
                parts += self._replacement(), buffer[done:start]
                self._before, done = (self._before + buffer[max(done, start - 64) : start])[-64:], start
            if (end := min(end, final_until)) > done:
                self._hidden += buffer[done:end]
                done = end
            while len(self._hidden) > _MAX_HIDDEN_BYTES:
                parts.append(self._replacement(_MAX_HIDDEN_BYTES))
        drop = max(done - _CONTEXT_BYTES, 0)
        # Not between a backslash and what it escapes.
        drop -= (drop - len(buffer[:drop].rstrip(b"\\"))) % 2
        self._buffer, self._done = buffer[drop:], done - drop
        return b"".join(parts)

    def _replacement(self, limit: int | None = None) -> bytes:
        hidden = bytes(self._hidden[:limit])
        del self._hidden[:limit]
        replacement = _replace(hidden, self._before) if hidden else b""
        self._before = (self._before + hidden[-64:])[-64:]
        self.changed |= replacement != hidden
        return replacement


def _replace(hidden: bytes, before: bytes) -> bytes:
    """Return what replaces matched bytes: the mark, except that JSON keeps its punctuation and its digits become 9."""
    # The run may begin in the middle of a number, or of `true`.
    length = found.end() if (found := _LAST_VALUE.match(before[::-1])) else 0
    lead = before[len(before) - length :]
    if b'"' in hidden and not _PIECE.fullmatch(hidden):
        return _PIECE.sub(lambda piece: _replace_piece(piece, lead), hidden)
    is_json = _BETWEEN_STRINGS.fullmatch(lead + hidden) and _OF_JSON.search(before[-length - 1 :] + hidden)
    return hidden.translate(_NINES) if is_json and not _ONLY_PUNCTUATION.fullmatch(hidden) else MARK


def _replace_piece(match: re.Match[bytes], lead: bytes) -> bytes:
    piece, is_first, is_last = match[0], match.start() == 0, match.end() == len(match.string)
    is_json = (
        (is_first or _AFTER_STRING.match(piece))
        and (is_last or piece.rstrip()[-1:] in _BEFORE_STRING)
        and _BETWEEN_STRINGS.fullmatch(lead * is_first + piece)
    )
    return piece.translate(_NINES) if is_json else MARK
