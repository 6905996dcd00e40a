"""Finds the parts of secrets in bytes, in a time that does not depend on how many secrets there are."""

import base64
import html
import json
import re
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache
from urllib.parse import quote, quote_plus

import numpy as np
from numpy.typing import NDArray

MAX_ESCAPE = 48
PADDING = b"\xff"
"""Pads a decoded escape to its original length. UTF-8 never has this byte."""
IGNORED = b"\\'\"\r\n\t\0" + PADDING
"""The bytes that quoting, line wrapping and UTF-16 add to a text, which a search skips."""

_COLOUR = rb"\[[0-9;]{0,32}[A-Za-z]"
_ESCAPE = re.compile(
    rb"%(?:25)?HH|&(?:amp;)?(?:#[0-9]{1,7}|#[xX]H{1,6}|[a-z]{2,8});|\x1bC"
    rb"|\\(?:(?:u001[bB]|x1[bB]|033|[eE])C|u[dD][89abAB]HH\\u[dD]HHH|uHHHH|xHH|[0-3][0-7][0-7]|[nrt])".replace(
        b"H", b"[0-9a-fA-F]"
    ).replace(b"C", _COLOUR)
)
_UNFINISHED = re.compile(rb"[%&\\\x1b][\w#;\[\\]*\Z")

WINDOW = 16
"""This many consecutive bytes of a secret are a match. A shorter secret matches only whole."""
MAX_MATCH = 1024
"""The longest match in bytes of output, where escapes and colour codes may spread a window out."""
_PREFIX = 6
_MIN_LINE = 12
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_IS_SIGNIFICANT = np.array([byte not in IGNORED for byte in range(256)])
_URL_SAFE = bytes.maketrans(b"+/", b"-_")
# Half of one of these would leave invalid JSON or UTF-8 behind.
_CHARACTER = re.compile(rb"\\u[dD][89abAB]\w\w\\u\w{4}|\\u\w{4}|\\[ -~]|[\xc2-\xf4][\x80-\xbf]{1,3}")
_PART_OF_CHARACTER = re.compile(rb"(?:\\[ -~]{0,10}|[\x80-\xff]{1,3})\Z")

_Offsets = NDArray[np.intp]
_Words = NDArray[np.uint64]


