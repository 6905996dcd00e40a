"""Copies logs and artifacts out of a sandbox, within the limits on what a trial keeps."""

import posixpath
import re
import tarfile
from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial

from trialyard.domain.attempts.record import TRANSCRIPT_FILE
from trialyard.domain.attempts.rewards import REWARD_FILES
from trialyard.domain.tasks.compose import MAIN
from trialyard.formats.outputs.artifacts import ArtifactEntry, Inventory, is_artifact, is_within
from trialyard.formats.outputs.collected import CollectedFiles, FileLimits
from trialyard.runner.files.links import LinkResolver, ReadRights, SandboxFiles
from trialyard.sandbox.exec.housekeeping import read_tar
from trialyard.sandbox.protocol import FileSource

_LINKED = "artifacts/linked"
_LOGS = "/logs"
_VERIFIER_RESULTS = (*REWARD_FILES, "test-stdout.txt", "ctrf.json")
_WILDCARD = re.compile(r"/[^/]*[*?\[].*", re.DOTALL)


async def collect_logs(
    sandbox: FileSource, collected: CollectedFiles, folders: Mapping[str, str], transcript_files: Sequence[str] = ()
) -> set[str]:
    """Keep those folders of /logs, in one download if that brings all of them. Returns the ones that were cut.

    Otherwise each has an allowance of its own, and so have the verifier's results and the `transcript_files`,
    which are globs under /logs/agent.
    """
    roll_back = collected.checkpoint()
    collected.want(folders)
    whole = await _read(sandbox, collected, _LOGS if len(folders) > 1 else next(iter(folders)))
    if whole is not False and not collected.has_broken_hard_link:
        return set()
    roll_back()
    first = [f"{inside}/{name}" for inside, kept in folders.items() if kept == "verifier" for name in _VERIFIER_RESULTS]
    first += [f"{_LOGS}/{TRANSCRIPT_FILE}", *(f"{_LOGS}/agent/{glob}" for glob in transcript_files)]
    for glob in first:
        if glob.startswith(tuple(f"{folder}/" for folder in folders)):
            collected.want(folders, partial(_differs, glob))
            await _read(sandbox, collected, _WILDCARD.sub("", glob))
    collected.want(folders)
    return {folder for folder in folders if await collect_one(sandbox, collected, folder) is False}


def _differs(glob: str, path: str) -> bool:
    return not fnmatchcase(path, glob)


async def collect_one(sandbox: FileSource, collected: CollectedFiles, path: str) -> bool | None:
    """Keep one path. Returns whether it all fitted, or None if it is not there."""
    if (whole := await _read(sandbox, collected, path)) is False:
        collected.note_cut(path)
    return whole


async def _read(sandbox: FileSource, collected: CollectedFiles, path: str) -> bool | None:
    return await read_tar(sandbox, path, lambda stream: collected.read(stream, posixpath.dirname(path)))


class ArtifactSaver:
    """Keeps the artifacts among a trial's files, with all that a regrade needs to follow their links."""

    def __init__(self, source: Callable[[str], FileSource], collected: CollectedFiles, inventory: Inventory) -> None:
        self._source = source
        self._collected = collected
        self._inventory = inventory
        self._outward_links: dict[str, tuple[ArtifactEntry, tarfile.TarInfo]] = {}

    async def run(self, entries: list[ArtifactEntry], limits: FileLimits) -> list[dict[str, object]]:
        """Keep those artifacts, and return Harbor's manifest."""
        found = [await self._save(entry) for entry in entries]
        await self._save_targets(entries, limits)
        kept, manifest = self._collected.files, []
        for entry, is_whole in zip(entries, found, strict=True):
            status = (
                "failed" if not is_whole else "ok" if any(is_within(each, entry.path) for each in kept) else "empty"
            )
            manifest.append(entry.describe(status, is_file=entry.path in kept))
        return manifest

    async def _save(self, entry: ArtifactEntry) -> bool | None:
        collected, before = self._collected, len(self._collected.seen)
        collected.want({entry.source: entry.path}, entry.excludes)
        whole = await collect_one(self._source(entry.service), collected, entry.source)
        self._inventory.whole &= whole is not False
        for path, member, kept in collected.seen[before:]:
            self._inventory.add(path, member, kept, entry.service)
            if member.issym() and entry.service == MAIN and not entry.contains_target(path, member.linkname):
                self._outward_links[path] = entry, member
        del collected.seen[before:]
        return whole

    async def _save_targets(self, entries: list[ArtifactEntry], limits: FileLimits) -> None:
        """Keep what links out of the artifacts lead to, until those targets have used an allowance between them."""
        links, collected, inventory = LinkResolver(SandboxFiles(self._source)), self._collected, self._inventory
        most_bytes, most_items = collected.spool.tell() + limits.total_bytes, len(inventory.items) + limits.count
        saved = list(entries)
        while self._outward_links:
            path, (entry, member) = self._outward_links.popitem()
            links.headers[path] = member
            target = await links.follow(path, ReadRights(inventory.agent_is_root, member.uid))
            if target is None or is_artifact(target.path, saved):
                continue
            if collected.spool.tell() > most_bytes or len(inventory.items) > most_items:
                collected.note_cut("what the links in the artifacts lead to")
                inventory.whole = False
                break
            saved.append(ArtifactEntry(target.path, entry.path if path == entry.source else _LINKED + target.path))
            await self._save(saved[-1])
        for path, header in links.headers.items():
            if header and not is_artifact(path, saved):
                inventory.add(path, header, None)
