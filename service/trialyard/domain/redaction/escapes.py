"""Undoes the escapes of URLs, JSON, HTML, shells and terminals, and leaves every byte at its offset."""

import html
import json
import re
from functools import lru_cache

MAX_ESCAPE = 48
PADDING = b"\xff"
"""Fills the rest of an escape's place, after the bytes that it stands for. UTF-8 never has this byte."""
IGNORED = b"\\'\"\r\n\t\0" + PADDING
"""What quoting, line wrapping and UTF-16 add to a text."""

_COLOUR = rb"\[[0-9;]{0,32}[A-Za-z]"
_ESCAPE = re.compile(
    rb"%(?:25)?HH|&(?:amp;)?(?:#[0-9]{1,7}|#[xX]H{1,6}|[a-z]{2,8});|\x1bC"
    rb"|\\(?:(?:u001[bB]|x1[bB]|033|[eE])C|u[dD][89abAB]HH\\u[dD]HHH|uHHHH|xHH|[0-3][0-7][0-7]|[nrt])".replace(
        b"H", b"[0-9a-fA-F]"
    ).replace(b"C", _COLOUR)
)
_UNFINISHED = re.compile(rb"[%&\\\x1b][\w#;\[\\]*\Z")


def unescape(data: bytes) -> bytes:
    """The same number of bytes. A colour code becomes ignored ones."""
    return _ESCAPE.sub(lambda match: _in_place(match[0]), data)


def plain(data: bytes) -> bytes:
    """What is left of a text once it is unescaped, unquoted and unwrapped."""
    return unescape(data).translate(None, IGNORED)


def end_of_whole_escapes(data: bytes) -> int:
    """The offset from which further bytes could change what `unescape` gives."""
    unfinished = _UNFINISHED.search(data, max(len(data) - MAX_ESCAPE, 0))
    return unfinished.start() if unfinished else len(data)


@lru_cache(maxsize=8192)
def _in_place(escape: bytes) -> bytes:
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
