"""Keeps the artifacts among a trial's files, with all that a regrade needs to follow their links."""

import tarfile
from collections.abc import Callable

from trialyard.domain.tasks.compose import MAIN
from trialyard.formats.outputs.artifacts import ArtifactEntry, Inventory, is_artifact, is_within
from trialyard.formats.outputs.collected import CollectedFiles, FileLimits
from trialyard.runner.collect import collect_one
from trialyard.runner.files import SandboxFiles
from trialyard.runner.links import Links, Reader
from trialyard.sandbox.protocol import FileSource

_LINKED = "artifacts/linked"


class Saving:
    def __init__(self, source: Callable[[str], FileSource], collected: CollectedFiles, inventory: Inventory) -> None:
        self._source = source
        self._collected = collected
        self._inventory = inventory
        self._outward_links: dict[str, tuple[ArtifactEntry, tarfile.TarInfo]] = {}

    async def run(self, entries: list[ArtifactEntry], limits: FileLimits) -> list[dict[str, object]]:
        """Returns Harbor's manifest."""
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
        """No further one is begun once they have used an allowance between them."""
        links, collected, inventory = Links(SandboxFiles(self._source)), self._collected, self._inventory
        most_bytes, most_items = collected.spool.tell() + limits.total_bytes, len(inventory.items) + limits.count
        saved = list(entries)
        while self._outward_links:
            path, (entry, member) = self._outward_links.popitem()
            links.headers[path] = member
            target = await links.follow(path, Reader(inventory.agent_is_root, member.uid))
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
