"""Reads a tar stream in flat memory."""

import hashlib
import io
import tarfile
from collections.abc import Iterator
from typing import IO, cast

from trialyard.formats.archives.tree import CHUNK


def members(stream: IO[bytes]) -> Iterator[tuple[tarfile.TarInfo, IO[bytes] | None]]:
    """Each entry, with its content if it is a regular file. That can be read only until the next entry."""
    with tarfile.open(fileobj=stream, mode="r|", bufsize=CHUNK, encoding="utf-8") as tar:
        while member := tar.next():
            # tarfile keeps every header that it has read.
            tar.members.clear()  # type: ignore[attr-defined]
            yield member, tar.extractfile(member) if member.isreg() else None


def digest(content: IO[bytes]) -> str:
    """Return the SHA-256 of what is left of a file or an entry."""
    return hashlib.file_digest(cast(io.BufferedReader, content), "sha256").hexdigest()
