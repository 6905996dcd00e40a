"""The steps of a regrade that take the agent's place."""

import tarfile
from pathlib import PurePosixPath

from trialyard.domain.attempts.policy import Outcome
from trialyard.domain.attempts.record import StepName
from trialyard.domain.faults import Fault, FaultKind, TaskError
from trialyard.domain.tasks.compose import MAIN
from trialyard.domain.values import shorten
from trialyard.formats.outputs import artifacts
from trialyard.formats.outputs.artifacts import INVENTORY, Inventory, InventoryItem
from trialyard.runner.attempt_sandbox import AttemptSandbox
from trialyard.runner.files.hand_over import HandOver
from trialyard.runner.files.links import EntryConsumer, SandboxFiles
from trialyard.runner.spec import SavedTrial
from trialyard.sandbox.protocol import state_folder

# It starts the note, because other notes end in a name that the agent chose.
_REDACTED = "with a secret redacted, the verifier got"


def unless_redacted(outcome: Outcome, notes: list[str]) -> Outcome:
    """Leave a regrade ungraded if it may have failed for what redaction took out of the artifacts."""
    note = next((note for note in notes if note.startswith(_REDACTED)), None)
    if note is None or outcome.reward is None or outcome.reward >= 1:
        return outcome
    message = f"{note}, which may be why the trial failed; run it again to get a score"
    return Outcome.of_fault(Fault(kind=FaultKind.TASK, step=StepName.RESTORE, message=message))


class _SavedFiles:
    """The agent's files, as far as the first job kept them. A loss of ours must not become a 0."""

    def __init__(self, saved: SavedTrial, inventory: Inventory) -> None:
        if not inventory.whole:
            raise TaskError("the first job's files passed a limit, so its artifacts may not be whole")
        self._saved = saved
        self.inventory = inventory
        self.entries = artifacts.entries(saved.artifacts, inventory.workdir)
        # All of them, since a name that was redacted may no longer show which artifact it is in.
        self.redacted = inventory.redacted_names()
        """The paths that the verifier gets otherwise than the agent left them."""
        self._items = {item.path: item for item in inventory.items if item.service == MAIN}
        self._parents = {str(parent) for path in self._items for parent in PurePosixPath(path).parents}
        for entry in self.entries:
            for item in inventory.of(entry):
                self._check(item)

    def _check(self, item: InventoryItem) -> None:
        if item.is_file and item.kept_as not in self._saved.files:
            raise TaskError(f"the first job did not keep all of {shorten(item.path, 200)}")

    async def header(self, path: str) -> tarfile.TarInfo | None:
        if path in self._items:
            return self._items[path].as_member(artifacts.ArtifactEntry(path))
        folder = tarfile.TarInfo(path)
        folder.type, folder.mode = tarfile.DIRTYPE, 0o755
        return folder if path in self._parents else None

    async def read(self, entry: artifacts.ArtifactEntry, take: EntryConsumer) -> None:
        link = ""
        # By their parts, so that all that is in a folder follows it, as in a tar.
        for item in sorted(self.inventory.of(entry), key=lambda item: item.path.split("/")):
            # Another artifact may have been reached through a link in this one.
            if link and artifacts.is_within(item.path, link):
                continue
            link = item.path if item.type == tarfile.SYMTYPE.decode() else ""
            self._check(item)
            data = await self._saved.files[item.kept_as]() if item.kept_as else b""
            if item.was_redacted(data):
                self.redacted.add(item.path)
            if not take(item.as_member(entry, len(data)), [data]):
                return


async def open_saved_files(saved: SavedTrial) -> _SavedFiles:
    """Read the list of what was saved. Raises TaskError unless the artifacts were kept whole."""
    read = saved.files.get(INVENTORY)
    return _SavedFiles(saved, Inventory.model_validate_json(await read()) if read else Inventory())


async def restore(saved: SavedTrial, target: AttemptSandbox) -> list[str]:
    """Copy the saved artifacts into the verifier's sandbox. Returns notes for the attempt."""
    files = await open_saved_files(saved)
    async with target.receiving(state_folder(f"{StepName.RESTORE}-emptied")) as transfer:
        hand_over = HandOver(transfer, files, SandboxFiles(target.source), agent_is_root=files.inventory.agent_is_root)
        notes = await hand_over.run(files.entries)
    return notes + [f"{_REDACTED} {shorten(path, 200)}" for path in sorted(files.redacted)[:20]]
