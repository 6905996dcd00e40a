"""Parses JSON of any size in bounded memory, into values that are safe to write again.

The standard decoder parses each value that fits in a window, and only larger ones are taken apart here. The streaming
libraries refuse the NaN, control characters and cut ends that logs have, and build a string of any size whole.
"""

import io
import json
import marshal
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

from trialyard.formats.parsers.spool import Spool, SpooledList

WINDOW = 128 * 1024
MAX_WEIGHT = 16 * 1024 * 1024
"""The most memory for one step or line: 8 million characters, 60,000 objects or 400,000 token ids."""

# Arguments are JSON inside JSON, so a trajectory can be twice this deep, and pydantic reads 200 levels.
_MAX_DEPTH = 64
# Each level of a large value costs a try of the decoder that fails.
_MAX_TRIED_DEPTH = 12
_MAX_DIGITS = 40
# A member of a list or object leaves this fraction of the room to those after it.
_RESERVE = 16
_MIN_ROOM = 64
_SPOOLED_WEIGHT = 2048
_NESTED = "subagent_trajectories"
_MISSING: Any = object()

_CLOSERS = {"[": "]", "{": "}"}
_SPACE = re.compile(r"[ \t\n\r]*+")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_STRING_OR_BRACKET = re.compile(rf"{_STRING.pattern}|[][{{}}]", re.DOTALL)
_CHARACTERS = re.compile(r'(?:[^"\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
# It steps over whole strings, and over collections that hold no string or collection.
_UP_TO_BRACKETS = re.compile(
    r'(?:[^]["{}]++|"(?:[^"\\]++|\\.)*+"|[{[][^]["{}]*+[]}])*+(?P<openers>[{[]*+)(?P<closers>[]}]*+)',
    re.DOTALL,
)
_NUMBERS = re.compile(r"(?:[ \t\n\r]*+-?(?:0|[1-9][0-9]*+)(?:\.[0-9]++)?(?:[eE][-+]?[0-9]++)?,){1,1000}+")
# Escaped backslashes and whole surrogate pairs are matched only to step over them.
_ESCAPE = re.compile(r"\\(?:\\|u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|u((?i:0000|d[89a-f][0-9a-f]{2})))")

# A number that strict JSON cannot hold is kept as its text.
_DECODER = json.JSONDecoder(
    strict=False,
    parse_constant=str,
    parse_int=lambda text: int(text) if len(text) <= _MAX_DIGITS else text,
    parse_float=lambda text: number if math.isfinite(number := float(text)) else text,
)


def weight(text: str) -> int:
    """Estimate the bytes of memory that JSON takes once it is parsed."""
    rest, strings = _STRING.subn("", text)
    return 2 * len(text) + 32 * strings + 256 * rest.count("{") + 64 * rest.count("[") + 24 * rest.count(",")


def loads(text: str, depth: int = 0) -> Any:
    """Parse a short text that lies `depth` levels down in its document. Raises JSONDecodeError."""
    return _DECODER.decode(_sanitize(text, _MAX_DEPTH - depth))


class SpooledArray(SpooledList):
    """A JSON list whose items are on disk."""

    def append(self, item: Any) -> None:
        self.add(marshal.dumps(item))

    def __iter__(self) -> Iterator[Any]:
        return (marshal.loads(data) for _, data in self.entries())


class JsonStream:
    """Reads one value from text that comes in pieces. After a fault, the value is what came before it."""

    def __init__(
        self,
        pieces: Iterator[str],
        on_disk: tuple[str, Spool] | None = None,
        *,
        strict: Callable[[str], Any] | None = None,
        ignored: str | None = None,
    ) -> None:
        """`on_disk` names a list of the root and its subagents that is read as a `SpooledArray`, of any length.

        `strict` parses values in place of the decoder that repairs them, and may raise ValueError. A large list under
        the key `ignored` is stepped over.
        """
        self._pieces = pieces
        self._on_disk = on_disk
        self._strict = strict
        self._ignored = ignored
        self._text, self._at = "", 0
        self._has_more = True
        self._spent = 0
        self.broken = False
        self.shortened = False
        """A string or a collection passed the limit on weight, and its end was left out."""
        self.lost_members = False  # What was shortened includes a collection.

    def read(self, max_weight: int = MAX_WEIGHT) -> Any:
        """Return the value, or None if not even a part of one can be read."""
        value = self._value(0, max_weight, spools=self._on_disk is not None)
        return None if value is _MISSING else value

    def peek(self) -> str:
        """Return the next character that is not white space, or nothing at the end."""
        while True:
            self._fill()
            if (character := self._text[self._at : self._at + 1]) not in (" ", "\t", "\n", "\r"):
                return character
            self._at = _end_of(_SPACE, self._text, self._at)

    def _fill(self) -> None:
        while self._has_more and len(self._text) - self._at < WINDOW:
            piece = next(self._pieces, None)
            self._text, self._at, self._has_more = self._text[self._at :] + (piece or ""), 0, piece is not None

    def _take(self, *wanted: str) -> str:
        if self.broken or (character := self.peek()) not in wanted:
            self.broken = True
            return ""
        self._at += 1
        return character

    def _loads(self, text: str, depth: int) -> Any:
        return self._strict(text) if self._strict else loads(text, depth)

    def _value(self, depth: int, limit: int, *, spools: bool = False) -> Any:
        """`limit` is what `_spent` may reach."""
        opener = self.peek()
        is_tried = opener not in _CLOSERS or (depth < _MAX_TRIED_DEPTH and not spools)
        if is_tried and (value := self._small_value(depth, limit)) is not _MISSING:
            return value
        if not self._take('"', *_CLOSERS):
            return _MISSING
        if opener == '"':
            return self._string(limit)
        if depth >= _MAX_DEPTH and self._strict:
            raise ValueError("is nested too deeply")
        if depth >= _MAX_DEPTH:
            return self._skip(opener, limit)
        self._spent += weight(opener)
        return self._members({} if opener == "{" else [], depth + 1, limit, spools=spools)

    def _small_value(self, depth: int, limit: int) -> Any:
        try:
            value, end = _DECODER.raw_decode(self._text, self._at)
        except (json.JSONDecodeError, RecursionError):
            return _MISSING
        text = self._text[self._at : end]
        self._spent += (cost := weight(text))
        if self._spent > limit and len(text) > _MIN_ROOM:
            self._spent -= cost
            if text[0] in '"[{':
                return _MISSING
        self._at = end
        return self._loads(text, depth) if self._strict or _sanitize(text, _MAX_DEPTH - depth) != text else value

    def _members(self, found: Any, depth: int, limit: int, *, spools: bool = False) -> Any:
        """Fill `found`, which is a dict, a list or `SpooledArray`, up to its closing bracket."""
        closer = "}" if isinstance(found, dict) else "]"
        more = self.peek() != closer or not self._take(closer)
        while more:
            if (room := limit - self._spent) < _MIN_ROOM and not isinstance(found, SpooledArray):
                self.shortened = self.lost_members = True
                self._skip("", self._spent)
                break
            share, key = limit - room // _RESERVE, ""
            if isinstance(found, dict):
                key, item = self._field(depth, share, spools=spools)
            elif isinstance(found, SpooledArray):
                spent = self._spent
                item, self._spent = self._value(depth, spent + MAX_WEIGHT), spent
            elif numbers := _NUMBERS.match(self._text, self._at):
                self._at, self._spent = numbers.end(), self._spent + weight(numbers[0])
                found += self._loads(f"[{numbers[0][:-1]}]", 0)
                self._fill()
                continue
            else:
                item = self._value(depth, share, spools=spools)
            self._spent += 0 if isinstance(found, SpooledArray) else weight(",")
            more = self._take(",", closer) == ","
            # Only what follows a scalar shows that it is whole, and half a number must never be believed.
            if not self.broken or isinstance(item, dict | list | SpooledArray):
                found.update({key: item}) if isinstance(found, dict) else found.append(item)
        return _MISSING if self.broken and not found else found

    def _field(self, depth: int, limit: int, *, spools: bool) -> tuple[str, Any]:
        self.broken |= self.peek() != '"'
        key = "" if self.broken else self._value(depth, limit)
        if not self._take(":"):
            return "", _MISSING
        if key == self._ignored and self.peek() == "[":
            self._skip(self._take("["), self._spent)
            return key, None
        if spools and self._on_disk and key == self._on_disk[0] and self.peek() == "[":
            self._at, self._spent = self._at + 1, self._spent + _SPOOLED_WEIGHT
            return key, self._members(SpooledArray(self._on_disk[1]), depth + 1, limit)
        return key, self._value(depth, limit, spools=spools and key == _NESTED and self.peek() == "[")

    def _string(self, limit: int) -> Any:
        """Read on to the closing quote. What passes the limit is replaced by a mark that says so."""
        kept, room, left_out = [], max(min(limit - self._spent, MAX_WEIGHT) // 2, 0), 0
        while (end := _end_of(_CHARACTERS, self._text, self._at)) > self._at:
            fits = end if end - self._at <= room else _end_of(_CHARACTERS, self._text[: self._at + room], self._at)
            kept.append(self._text[self._at : fits])
            room, left_out = (room - len(kept[-1]) if fits == end else 0), left_out + end - fits
            self._at = end
            self._fill()
        if not self._take('"'):
            return _MISSING
        self.shortened |= left_out > 0
        text = "".join(['"', *kept, f"[... {left_out:,} characters cut ...]" if left_out else "", '"'])
        del kept
        self._spent += 2 * len(text)
        return self._loads(text, 0)

    def _skip(self, opener: str, limit: int) -> Any:
        """Pass the bracket that closes this collection. Return as much of its text as fits in the limit."""
        kept, room, depth = io.StringIO(newline=""), (limit - self._spent) // 2, 1
        kept.write(opener)
        while depth and not self.broken:
            self._fill()
            start, found = self._at, _UP_TO_BRACKETS.match(self._text, self._at)
            assert found is not None
            closed = min(len(found["closers"]), depth + len(found["openers"]))
            depth += len(found["openers"]) - closed
            self._at = found.start("closers") + closed
            text = self._text[start : self._at]
            if not text and self._take('"') and (string := self._string(self._spent + room)) is not _MISSING:
                text = json.dumps(string, ensure_ascii=False)
            self.shortened |= len(text) > room
            room -= kept.write(text[: max(room, 0)])
        self._spent += 2 * kept.tell()
        return _MISSING if self.broken else _ESCAPE.sub(_storable_escape, kept.getvalue())


def _end_of(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def _storable_escape(escape: re.Match[str]) -> str:
    return "\ufffd" if escape[1] else escape[0]


def _sanitize(text: str, max_depth: int) -> str:
    """Replace escapes of unstorable characters, and quote what is nested too deeply."""
    if "\\u" in text:
        text = _ESCAPE.sub(_storable_escape, text)
    if text.count("[") + text.count("{") <= max_depth:
        return text
    pieces, depth, done = [], 0, 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in _CLOSERS:
            depth += 1
            if depth == max_depth + 1:
                pieces.append(text[done : token.start()])
                done = token.start()
        elif token[0] in ("]", "}"):
            depth -= 1
            if depth == max_depth:
                pieces.append(json.dumps(text[done : token.end()], ensure_ascii=False))
                done = token.end()
    if depth <= max_depth:
        pieces.append(text[done:])
    return "".join(pieces)
