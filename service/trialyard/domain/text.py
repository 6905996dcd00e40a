"""Turns bytes into text, for files as editors and shells really save them."""

import codecs
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain

from trialyard.domain.errors import broken_file
from trialyard.domain.values import storable


class UndecodableError(ValueError):
    """The bytes are not text. `line` is the first line that cannot be decoded."""

    def __init__(self, line: int) -> None:
        super().__init__("not valid UTF-8; save the file as UTF-8")
        self.line = line


def _encoding(start: bytes) -> str:
    """Return UTF-8, or what a byte order mark names, such as the UTF-16 that Windows PowerShell writes."""
    # Given a fourth byte, it would take a log that starts with NULs for UTF-16 or UTF-32.
    return json.detect_encoding(start[:3])


def decode(data: bytes) -> str:
    """Return a file's text, with LF line ends. Raises UndecodableError."""
    try:
        text = data.decode(_encoding(data))
    except UnicodeDecodeError as error:
        raise UndecodableError(data.count(b"\n", 0, error.start) + 1) from None
    return with_lf(text)


def decode_file(file: str, data: bytes) -> str:
    """As `decode`, but raises an InvalidError that names the file and the line."""
    try:
        return decode(data)
    except UndecodableError as error:
        raise broken_file(file, str(error), error.line) from None


def decode_loosely(data: bytes) -> str:
    """Return storable text for bytes that may be cut off, or not text at all. Line ends stay as they are."""
    return storable(data.decode(_encoding(data), "replace"))


def decode_chunks(chunks: Iterable[bytes], errors: str = "strict") -> Iterator[str]:
    """Decode a file that is too large to hold. `errors` is as for `bytes.decode`."""
    rest = iter(chunks)
    first = next(rest, b"")
    return codecs.iterdecode(chain([first], rest), _encoding(first), errors)


def with_lf(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def whitespace_hint(text: str, *, is_yaml: bool = False) -> str:
    """Return a hint to append to a syntax error, if the text has white space that looks right and is not."""
    if (found := re.search(r"(?:^[ \t]*|[=:] ?)\xa0" + r"|^ *\t" * is_yaml, text, re.MULTILINE)) is None:
        return ""
    line, what = text.count("\n", 0, found.start()) + 1, "a tab" if found[0][-1] == "\t" else "a no-break space"
    return f"; line {line} has {what} where a plain space may be needed"


def has_crlf(script_start: bytes) -> bool:
    """Whether the first line ends in CRLF. Further down, a Unix script may hold CRLF as data."""
    return script_start.partition(b"\n")[0].endswith(b"\r")


def is_script(name: str, start: bytes) -> bool:
    return name.endswith(".sh") or decode_loosely(start).startswith("#!")


def normalize_script(script: bytes) -> bytes:
    """Return a script that was saved on Windows as Linux needs it: UTF-8 with no BOM, and LF line ends."""
    encoding = _encoding(script)
    # A script may carry binary data, which only UTF-8 can pass through unchanged.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    script = script.decode(encoding, errors).encode(errors=errors)
    return script.replace(b"\r\n", b"\n") if has_crlf(script) else script
