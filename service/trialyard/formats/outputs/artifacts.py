"""A task's artifacts: where each is kept, and what of it a separate verifier may get."""

import posixpath
import tarfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from pydantic import BaseModel, Field

from trialyard.domain.attempts.record import StoredFile
from trialyard.domain.redaction.redactor import MARK, Redactor
from trialyard.domain.tasks.compose import MAIN
from trialyard.domain.tasks.task import Artifact
from trialyard.formats.archives.tar_writer import TarWriter

IMPLICIT = "/logs/artifacts"
MANIFEST = "artifacts/manifest.json"
LINKED = "/.trialyard-linked"
"""Where a separate verifier has copies of what links in the artifacts lead to, each under its own path."""
MAX_TRANSFER_BYTES = 8 * 1024**3
MAX_TRANSFER_FILES = 500_000
_VERIFIERS_FOLDERS = ("/tests", "/verifier", "/logs/verifier")
INVENTORY = "artifact_inventory.json"


@dataclass(frozen=True)
class ArtifactEntry:
    """An artifact with its paths resolved: where it is in the sandbox, and where it is kept."""

    source: str
    path: str = ""  # Where it is kept among the trial's files.
    exclude: list[str] = field(default_factory=list)
    service: str = MAIN
    under: str = ""  # The folder that it goes under in the verifier's sandbox, if not at its own path.

    def excludes(self, inside: str) -> bool:
        """Whether a path is excluded. As in tar, a pattern matches any run of its parts, and all below that."""
        parts = inside.removeprefix(self.source).strip("/").split("/")
        runs = ("/".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))
        patterns = [pattern.removeprefix("./").rstrip("/") for pattern in self.exclude]
        may_match = bool(patterns) and inside != self.source
        return may_match and any(fnmatchcase(run, each) for run in runs for each in patterns)

    def holds(self, path: str) -> bool:
        return is_within(path, self.source) and not self.excludes(path)

    def contains_target(self, path: str, target: str) -> bool:
        """Whether the link at `path` stays in this folder, provided that every other link does."""
        parts = [part for part in target.split("/") if part not in ("", ".")]
        ups, place = parts.count(".."), place_of(path, target)
        if target.startswith("/"):
            is_plain = not ups and not self.under and path != self.source
        else:
            # With a .. after a name, where a link leads would depend on whether that name is a link too.
            is_plain = ".." not in parts[ups:] and ups < path.count("/") - self.source.count("/")
        return is_plain and is_within(place, self.source) and not reaches_verifiers_folders(self.under + place)

    def describe(self, status: str, *, is_file: bool) -> dict[str, object]:
        """Return its entry in Harbor's manifest."""
        about = {"source": self.source, "destination": self.path, "type": "file" if is_file else "directory"}
        return {**about, "status": status, "service": self.service, "exclude": self.exclude}


def entries(artifacts: list[Artifact], workdir: str) -> list[ArtifactEntry]:
    found = []
    for artifact in artifacts:
        source = "/" + posixpath.normpath(posixpath.join(workdir, artifact.source)).lstrip("/")
        path = posixpath.normpath(f"artifacts/{artifact.destination or source}")
        found.append(ArtifactEntry(source, path, artifact.exclude, artifact.service))
    listed = any((entry.source, entry.service) == (IMPLICIT, MAIN) for entry in found)
    return found if listed else [ArtifactEntry(IMPLICIT, f"artifacts{IMPLICIT}", []), *found]


class ArtifactTransfer:
    """Copies artifacts into one tar for another sandbox, less what could do harm there."""

    def __init__(self, tar: TarWriter) -> None:
        self._tar = tar
        self._room, self._slots = MAX_TRANSFER_BYTES, MAX_TRANSFER_FILES
        self.folders: list[str] = []
        """The folders to empty first, so that what the agent deleted is gone for the verifier too."""
        self.cut = False
        self.outward_links: dict[str, tuple[ArtifactEntry, tarfile.TarInfo]] = {}
        """Links that leave their artifact, by destination. They are left out until `link` gives each a target."""
        self.hard_links: dict[str, list[str]] = {}
        """Hard links that wait for their content, by the name that has it and was left out."""
        self._files: set[str] = set()

    def add(
        self, entry: ArtifactEntry, member: tarfile.TarInfo, chunks: Iterable[bytes], *, withheld: bool = False
    ) -> bool:
        """Take one entry of an artifact's tar. Return False once the limits are passed."""
        self._room, self._slots = self._room - member.size, self._slots - 1
        self.cut |= min(self._room, self._slots) < 0
        parent = posixpath.dirname(entry.source)
        path = posixpath.join(parent, member.name)
        if self.cut or withheld or entry.excludes(path):
            return not self.cut
        place = entry.under + path
        if member.isdir():
            if path == entry.source != IMPLICIT:
                self.empty_first(place)
            self._tar.copy(member, place[1:])
        elif member.isreg():
            self._files.add(place)
            self._tar.copy(member, place[1:], chunks)
        elif member.islnk() and (original := entry.under + posixpath.join(parent, member.linkname)) in self._files:
            self._tar.copy(member, place[1:], link=original[1:])
        elif member.islnk():
            self.hard_links.setdefault(member.linkname, []).append(place)
        elif member.issym() and entry.contains_target(path, member.linkname):
            self.link(place, member, member.linkname)
        elif member.issym():
            self.outward_links[place] = entry, member
        return True

    def add_for_hard_links(self, member: tarfile.TarInfo, chunks: Iterable[bytes]) -> bool:
        """Take an entry on a second pass over the same tar. Return False once no hard link waits."""
        if member.isreg() and (places := self.hard_links.pop(member.name, None)):
            self._tar.copy(member, places[0][1:], chunks)
            member.type = tarfile.LNKTYPE
            for place in places[1:]:
                self._tar.copy(member, place[1:], link=places[0][1:])
        return bool(self.hard_links)

    def link(self, place: str, member: tarfile.TarInfo, target: str) -> None:
        if is_within(place_of(place, target), IMPLICIT):
            # The verifier's image may have files of its own there.
            self.empty_first(IMPLICIT)
        self._tar.copy(member, place[1:], link=target)

    def empty_first(self, folder: str) -> None:
        if not any(is_within(folder, each) for each in self.folders):
            self.folders = [*(each for each in self.folders if not is_within(each, folder)), folder]


