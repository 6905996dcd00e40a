"""The files of an uploaded job folder. Their index is on disk too, so memory does not grow with the job."""

import json
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import groupby
from typing import IO

from trialyard.domain.errors import Finding, InvalidError, UnavailableError
from trialyard.domain.text import UndecodableError, decode, decode_chunks
from trialyard.domain.values import storable
from trialyard.formats.archives.reader import ArchiveLimits, ArchiveVisitor, is_os_metadata, split_path, unpack
from trialyard.formats.archives.tree import CHUNK, File, Folder, Link
from trialyard.formats.imports.files import MARKERS, TRIAL_PARTS, is_read
from trialyard.formats.parsers.json_stream import JsonStream
from trialyard.formats.parsers.loose_json import Object, pieces_of

_JOBS_NAMED = 20
# A result can hold every token id of its rollout.
MAX_DOCUMENT_BYTES = 64 * 1024 * 1024
_TOKEN_IDS = "rollout_details"
_MAX_WEIGHT = 5 * MAX_DOCUMENT_BYTES // 2
_MAX_EXPLAINED_BYTES = 1024 * 1024


@dataclass(frozen=True)
class TrialFolder:
    """The name of a trial's folder, and its files by path."""

    name: str
    files: dict[str, File]


@dataclass(frozen=True)
class ExtractedJob:
    """The files of an archive that an import reads."""

    spool: IO[bytes]
    listing: IO[bytes]
    """A line of JSON for each: the parts of its path, and its start and size in `spool`."""


def extract(archive: IO[bytes], limits: ArchiveLimits, target: ExtractedJob) -> None:
    """Copy the files that an import reads out of an archive. Call it in a capped child process."""
    try:
        with closing(sqlite3.connect("")) as index:
            unpack(archive, _Extractor(target, JobUpload(target, index), limits))
    except sqlite3.OperationalError as error:
        raise UnavailableError(f"The import could not be written to disk: {error}") from None


class _Extractor(ArchiveVisitor):
    def __init__(self, target: ExtractedJob, so_far: "JobUpload", limits: ArchiveLimits) -> None:
        super().__init__(limits)
        self._target = target
        self._so_far = so_far
        self._end = 0

    def add_file(self, path: str, content: IO[bytes], mode: int) -> None:
        if is_read(path):
            start = self._end
            while chunk := content.read(CHUNK):
                self._end += self._target.spool.write(chunk)
            self._record(path, start, self._end - start)

    def add_hard_link(self, path: str, target: str) -> None:
        self.count(0)
        if is_read(path) and is_read(target) and (file := self._so_far.file("/".join(split_path(storable(target))))):
            self.count(file.size)
            self._record(path, file.offset, file.size)

    def add_other(self, path: str, entry: Folder | Link | None) -> None:
        """Only files are read."""

    def _record(self, path: str, start: int, size: int) -> None:
        parts = split_path(storable(path))
        if not any(map(is_os_metadata, parts)):
            self._so_far.add(parts, start, size)
            self._target.listing.write(json.dumps([parts, start, size]).encode() + b"\n")


class JobUpload:
    """An index of the extracted files, which finds the job and its trials among them."""

    def __init__(self, extracted: ExtractedJob, index: sqlite3.Connection) -> None:
        self._spool = extracted.spool
        self._index = index
        index.execute("CREATE TABLE files (path TEXT PRIMARY KEY, start, size) WITHOUT ROWID")
        index.execute("CREATE TABLE marked (depth, folder TEXT, PRIMARY KEY (depth, folder)) WITHOUT ROWID")
        for line in extracted.listing:
            self.add(*json.loads(line))

    def add(self, parts: Sequence[str], start: int, size: int) -> None:
        self._index.execute("REPLACE INTO files VALUES (?, ?, ?)", ("/".join(parts), start, size))
        if parts[-1] in MARKERS:
            folder = "".join(f"{part}/" for part in parts[:-1])
            self._index.execute("REPLACE INTO marked VALUES (?, ?)", (len(parts) - 1, folder))

    def file(self, path: str) -> File | None:
        row = self._index.execute("SELECT start, size FROM files WHERE path = ?", (path,)).fetchone()
        return row and File(self._spool, *row)

    def find_job(self) -> str | None:
        """Return the job's folder as a prefix of paths, or None if the upload is one trial's folder."""
        (depth,) = self._index.execute("SELECT min(depth) FROM marked").fetchone()
        if depth is None:
            raise InvalidError("The upload is not a job folder: it has no result.json or config.json")
        jobs = {_parent(folder) for folder in self._marked(depth + 1) if _may_be_trial(_name(folder))}
        jobs = jobs or {_parent(folder) for folder in self._marked(depth)}
        if len(jobs) > 1:
            findings = [Finding(file=job, message="is a job folder") for job in sorted(jobs, key=str)[:_JOBS_NAMED]]
            raise InvalidError(f"This holds {len(jobs):,} jobs; import them one at a time", findings)
        return jobs.pop()

    def _marked(self, depth: int) -> Iterator[str]:
        return (folder for (folder,) in self._index.execute("SELECT folder FROM marked WHERE depth = ?", (depth,)))

    def trials(self, job: str | None) -> Iterator[TrialFolder]:
        """Yield the trials by name. Only the job's own folders count: an agent can leave a result.json anywhere."""
        rows = self._index.execute(
            "SELECT substr(path, length(:job) + 1), start, size FROM files"
            " WHERE substr(path, 1, length(:job)) = :job ORDER BY path",
            {"job": job or ""},
        )
        if job is None:
            yield TrialFolder("trial", {path: File(self._spool, *place) for path, *place in rows})
            return
        for (name, slash), inside in groupby(rows, key=lambda row: row[0].partition("/")[:2]):
            if slash and _may_be_trial(name):
                yield TrialFolder(name, {path.partition("/")[2]: File(self._spool, *place) for path, *place in inside})


def _may_be_trial(name: str) -> bool:
    # Harbor and Pier keep caches and critiques in folders that start with a dot.
    return name not in TRIAL_PARTS and not name.startswith(".")


def _name(folder: str) -> str:
    return folder[:-1].rpartition("/")[2]


def _parent(folder: str) -> str | None:
    return folder.removesuffix(f"{_name(folder)}/") if folder else None


def read_object(file: File, path: str) -> Object | Finding:
    """Return the JSON object in a file, or a finding that says why it cannot be read."""
    if file.size > MAX_DOCUMENT_BYTES:
        return Finding(file=path, message=f"is past the limit of {MAX_DOCUMENT_BYTES:,} bytes")
    stream = JsonStream(decode_chunks(pieces_of(file)), ignored=_TOKEN_IDS)
    with suppress(UnicodeError):
        document = stream.read(_MAX_WEIGHT)
        if stream.lost_members:
            return Finding(file=path, message="holds too many values")
        if isinstance(document, dict) and not stream.broken and not stream.peek():
            return document
    cause = _explain(file.head(file.size), path) if file.size <= _MAX_EXPLAINED_BYTES else None
    return cause or Finding(file=path, message="is not a JSON object")


def _explain(data: bytes, path: str) -> Finding | None:
    try:
        if not (text := decode(data)).strip():
            return Finding(file=path, message="is empty")
        json.loads(text)
    except UndecodableError as error:
        return Finding(file=path, line=error.line, message="is not valid UTF-8")
    except json.JSONDecodeError as error:
        return Finding(file=path, line=error.lineno, message=f"is not valid JSON: {error.msg}")
    except (ValueError, RecursionError):
        pass
    return None
