"""A backup's file: a zip of tables, blobs and the home's files, with a manifest that has the checksum of each.

It holds no SQL. Every later release must be able to read what this writes.
"""

import hashlib
import json
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO
from uuid import UUID

from pydantic import AwareDatetime, Field, ValidationError

from trialyard.domain.errors import ConflictError, InvalidError, SetupError
from trialyard.domain.values import Value, shorten

FORMAT = 1
TABLES, BLOBS, HOME = "tables/", "blobs/", "home/"
_MANIFEST = "trialyard-backup.json"
_MAX_MANIFEST_BYTES = 1 << 30
_CHUNK = 1 << 20
_UNSAFE = re.compile(r"(^|/)\.{0,2}(/|$)|[\\\x00-\x1f\x7f\ud800-\udfff]")
# What zipfile raises for damage depends on which byte it is in.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, RuntimeError, OverflowError)


class BackupEntry(Value):
    """The size and checksum of one file in a backup."""

    size: int
    sha256: str


class BackupTable(Value):
    """The columns and row count of one table. Its file is in the text format of Postgres's COPY."""

    columns: list[str]
    rows: int


class Summary(Value):
    """What a backup says about the database that it was taken from."""

    id: UUID
    release: str
    revision: str = Field(pattern=r"^[0-9]{4}$")
    taken_at: AwareDatetime
    tables: dict[str, BackupTable]
    sequences: dict[str, int]
    lacks: list[str] = Field(default_factory=list)
    """Descriptions of the files that rows refer to, and that could not be found when the backup was taken."""


class Manifest(Summary):
    """A backup's summary, with the version of its format and a list of its files."""

    format: int
    entries: dict[str, BackupEntry]

    def under(self, folder: str) -> dict[str, BackupEntry]:
        return {name.removeprefix(folder): entry for name, entry in self.entries.items() if name.startswith(folder)}


def is_safe(name: str) -> bool:
    return not _UNSAFE.search(name)


class BackupWriter:
    """Adds files to a backup and records their checksums."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._entries: dict[str, BackupEntry] = {}

    @contextmanager
    def entry(self, name: str) -> Iterator[Callable[[bytes], None]]:
        """Yield a function that writes to a new file. A file that ends in an error stays out of the manifest."""
        digest = hashlib.sha256()
        with self._archive.open(name, "w", force_zip64=True) as member:

            def write(data: bytes) -> None:
                digest.update(data)
                member.write(data)

            yield write
        self._entries[name] = BackupEntry(size=self._archive.getinfo(name).file_size, sha256=digest.hexdigest())

    def finish(self, summary: Summary) -> Manifest:
        manifest = Manifest(**dict(summary), format=FORMAT, entries=self._entries)
        self._archive.writestr(_MANIFEST, manifest.model_dump_json())
        return manifest


@contextmanager
def write_backup(path: Path) -> Iterator[BackupWriter]:
    """Create a backup that appears whole or not at all, and that only its owner can read."""
    _refuse_existing(path)
    try:
        with tempfile.NamedTemporaryFile(
            dir=path.parent, prefix=".trialyard-", suffix=".part", delete=False
        ) as partial:
            try:
                with zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
                    yield BackupWriter(archive)
                partial.flush()
                os.fsync(partial.fileno())
                _publish(Path(partial.name), path)
            finally:
                Path(partial.name).unlink(missing_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror or error}") from None


def _refuse_existing(path: Path) -> None:
    if os.path.lexists(path):
        raise ConflictError(f"{path} exists, and a backup overwrites nothing")


def _publish(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)
    except OSError:
        # Unless the name has been taken, this file system has no links.
        _refuse_existing(path)
        partial.rename(path)


class BackupReader:
    """Reads a backup and checks it against its manifest."""

    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self.path = path
        self._archive = archive
        # One that has been unpacked and zipped again lists its folders too.
        names = [member.filename for member in archive.infolist() if not member.filename.endswith("/")]
        self.manifest = self._read_manifest()
        for name in (*names, *self.manifest.entries):
            if not is_safe(name):
                raise self.refusal(f"it has an entry with the unsafe path {shorten(name, 200)!r}")
        if len(present := set(names)) < len(names):
            raise self.refusal("it has two entries of one name")
        for name in self.manifest.entries:
            if not name.startswith((TABLES, BLOBS, HOME)):
                raise self.refusal(f"it has the unknown entry {name}")
            if name not in present:
                raise self.refusal(f"it is damaged: {name} is missing")
        if odd := self.manifest.tables.keys() ^ self.manifest.under(TABLES).keys():
            raise self.refusal(f"it is damaged: the table {min(odd)} is not complete")

    def refusal(self, why: str) -> InvalidError:
        return InvalidError(f"{self.path} cannot be restored: {why}")

    def _read_manifest(self) -> Manifest:
        try:
            if self._archive.getinfo(_MANIFEST).file_size > _MAX_MANIFEST_BYTES:
                raise self.refusal("its manifest is too large")
            stated = json.loads(self._archive.read(_MANIFEST))
            if isinstance(stated, dict) and isinstance(number := stated.get("format"), int) and number > FORMAT:
                raise self.refusal(f"its format, {number}, is newer than this Trialyard's. Upgrade Trialyard.")
            return Manifest.model_validate(stated)
        except KeyError:
            raise self.refusal(f"it is not a Trialyard backup, since it has no {_MANIFEST}") from None
        except ValidationError as error:
            first = error.errors()[0]
            raise self.refusal(f"its manifest is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
        except _DAMAGE as error:
            raise self.refusal(f"its manifest is damaged: {error}") from None

    def chunks(self, name: str) -> Iterator[bytes]:
        """Yield a file's bytes. Raises InvalidError, at the latest at the end, if they differ from the manifest."""
        entry, digest = self.manifest.entries[name], hashlib.sha256()
        if self._archive.getinfo(name).file_size != entry.size:
            raise self.refusal(f"it is damaged: {name} has the wrong size")
        with self.open(name) as member:
            while chunk := member.read(_CHUNK):
                digest.update(chunk)
                yield chunk
        if digest.hexdigest() != entry.sha256:
            raise self.refusal(f"it is damaged: {name} has the wrong checksum")

    @contextmanager
    def open(self, name: str) -> Iterator[IO[bytes]]:
        try:
            with self._archive.open(name) as member:
                yield member
        except _DAMAGE as error:
            raise self.refusal(f"it is damaged: {name}: {error}") from None


@contextmanager
def read_backup(path: Path) -> Iterator[BackupReader]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InvalidError(f"Cannot read {path}: {error.strerror}") from None
    with file:
        if not file.seekable():
            raise InvalidError(f"Cannot read {path}: a backup must be a file, not a pipe")
        why = "it is not a Trialyard backup"
        try:
            with suppress(OSError):
                why = "it is cut short or damaged" if file.read(2) in (b"PK", b"P", b"") else why
            archive = zipfile.ZipFile(file)
        except _DAMAGE:
            raise InvalidError(f"{path} cannot be restored: {why}") from None
        with archive:
            yield BackupReader(path, archive)
