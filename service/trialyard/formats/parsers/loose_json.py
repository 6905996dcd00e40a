"""Reads JSON that may be cut, mixed with other output, huge or hostile. A field of the wrong type counts as absent."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import chain, dropwhile, groupby
from operator import itemgetter
from typing import IO, Any

from trialyard.domain.text import decode_chunks
from trialyard.domain.values import plural, shorten, storable
from trialyard.formats.archives.tree import File
from trialyard.formats.parsers.json_stream import MAX_WEIGHT, WINDOW, JsonStream, loads
from trialyard.formats.parsers.spool import Spool

Object = dict[str, Any]
Content = bytes | File

_PIECE = WINDOW // 2
# Far above any real run, and low enough that sums stay exact in a bigint and finite in a float.
MAX_COUNT = 10**15
MAX_COST = 1e12
_YEARS = range(1971, 2200)
# Pictures come as base64, which is of no use as text and stays in the agent's own log.
_MEDIA = {"image": "[image]", "input_image": "[image]", "image_url": "[image]", "document": "[document]"}


class JsonLines:
    """The JSON objects with a `type` in a log. Each pass reads the log again, and holds one line at a time."""

    def __init__(self, path: str, content: Content, checkpoint: Callable[[], object]) -> None:
        self._path = path
        self._content = content
        self._checkpoint = checkpoint
        self.notes: list[str] = []  # Set at the end of a pass.

    def __iter__(self) -> Iterator[Object]:
        skipped, shortened = 0, False
        for line in _lines(decoded(self._content, self._checkpoint)):
            # What went to stderr without a newline lands in front of the next record.
            if isinstance(line, str):
                record = parse(line[start:]) if (start := line.find("{")) >= 0 else None
            else:
                stream = JsonStream(_from_brace(line))
                record = _whole_value(stream)
                shortened |= stream.shortened
            if isinstance(record, dict) and "type" in record:
                yield record
            elif not isinstance(line, str) or line.strip():
                skipped += 1
        note = f"Skipped {plural(skipped, 'line')} of {_name(self._path)}: cut off or not JSON."
        self.notes = [note] * bool(skipped) + [_shortened(self._path)] * shortened


@dataclass(frozen=True)
class Document:
    """The JSON object in a file, and whether all of it could be read."""

    path: str
    root: Object
    whole: bool
    shortened: bool

    @property
    def notes(self) -> list[str]:
        cut = [] if self.whole else [f"Skipped the end of {_name(self.path)}: cut off or not JSON."]
        return cut + [_shortened(self.path)] * self.shortened


def read_document(
    path: str, content: Content, on_disk: tuple[str, Spool] | None = None, max_weight: int = 2 * MAX_WEIGHT
) -> Document:
    """Read one object, or as much of it as comes before the first fault. `on_disk` is as for `JsonStream`."""
    pieces = decoded(content, on_disk[1].checkpoint) if on_disk else decoded(content)
    stream = JsonStream(_from_brace(pieces), on_disk)
    root = stream.read(max_weight)
    return Document(path, root or {}, not stream.broken, stream.shortened)


def parse(text: str) -> Any:
    """Parse a text, or return None if it is not JSON or is too large to hold."""
    if len(text) > WINDOW:
        stream = JsonStream(text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        value = _whole_value(stream)
        return None if stream.shortened else value
    try:
        return loads(text)
    except json.JSONDecodeError:
        return None


def spooled(chunks: Iterable[bytes], spool: IO[bytes]) -> File:
    """Append the chunks to `spool`, and return them as a file. They may be read from the same spool."""
    end = start = spool.seek(0, io.SEEK_END)
    for chunk in chunks:
        spool.seek(end)
        end += spool.write(chunk)
    return File(spool, start, end - start)


def pieces_of(content: Content) -> Iterator[bytes]:
    chunks = [content] if isinstance(content, bytes) else content.chunks()
    return (chunk[start : start + _PIECE] for chunk in chunks for start in range(0, len(chunk), _PIECE))


def decoded(content: Content, checkpoint: Callable[[], object] = lambda: None) -> Iterator[str]:
    """Yield the text in pieces, whatever the bytes are."""
    for piece in decode_chunks(pieces_of(content), "replace"):
        checkpoint()
        yield piece.replace("\0", "\ufffd")


def _whole_value(stream: JsonStream) -> Any:
    value = stream.read()
    return None if stream.broken or stream.peek() else value


def _from_brace(pieces: Iterable[str]) -> Iterator[str]:
    rest = dropwhile(lambda piece: "{" not in piece, pieces)
    first = next(rest, "")
    return chain([first[first.find("{") :]], rest)


def _lines(text: Iterable[str]) -> Iterator[str | Iterator[str]]:
    """Yield each short line as a string, and each long one as its pieces."""
    for _, group in groupby(_numbered(text), itemgetter(0)):
        line, pieces = "", map(itemgetter(1), group)
        while len(line) <= WINDOW and (piece := next(pieces, "")):
            line += piece
        yield line if len(line) <= WINDOW else chain([line], pieces)


def _numbered(text: Iterable[str]) -> Iterator[tuple[int, str]]:
    first = 0
    for chunk in text:
        pieces = chunk.replace("\r", "\n").split("\n")
        yield from filter(itemgetter(1), enumerate(pieces, first))
        first += len(pieces) - 1


def _shortened(path: str) -> str:
    return f"Shortened values of {_name(path)} that are too large to hold. The file itself has them whole."


def _name(path: str) -> str:
    return storable(shorten(path, 200))


def table(value: Any, *keys: str) -> Object:
    """Return the object at the end of a path of keys, or an empty one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def tables(value: Any) -> list[Object]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def string(value: Any) -> str:
    return value if isinstance(value, str) else ""


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of parsed JSON with `change` applied to each string but the keys."""
    if isinstance(value, dict):
        return {key: map_strings(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def count(value: Any) -> int | None:
    value = _unquoted(value)
    return int(value) if type(value) in (int, float) and 0 <= value <= MAX_COUNT and value == int(value) else None


def money(value: Any) -> float | None:
    """Return a cost, or None for the 0 that agents write for a model whose price they do not know."""
    value = _unquoted(value)
    return float(value) if type(value) in (int, float) and 0 < value <= MAX_COST else None


def check_timestamp(text: str) -> str:
    datetime.fromisoformat(text.replace("Z", "+00:00"))
    return text


def as_timestamp(value: Any) -> str | None:
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, str):
            return check_timestamp(value)
        if type(value) in (int, float) and value > 0:
            return datetime.fromtimestamp(value, UTC).isoformat()
    return None


def as_datetime(value: Any) -> datetime | None:
    """Return a timestamp as a datetime. One with no zone is taken as UTC, as it is in a container."""
    if not (text := as_timestamp(value)):
        return None
    time = datetime.fromisoformat(text.replace("Z", "+00:00"))
    return time.replace(tzinfo=time.tzinfo or UTC) if time.year in _YEARS else None


def as_text(content: Any) -> str:
    """Return a message's content as text, whether it is a string or blocks. An unknown block is kept as JSON."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "\n".join(filter(None, map(as_text, content)))
    block = table(content)
    if isinstance(text := block.get("text"), str):
        return text
    return _MEDIA.get(string(block.get("type"))) or json.dumps(content, ensure_ascii=False)


def as_arguments(value: Any) -> Object:
    """Return a tool call's arguments as the object that ATIF wants. Models give JSON in a string, or free text."""
    parsed = parse(value) if isinstance(value, str) else value
    if isinstance(parsed, dict):
        return parsed
    return {} if value is None or value == "" else {"input": value}


def _unquoted(value: Any) -> Any:
    # Some gateways send numbers as strings.
    return parse(value) if isinstance(value, str) else value
