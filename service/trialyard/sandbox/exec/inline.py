"""Moves a few small files with a script that runs anyway. `scripts/place.sh` and `gather.sh` are the other half.

To the engine each upload or download is as much work as a script, and a tenth of a trivial trial.
"""

import io
import re
import tarfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import IO

from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.sandbox.protocol import FileSource, Script, script_text

_VARIABLE = "TRIALYARD_FILES"
# Linux allows a variable 128 KiB.
_MAX_BYTES = 96 * 1024
_MAX_ENTRIES = 40
_PLAIN_PATH = re.compile(r"[\w.+@=,/-]+", re.ASCII)
_GATHERED_PATH = re.compile(rb"/logs/[\w./-]+")
# All that would split a word, match file names or mean something to `printf %b`.
_ESCAPED = re.compile(rb"[^!-~]|[\\*?\[(]")


def listing(tar: IO[bytes]) -> str | None:
    """Encode a tar as three words for each entry: mode, path and content. Returns None if it needs an upload."""
    if tar.seek(0, io.SEEK_END) > _MAX_BYTES:
        return None
    tar.seek(0)
    words: dict[str, str] = {}
    with tarfile.open(fileobj=tar, mode="r:") as entries:
        for entry in entries:
            if not (entry.isdir() or entry.isreg()) or not _PLAIN_PATH.fullmatch(entry.name):
                return None
            content = entries.extractfile(entry)
            escaped = _ESCAPED.sub(lambda found: b"\\x%02x" % found[0][0], content.read()) if content else b""
            words[entry.name] = f"{entry.mode:o} /{entry.name} {'f' if content else 'd'}{escaped.decode()}"
    text = " ".join(words.values())
    return text if len(words) <= _MAX_ENTRIES and len(text) <= _MAX_BYTES else None


def carrying(script: Script, tar: IO[bytes]) -> Script:
    """Give the script a function `place` that unpacks the tar. If that fails, the tar is still to be uploaded."""
    return replace(script, text=script_text("place") + script.text, env={**script.env, _VARIABLE: listing(tar) or ""})


def gathering(script: Script) -> Script:
    return replace(script, text=script_text("gather") + script.text)


class GatheredLogs:
    """A sandbox's /logs as a script reported them. Any other path is still the engine's to copy."""

    def __init__(self, sandbox: FileSource) -> None:
        self._sandbox = sandbox
        self._packed = io.BytesIO()
        self._tar = TarWriter(self._packed)
        self._is_sound = True
        self.is_whole = False

    def take(self, report: bytes) -> bool:
        """Consume a line that `gather.sh` printed. Returns False for any other line."""
        match report.split(b" ", 2):
            case [b"file", path, text]:
                # Whoever is root in the sandbox can write such lines too.
                self._is_sound &= self._packed.tell() < _MAX_BYTES and bool(_GATHERED_PATH.fullmatch(path))
                if self._is_sound:
                    self._tar.data(path[1:].decode(), text.replace(b"\\n", b"\n").replace(b"\\b", b"\\"))
            case [b"gathered"]:
                self.is_whole = self._is_sound
            case _:
                return False
        return True

    @asynccontextmanager
    async def download(self, path: str) -> AsyncIterator[AsyncIterator[bytes] | None]:
        async def chunks() -> AsyncIterator[bytes]:
            yield self._packed.getvalue() + bytes(2 * tarfile.BLOCKSIZE)

        if path == "/logs":
            yield chunks()
        else:
            async with self._sandbox.download(path) as others:
                yield others