def _forms(secret: str) -> Iterator[bytes]:
    """Yield the spellings of a secret to search for: as it is, unescaped, shortened and in base64."""
    raw = secret.encode(errors="surrogateescape")
    texts = [raw, *(line.strip() for line in raw.splitlines() if _MIN_LINE <= len(line.strip()) < WINDOW)]
    for text in texts:
        yield text
        # Its own `%41` or `\n` is unescaped too, unless it was escaped once more.
        for form in {text, quote(text).encode(), quote_plus(text).encode()}:
            yield _plain(form)
    if len(_plain(raw)) < _PREFIX:
        # Too little is left of one that is mostly quotes.
        yield from (text.encode() for text in (json.dumps(secret)[1:-1], quote(raw, safe="")))
    if len(raw) >= WINDOW:
        # As part of a host's name, in the proxy's log.
        yield raw.lower()
        # A shortened value shows its two ends, which can be most of it.
        for length in range(_PREFIX, WINDOW):
            yield from (raw[:length] + b"...", b"..." + raw[-length:])
    # At each alignment, less the characters that also depend on the bytes around it.
    inner = [base64.b64encode(bytes(n) + raw)[(n * 8 + 5) // 6 : (n + len(raw)) * 8 // 6] for n in range(3)]
    for encoded in (*inner, base64.b64encode(raw)[-WINDOW:]):
        yield from (encoded, encoded.translate(_URL_SAFE))


def _words(data: bytes) -> _Words:
    """Return the eight bytes that start at each offset, as integers."""
    return np.ndarray(len(data) + 8, "<u8", data + bytes(WINDOW), strides=(1,))


def _first(words: _Words, length: int) -> _Words:
    first: _Words = words & np.uint64(256 ** min(max(length, 0), 8) - 1)
    return first


def _hashes(words: _Words, at: _Offsets, length: int) -> _Words:
    mixed = _first(words[at], length) * _MULTIPLIER + np.uint64(length)
    hashes: _Words = ((mixed ^ (mixed >> np.uint64(32))) + _first(words[at + 8], length - 8)) * _MULTIPLIER
    return hashes


def _distinct(hashes: _Words) -> _Words:
    hashes.sort()
    return hashes.compress(np.append(True, hashes[1:] != hashes[:-1]))


class SecretIndex:
    """The hashes of every window of some secrets, behind a table that rules out most offsets at once."""

    def __init__(self, secrets: Collection[str]) -> None:
        forms = {form for secret in secrets for form in _forms(secret) if len(form) >= _PREFIX}
        self._beginnings = PADDING.join(form[:-1] for form in forms)
        bits = min(max(len(self._beginnings).bit_length() + 6, 16), 23)
        self._shift = np.uint64(64 - bits)
        self._lengths = np.zeros(2**bits, np.uint16)
        """For the hash of each prefix, a bit for each length of a match that starts with it."""
        hashes = []
        for length in {min(len(form), WINDOW) for form in forms}:
            for data, at in _windows([form for form in forms if min(len(form), WINDOW) == length], length):
                words = _words(data)
                self._lengths[self._slots(words[at])] |= 1 << length - 1
                hashes.append(_hashes(words, at, length))
        self._hashes = _distinct(np.concatenate(hashes))

    def _slots(self, words: _Words) -> _Offsets:
        slots = words * np.uint64((int(_MULTIPLIER) << 8 * (8 - _PREFIX)) % 2**64)
        slots >>= self._shift
        return slots.view(np.intp)

    def find(self, data: bytes) -> Iterator[tuple[_Offsets, int]]:
        """Yield the offsets of the matches, with their length, for each length that has any."""
        words = _words(data)
        lengths = self._lengths.take(self._slots(words[: len(data)]))
        candidates = np.flatnonzero(lengths != 0)
        lengths = lengths[candidates]
        present = int(np.bitwise_or.reduce(lengths))
        for length in (length for length in range(_PREFIX, WINDOW + 1) if present >> length - 1 & 1):
            at = candidates[(lengths >> length - 1 & 1 == 1) & (candidates + length <= len(data))]
            hashes = _hashes(words, at, length)
            # In order, the search stays in the processor's cache.
            order = hashes.argsort()
            at, hashes = at[order], hashes[order]
            if len(at := at[self._hashes.take(self._hashes.searchsorted(hashes), mode="clip") == hashes]):
                yield at, length

    def partial_match(self, data: bytes) -> int:
        """Return how many bytes at the end of `data` could be the beginning of a match."""
        length = 0
        while length < min(WINDOW - 1, len(data)) and data[-length - 1 :] in self._beginnings:
            length += 1
        return length


def _windows(forms: Sequence[bytes], length: int, batch: int = 2**16) -> Iterator[tuple[bytes, _Offsets]]:
    """Yield the joined forms in batches, each with the offsets at which `length` bytes lie within one form."""
    joined, ends = b"".join(forms), np.cumsum([len(form) for form in forms])
    for start in range(0, len(joined), batch):
        at = np.arange(start, min(start + batch, len(joined)))
        yield joined[start : start + batch + length], at[at + length <= ends[ends.searchsorted(at, "right")]] - start


class SecretSearch:
    """One search of a buffer for secrets, both as it is and unescaped.

    A match does not reach back over a line break that lies within its first few bytes. Otherwise the end of nearly
    every line would have to wait for the next one.
    """

    def __init__(self, indexes: Sequence[SecretIndex], data: bytes) -> None:
        self._indexes = indexes
        self._data = data
        self._unescaped = unescape(data)

    def spans(self) -> list[tuple[int, int]]:
        """Return the ranges of bytes to hide, sorted and not overlapping."""
        plain = self._unescaped.translate(None, IGNORED)
        found = [
            (at, at + _PREFIX - 1, at + length) for index in self._indexes for at, length in index.find(self._data)
        ]
        if matches := [match for index in self._indexes for match in index.find(plain)]:
            unescaped = np.frombuffer(self._unescaped, np.uint8)
            offsets = np.flatnonzero(_IS_SIGNIFICANT[unescaped])
            borders = np.append(np.flatnonzero(unescaped != PADDING[0]), len(unescaped))
            for at, length in matches:
                at = np.sort(at)
                ends = borders[borders.searchsorted(offsets[at + length - 1], "right")]
                found.append((offsets[at], offsets[at + _PREFIX - 1], ends))
        if not found:
            return []
        starts, sixths, ends = map(np.concatenate, zip(*found, strict=True))
        near = ends - starts <= MAX_MATCH
        lines = np.append(0, np.flatnonzero(np.frombuffer(self._data, np.uint8) == ord("\n")) + 1)
        starts = np.maximum(starts, lines[lines.searchsorted(sixths, "right") - 1])
        return self._whole_characters(starts[near], ends[near])

    def _whole_characters(self, starts: _Offsets, ends: _Offsets) -> list[tuple[int, int]]:
        size = len(self._data) + 1
        hidden = np.cumsum(np.bincount(starts, minlength=size) - np.bincount(ends, minlength=size)) > 0
        # Each byte gets the number of its character.
        marked = _CHARACTER.sub(lambda match: b"a".ljust(len(match[0]), b"\xc2"), self._data.replace(b"\xc2", b"\xc3"))
        characters = np.cumsum(np.frombuffer(marked + b"a", np.uint8) != 0xC2)
        hidden = (np.bincount(characters[hidden], minlength=size + 1) > 0)[characters]
        edges: list[int] = np.flatnonzero(np.diff(hidden, prepend=False)).tolist()
        return list(zip(edges[::2], edges[1::2], strict=True))

    def final_until(self) -> int:
        """Return the offset before which no further output can change `spans`."""
        data, end = self._data, end_of_whole_escapes(self._data)
        first = max(end - MAX_MATCH, 0)
        counted = np.flatnonzero(_IS_SIGNIFICANT[np.frombuffer(self._unescaped[first:end], np.uint8)])[-WINDOW:] + first
        views = [(data, range(max(len(data) - WINDOW, 0), len(data))), (self._unescaped, counted.tolist())]
        for view, offsets in views:
            tail = bytes(view[offset] for offset in offsets)
            if length := max(index.partial_match(tail) for index in self._indexes):
                start = offsets[-length]
                sixth = offsets[_PREFIX - 1 - length] if length >= _PREFIX else len(data)
                end = min(end, max(start, data.rfind(b"\n", start, sixth) + 1))
        part = _PART_OF_CHARACTER.search(data, max(end - 12, 0), end)
        return part.start() if part else end


def unescape(data: bytes) -> bytes:
    """Undo URL, JSON, HTML, shell and terminal escapes, keeping every offset. Colour codes become ignored bytes."""
    return _ESCAPE.sub(lambda match: _decode_escape(match[0]), data)


def _plain(data: bytes) -> bytes:
    """Return a text without its escapes, quotes and line breaks."""
    return unescape(data).translate(None, IGNORED)


def end_of_whole_escapes(data: bytes) -> int:
    """Return the offset from which further bytes could change what `unescape` gives."""
    partial_match = _UNFINISHED.search(data, max(len(data) - MAX_ESCAPE, 0))
    return partial_match.start() if partial_match else len(data)


@lru_cache(maxsize=8192)
def _decode_escape(escape: bytes) -> bytes:
    if b"[" in escape or len(escape) == 2:
        return b"\\" * len(escape)
    if escape.startswith(b"&"):
        meaning = html.unescape(html.unescape(escape.decode())).encode()
    elif escape.startswith(b"\\u"):
        meaning = json.loads(b'"%b"' % escape).encode(errors="surrogatepass")
    elif escape.startswith((b"%", b"\\x")):
        meaning = bytes([int(escape[-2:], 16)])
    else:
        meaning = bytes([int(escape[1:], 8)])
    return meaning.ljust(len(escape), PADDING)[: len(escape)]
