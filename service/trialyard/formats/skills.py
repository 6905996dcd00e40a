"""Finds the skills in an upload. A skill is a folder with a SKILL.md."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from trialyard.domain.errors import Finding, InvalidError
from trialyard.domain.jobs.pins import Skill
from trialyard.domain.text import decode
from trialyard.domain.values import shorten, storable
from trialyard.formats.archives.link_copier import LinkCopier
from trialyard.formats.archives.reader import ArchiveLimits
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.archives.tree import File, Folder
from trialyard.formats.parsers.plain_yaml import load_yaml
from trialyard.system.capped_child import parsing

MAX_SKILLS_BYTES = 16 * 1024 * 1024
MAX_SKILLS_FILES = 2000
_MAX_FRONT_MATTER = 64 * 1024
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$", re.DOTALL | re.MULTILINE)
_FREE_TEXT = re.compile(r"^(description|argument-hint): +(?=[^\s|>])", re.MULTILINE)
# A skill's own tests would show the agent the answers.
_LEFT_OUT = ("evals", ".git")


@dataclass(frozen=True)
class PackedSkill:
    """A skill, and a tar of its contents with no folder around them."""

    skill: Skill
    tar: bytes = field(repr=False)


def read_skills(upload: Folder) -> list[PackedSkill]:
    found = list(_skill_folders(upload, ""))
    if not found:
        raise InvalidError("The archive holds no skill: no folder in it has a SKILL.md")
    links = LinkCopier("skill", ArchiveLimits(MAX_SKILLS_BYTES, MAX_SKILLS_FILES))
    return [_pack(path, links.resolve(folder, path)) for path, folder in found]


def _skill_folders(folder: Folder, path: str) -> Iterator[tuple[str, Folder]]:
    if "SKILL.md" in folder.entries:
        yield path, Folder({name: entry for name, entry in folder.entries.items() if name not in _LEFT_OUT})
        return
    for name, child in sorted(folder.entries.items()):
        if isinstance(child, Folder):
            yield from _skill_folders(child, f"{path}{name}/")


def _invalid(file: str, message: str) -> InvalidError:
    return InvalidError("The skill cannot be used", [Finding(file=file, message=storable(message))])


def _pack(path: str, resolved: Folder) -> PackedSkill:
    with parsing(f"{path}SKILL.md"):
        about = _front_matter(resolved.entries["SKILL.md"], f"{path}SKILL.md")
        name = str(about.get("name") or "")
        description = shorten(storable(" ".join(str(about.get("description") or "").split())), 1024)
    name = name if _NAME.fullmatch(name) else path.rstrip("/").rpartition("/")[2]
    if not _NAME.fullmatch(name):
        raise _invalid(f"{path}SKILL.md", "needs a name of up to 64 letters, digits, dots, hyphens or underscores")
    packed = io.BytesIO()
    tar = TarWriter(packed)
    for parts, entry in resolved.walk():
        if isinstance(entry, File):
            tar.file("/".join(parts), entry.size, entry.chunks(), executable=entry.executable)
        else:
            tar.folder("/".join(parts))
    tar.end()
    digest = Folder({name: resolved}).digest()
    return PackedSkill(Skill(name=name, digest=digest, description=description), packed.getvalue())


def _front_matter(file: object, path: str) -> dict[str, Any]:
    if not isinstance(file, File):
        raise _invalid(path, "is not a file")
    try:
        text = decode(file.head(MAX_SKILLS_BYTES)).lstrip()
        if not text.strip():
            raise ValueError("is empty")
        found = _FRONT_MATTER.match(text[:_MAX_FRONT_MATTER])
        if found is None and text.startswith("---"):
            raise ValueError("the front matter is not closed")
        about = _parse_leniently(found[1]) if found else {}
    except ValueError as error:
        raise _invalid(path, str(error)) from None
    # Each would make a run differ from one without the skill by more than the skill's text.
    changes = {
        "model": "model" in about,
        "hooks": "hooks" in about,
        "context: fork": about.get("context") == "fork",
        "disable-model-invocation": str(about.get("disable-model-invocation")).lower() == "true",
    }
    if refused := [key for key, present in changes.items() if present]:
        raise _invalid(path, f"a treatment cannot have `{refused[0]}` in its front matter")
    return about


def _parse_leniently(text: str) -> dict[str, Any]:
    """Parse front matter. Agents accept bare colons and brackets in two of its fields, which YAML does not."""
    try:
        about = load_yaml(text)
    except ValueError:
        about = load_yaml(_FREE_TEXT.sub(r"\1: >-\n  ", text))
    if not isinstance(about, dict | None):
        raise ValueError("the front matter must be a table")
    return about or {}
