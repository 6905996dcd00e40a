"""Reads the tar stream that comes out of a sandbox. It is as untrusted as an upload."""

import io
import posixpath
import re
import tarfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO

from trialyard.domain.attempts.record import StoredFile
from trialyard.domain.attempts.rewards import MAX_REWARD_BYTES, REWARD_FILES
from trialyard.domain.redaction.redactor import RedactedStream, Redactor
from trialyard.domain.values import shorten, storable
from trialyard.formats.archives.reader import tar_members
from trialyard.formats.archives.tree import CHUNK

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")
_MAX_NOTES = 20
_MAX_UNWANTED = 500_000
_MAX_PATH_BYTES = 1024
_MAX_NAME_BYTES = 255
_MAX_LINKED_REWARD_BYTES = 16 * 1024
# A link there is kept as a line of the inventory.
_INVENTORIED = "artifacts/"

# Where Harbor's trial folder has these folders of the container.
AGENT_LOGS = {"/logs/agent": "agent"}
ARTIFACTS = {"/logs/artifacts": "artifacts/logs/artifacts"}
VERIFIER_LOGS = {"/logs/verifier": "verifier"}


@dataclass(frozen=True)
class FileLimits:
    """The most bytes of one file, bytes in all, and files that are kept from a folder."""

    file_bytes: int
    total_bytes: int
    count: int