def is_artifact(path: str, declared: list[ArtifactEntry]) -> bool:
    """Whether a path in the `main` service is part of a declared artifact."""
    return any(entry.service == MAIN and entry.holds(path) for entry in declared)


def is_within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def place_of(link: str, target: str) -> str:
    """Return where a link leads if no other link is on the way."""
    return "/" + posixpath.normpath(posixpath.join(posixpath.dirname(link), target)).lstrip("/")


def reaches_verifiers_folders(path: str) -> bool:
    return any(is_within(path, folder) or is_within(folder, path) for folder in _VERIFIERS_FOLDERS)


class InventoryItem(BaseModel):
    """The tar header of one collected file, folder or link."""

    service: str
    path: str
    type: str  # The type flag of a tar header.
    mode: int
    uid: int
    gid: int
    mtime: int
    link: str
    kept_as: str | None
    """For a regular file that was kept whole, its path among the trial's files."""
    redacted: bool | None = None
    """Whether redaction changed its content. The first release did not record that."""

    @property
    def is_file(self) -> bool:
        return self.type == tarfile.REGTYPE.decode()

    def was_redacted(self, content: bytes) -> bool:
        return MARK in content if self.redacted is None else self.redacted

    def as_member(self, entry: ArtifactEntry, size: int = 0) -> tarfile.TarInfo:
        """Return its header as it would be in the engine's tar of that artifact."""
        member = tarfile.TarInfo(posixpath.relpath(self.path, posixpath.dirname(entry.source)))
        member.type, member.size, member.linkname, member.mode = self.type.encode(), size, self.link, self.mode
        member.uid, member.gid, member.mtime = self.uid, self.gid, self.mtime
        return member


class Inventory(BaseModel):
    """What a regrade needs of the artifacts beyond their bytes: folders, links, owners and modes."""

    workdir: str = "/"
    whole: bool = True  # False if a limit ended the listing.
    agent_is_root: bool = False
    items: list[InventoryItem] = Field(default_factory=list)
    """The artifacts, what their links lead to, and each name on the way there."""
    has_redacted_names: bool = True
    """Whether redaction changed a name. The first release did not record that, so any mark in its names counts."""

    def to_redacted_json(self, redactor: Redactor) -> bytes:
        names = "\n".join(self._names())
        self.has_redacted_names = redactor.text(names) != names
        return redactor.data(self.model_dump_json().encode())

    def redacted_names(self) -> set[str]:
        return {name for name in self._names() if self.has_redacted_names and MARK.decode() in name}

    def _names(self) -> list[str]:
        return [self.workdir, *(name for item in self.items for name in (item.path, item.link))]

    def add(self, path: str, member: tarfile.TarInfo, kept: StoredFile | None, service: str = MAIN) -> None:
        kind = tarfile.REGTYPE if member.isreg() or member.islnk() else member.type
        self.items.append(
            InventoryItem(
                service=service,
                path=_text(path),
                type=kind.decode("latin-1"),
                mode=member.mode,
                uid=member.uid,
                gid=member.gid,
                mtime=int(member.mtime),
                link=_text(member.linkname),
                kept_as=kept.path if kept and not kept.cut else None,
                redacted=bool(kept and kept.redacted),
            )
        )

    def of(self, entry: ArtifactEntry) -> Iterator[InventoryItem]:
        """Return an artifact's items. Where artifacts overlap, a file is listed twice and may be kept only once."""
        found: dict[str, InventoryItem] = {}
        for item in self.items:
            if item.service == entry.service and entry.holds(item.path) and (item.kept_as or item.path not in found):
                found[item.path] = item
        return iter(found.values())


def _text(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="replace")
