"""Gives a separate verifier the artifacts.

A link among them must show the verifier what it showed the agent, and never a file that only the verifier has. So one
that leaves its artifact is followed among the agent's files, and leads to a copy of what is found there.
"""

import hashlib
import tarfile
from collections.abc import Iterable

from trialyard.domain.tasks.compose import MAIN
from trialyard.domain.values import plural, storable
from trialyard.formats.outputs import artifacts
from trialyard.formats.outputs.artifacts import LINKED, ArtifactEntry, ArtifactTransfer, is_within
from trialyard.runner.files.links import FileTree, LinkResolver, LinkTarget, ReadRights

_NAMED_LINKS = 3
_CUT = (
    f"the verifier got only the first {artifacts.MAX_TRANSFER_BYTES:,} bytes "
    f"or {artifacts.MAX_TRANSFER_FILES:,} files of artifacts"
)


class HandOver:
    """Copies artifacts from the agent's files into a transfer for the verifier's sandbox."""

    def __init__(
        self, transfer: ArtifactTransfer, agents: FileTree, verifiers: FileTree, *, agent_is_root: bool
    ) -> None:
        self._transfer = transfer
        self._entries: list[ArtifactEntry] = []
        self._agents, self._verifiers = agents, verifiers
        self._agent_is_root = agent_is_root
        self._in_agents = LinkResolver(agents)
        self._in_verifiers = LinkResolver(verifiers, avoids=self._will_be_replaced)
        self._copied: list[str] = []
        self._same: dict[tuple[str, str], bool] = {}

    async def run(self, entries: list[ArtifactEntry]) -> list[str]:
        """Copy those artifacts, and return notes for the attempt."""
        self._entries = sorted(entries, key=lambda entry: entry.source.count("/"))
        transfer, dropped = self._transfer, []
        for entry in self._entries:
            above = [place for place in transfer.outward_links if is_within(entry.source, place)]
            if entry.service == MAIN and any(transfer.outward_links[place][0].service == MAIN for place in above):
                # It comes with that link.
                continue
            for place in above:
                del transfer.outward_links[place]
            await self._copy(entry, ReadRights(is_root=True))
        while transfer.outward_links:
            place, (entry, member) = transfer.outward_links.popitem()
            if target := await self._target(place, entry, member):
                transfer.link(place, member, target)
            elif not entry.under:
                dropped.append(place)
        return [*([_CUT] if transfer.cut else []), *([_about(dropped)] if dropped else [])]

    async def _copy(self, entry: ArtifactEntry, rights: ReadRights) -> None:
        transfer, closed = self._transfer, ""

        def take(member: tarfile.TarInfo, chunks: Iterable[bytes]) -> bool:
            nonlocal closed
            # A tar has all that is in a folder right after that folder.
            if not (closed and is_within(member.name, closed)):
                closed = "" if rights.may_read(member) else member.name
            return transfer.add(entry, member, chunks, withheld=bool(closed))

        await self._agents.read(entry, take)
        if transfer.hard_links and entry.exclude and not transfer.cut:
            await self._agents.read(entry, transfer.add_for_hard_links)
        transfer.hard_links.clear()

    async def _target(self, place: str, entry: ArtifactEntry, member: tarfile.TarInfo) -> str | None:
        """Return where the link is to lead in the verifier's sandbox."""
        if member.linkname == "/dev/null":
            return member.linkname
        # The agent may be able to put a link into another service, but cannot read that service's files.
        if entry.service != MAIN:
            return None
        path, rights = place.removeprefix(entry.under), ReadRights(self._agent_is_root, member.uid)
        self._in_agents.headers[path] = member
        if (target := await self._in_agents.follow(path, rights)) is None:
            return None
        if target.is_folder and path == entry.source:
            # A link cannot take the place of a folder that has files.
            self._transfer.empty_first(place)
        if artifacts.is_artifact(target.path, self._entries) and not artifacts.reaches_verifiers_folders(target.path):
            return target.path
        # A program, such as a virtual environment's interpreter, may work only from its own place.
        if await self._verifier_has_the_same(direct := artifacts.place_of(path, member.linkname), target):
            return direct
        if not any(is_within(target.path, each) for each in self._copied):
            self._copied.append(target.path)
            self._transfer.empty_first(LINKED)
            await self._copy(ArtifactEntry(target.path, under=LINKED), rights)
        return LINKED + target.path

    def _will_be_replaced(self, path: str) -> bool:
        return artifacts.reaches_verifiers_folders(path) or any(is_within(path, each.source) for each in self._entries)

    async def _verifier_has_the_same(self, path: str, target: LinkTarget) -> bool:
        own = None if target.is_folder else await self._in_verifiers.follow(path, ReadRights(is_root=True))
        if own is None or own.is_folder:
            return False
        if (pair := (own.path, target.path)) not in self._same:
            size, digest = await _fingerprint(self._verifiers, own.path)
            self._same[pair] = (size, digest) == await _fingerprint(self._agents, target.path, size)
        return self._same[pair]


async def _fingerprint(files: FileTree, path: str, expected_size: int | None = None) -> tuple[int, bytes]:
    """Return a file's size and digest. A file of another size than the expected one is not read."""
    size, digest = -1, hashlib.sha256()

    def take(member: tarfile.TarInfo, chunks: Iterable[bytes]) -> bool:
        nonlocal size
        size = member.size
        for chunk in chunks if expected_size in (None, size) else ():
            digest.update(chunk)
        return False

    await files.read(ArtifactEntry(path), take)
    return size, digest.digest()


def _about(dropped: list[str]) -> str:
    named = ", ".join(storable(place) for place in sorted(dropped)[:_NAMED_LINKS])
    return f"the verifier did not get {plural(len(dropped), 'link')} that could not be followed, such as {named}"
