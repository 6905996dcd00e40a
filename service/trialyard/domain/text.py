"""Text files as editors really save them."""

import codecs

from trialyard.domain.values import storable


class UndecodableError(ValueError):
    def __init__(self, line: int) -> None:
        super().__init__("not valid UTF-8; save the file as UTF-8")
        self.line = line


def decode(data: bytes) -> str:
    """UTF-8, with or without a BOM, or the UTF-16 that Windows PowerShell writes. Line ends become LF."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise UndecodableError(data.count(b"\n", 0, error.start) + 1) from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def decode_loosely(data: bytes) -> str:
    """For what may be cut, or not text at all."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return storable(data.decode("utf-16" if utf16 else "utf-8-sig", "replace"))


def has_crlf(script_start: bytes) -> bool:
    """Judged by the first line, because a Unix script may hold CRLF as data further down."""
    return script_start.partition(b"\n")[0].endswith(b"\r")


def is_script(name: str, start: bytes) -> bool:
    return name.endswith(".sh") or start.removeprefix(codecs.BOM_UTF8).startswith(b"#!")


def mend_script(script: bytes) -> bytes:
    """A BOM hides the shebang from the kernel, and bash takes CR for part of a command."""
    if script.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        script = script.decode("utf-16", errors="replace").encode()
    script = script.removeprefix(codecs.BOM_UTF8)
    return script.replace(b"\r\n", b"\n") if has_crlf(script) else script