class CollectedFiles:
    """The regular files that were taken from a sandbox, redacted and stored end to end in one spool file."""

    def __init__(self, spool: IO[bytes], limits: FileLimits, redactor: Redactor, reserved: set[str]) -> None:
        self.want({})
        self.spool = spool
        self._limits = limits
        self.redactor = redactor
        self._reserved = reserved
        self._folders: set[str] = set()
        self._redacted_names: dict[str, str] = {}
        self._small_originals: dict[str, bytes] = {}
        self.files: dict[str, StoredFile] = {}
        self.reward_files: dict[str, bytes] = {}
        """Not redacted, because a secret that looks like a number must not change a score."""
        self._notes: list[str] = []
        self._notes_on_files: list[str] = []
        self.cut = False
        self.has_broken_hard_link = False
        """A tar has a file's content only under the first of its names, which may be one that was not kept."""
        self.seen: list[tuple[str, tarfile.TarInfo, StoredFile | None]] = []
        """Each entry that was wanted: its path inside, its header, and what was kept of it."""

    def want(self, folders: Mapping[str, str], excludes: Callable[[str], bool] = lambda _: False) -> None:
        """Take only these files or folders from now on. Each maps to the name that it is kept under."""
        self._kept_folders = [(_parts(inside), name) for inside, name in folders.items()]
        self._excludes = excludes

    def read(self, stream: IO[bytes], parent: str) -> bool:
        """Take what fits from a tar whose names start in the folder `parent`. False if it stopped early.

        Each call has the whole allowance, so one folder's files are kept whatever another holds.
        """
        room, slots = self._limits.total_bytes, self._limits.count
        # Skipping costs time too: a sparse file of a terabyte arrives as a terabyte.
        may_pass, may_list, may_skip = 2 * room, 4 * slots, _MAX_UNWANTED
        for member, content in tar_members(stream):
            inside, may_pass = posixpath.join(parent, member.name), may_pass - member.size
            if self._excludes(inside) or (name := self._name_for(inside)) is None:
                may_skip -= 1
            else:
                path = None if member.isdir() else self._claim(name)
                may_list, slots = may_list - 1, slots - (path is not None)
                if min(may_list, slots) < 0:
                    return False
                if path and content:
                    self._keep(path, content, member, min(room, self._limits.file_bytes))
                    room -= min(member.size, self._limits.file_bytes)
                elif path and member.islnk():
                    self._keep_again(path, f"{parent}/{member.linkname}")
                elif path and not (member.issym() and path.startswith(_INVENTORIED)):
                    self._note_on_file(f"{path} is a link or a special file, and was not kept")
                self.seen.append((inside, member, self.files.get(path or "")))
            if min(room, may_pass, may_skip) < 0:
                return False
        return True

    def checkpoint(self) -> Callable[[], None]:
        """Return a function that forgets all that was read after this call."""
        size, cut, notes, seen = self.spool.tell(), self.cut, len(self._notes_on_files), len(self.seen)
        files, folders = dict(self.files), set(self._folders)

        def roll_back() -> None:
            self.spool.truncate(self.spool.seek(size))
            self.files, self._folders, self.cut, self.has_broken_hard_link = files, folders, cut, False
            del self._notes_on_files[notes:], self.seen[seen:]

        return roll_back

    def content(self, path: str, limit: int | None = None) -> bytes:
        file = self.files[path]
        self.spool.seek(file.offset)
        data = self.spool.read(min(file.size, limit or file.size))
        self.spool.seek(0, io.SEEK_END)
        return data

    def add(self, path: str, data: bytes) -> None:
        """Add a file of Trialyard's own. What the agent left at that path is kept beside it."""
        self.add_range(path, self.spool.tell(), len(data))
        self.spool.write(data)

    def add_range(self, path: str, offset: int, size: int) -> None:
        """As `add`, for a file that is in the spool already."""
        for taken in [each for each in self.files if f"{each}/".startswith(f"{path}/")]:
            moved = f"{path}.original{taken.removeprefix(path)}"
            self.files[moved] = self.files.pop(taken).model_copy(update={"path": moved})
        self.files[path] = StoredFile(path=path, blob="", offset=offset, size=size)

    def _claim(self, path: str) -> str | None:
        """Reserve a path and return it, or return None if it is taken or cannot be used."""
        if len(parts := path.split("/")) < 2:
            self._note_on_file(f"{path} is not a folder, and was not kept")
            return None
        parents = ["/".join(path.split("/")[:end]) for end in range(1, path.count("/") + 1)]
        if path in self._reserved or path in self.files or path in self._folders:
            return None
        too_long = len(path.encode()) > _MAX_PATH_BYTES or any(len(p.encode()) > _MAX_NAME_BYTES for p in parts)
        if ".." in parts or too_long or any(p in self.files or p in self._reserved for p in parents):
            self.cut = True
            self._note_on_file(f"{path} has a name that cannot be kept")
            return None
        self._folders.update(parents)
        return path

    def _name_for(self, inside: str) -> str | None:
        parts = _parts(storable(inside))
        for folder, name in self._kept_folders:
            if parts[: len(folder)] == folder:
                return self._redacted("/".join([name, *parts[len(folder) :]]))
        return None

    def _redacted(self, path: str) -> str:
        """Redact a path. Names that differ only in a secret are numbered, so that each file is kept."""
        top, slash, rest = path.partition("/")
        if _is_reward(path) or (redacted := top + slash + self.redactor.text(rest)) == path:
            return path
        if path not in self._redacted_names:
            is_taken = redacted in self.files or redacted in self._folders
            self._redacted_names[path] = f"{redacted}.{len(self._redacted_names)}" if is_taken else redacted
        return self._redacted_names[path]

    def _keep(self, path: str, content: IO[bytes], member: tarfile.TarInfo, limit: int) -> None:
        name, is_reward, size = path.partition("/")[2], _is_reward(path), member.size
        wanted = min(size, MAX_REWARD_BYTES + 1 if is_reward else limit)
        offset, redacted, left = self.spool.tell(), RedactedStream(self.redactor), wanted
        # A reward file may also be a hard link to another of the verifier's files.
        original, needs_original = b"", is_reward or (path.startswith("verifier/") and size <= _MAX_LINKED_REWARD_BYTES)
        while left and (chunk := content.read(min(left, CHUNK))):
            left -= len(chunk)
            self.spool.write(redacted.feed(chunk))
            original += chunk if needs_original else b""
        cut = wanted < size
        self.spool.write(redacted.end(cut=cut))
        if is_reward:
            self.reward_files[name] = original
        if needs_original and redacted.changed:
            self._small_originals[path] = original
        stored = self.spool.tell() - offset
        self.files[path] = StoredFile(
            path=path,
            blob="",
            offset=offset,
            size=stored,
            cut=cut,
            executable=bool(member.mode & 0o100),
            redacted=redacted.changed,
        )
        if cut:
            self.cut = True
            self._note_on_file(f"{path} was cut at {wanted:,} of {size:,} bytes")

    def _keep_again(self, path: str, hard_link_target: str) -> None:
        original = self.files.get(self._name_for(hard_link_target) or "")
        if original is None:
            self.cut = self.has_broken_hard_link = True
            self._note_on_file(f"{path} is a hard link to a file that was not kept")
        else:
            self.files[path] = original.model_copy(update={"path": path})
            if _is_reward(path):
                content = self._small_originals.get(original.path) or self.content(path, MAX_REWARD_BYTES + 1)
                self.reward_files[path.partition("/")[2]] = content

    @property
    def notes(self) -> list[str]:
        """The notes for the attempt. Those on single files are bounded, and cannot push out the others."""
        shown, more = self._notes_on_files[:_MAX_NOTES], len(self._notes_on_files) - _MAX_NOTES
        return [*self._notes, *shown, *([f"{more:,} more files were cut or not kept"] if more > 0 else [])]

    def note(self, note: str) -> None:
        self._notes.append(shorten(self.redactor.text(note), 300))

    def note_cut(self, what: str) -> None:
        self.cut = True
        self.note(f"{what} holds more than the limits allow, and only a part of it was kept")

    def _note_on_file(self, note: str) -> None:
        is_shown = len(self._notes_on_files) < _MAX_NOTES
        self._notes_on_files.append(shorten(self.redactor.text(note), 300) if is_shown else "")


def _is_reward(path: str) -> bool:
    folder, _, name = path.partition("/")
    return folder == "verifier" and name in REWARD_FILES


def _parts(path: str) -> list[str]:
    return [part for part in _CONTROL.sub("\ufffd", path).split("/") if part not in ("", ".")]
