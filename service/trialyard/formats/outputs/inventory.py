"""What a regrade needs of the artifacts beyond their bytes: folders, links, owners and modes."""

import posixpath
import tarfile
from collections.abc import Iterator

from pydantic import BaseModel, Field

from trialyard.domain.attempts.record import StoredFile
from trialyard.domain.redaction.redactor import MARK, Redactor
from trialyard.domain.tasks.compose import MAIN
from trialyard.formats.outputs.artifacts import ArtifactEntry

INVENTORY = "artifact_inventory.json"


class Item(BaseModel):
    service: str
    path: str
    type: str
    """As in a tar header."""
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
        """As it would be in the engine's tar of that artifact."""
        member = tarfile.TarInfo(posixpath.relpath(self.path, posixpath.dirname(entry.source)))
        member.type, member.size, member.linkname, member.mode = self.type.encode(), size, self.link, self.mode
        member.uid, member.gid, member.mtime = self.uid, self.gid, self.mtime
        return member


class Inventory(BaseModel):
    workdir: str = "/"
    whole: bool = True
    """False if a limit ended the listing."""
    agent_is_root: bool = False
    items: list[Item] = Field(default_factory=list)
    """Also what the artifacts' links lead to, and each name on the way there."""
    has_redacted_names: bool = True
    """The first release did not record it, so any mark in its names counts."""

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
            Item(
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

    def of(self, entry: ArtifactEntry) -> Iterator[Item]:
        """Where artifacts overlap, a file is listed twice and may have been kept only once."""
        found: dict[str, Item] = {}
        for item in self.items:
            if item.service == entry.service and entry.holds(item.path) and (item.kept_as or item.path not in found):
                found[item.path] = item
        return iter(found.values())


def _text(name: str) -> str:
    return name.encode(errors="surrogateescape").decode(errors="replace")
