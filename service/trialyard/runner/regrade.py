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
from trialyard.runner.context import Part
from trialyard.runner.files import SandboxFiles, Take
from trialyard.runner.hand_over import HandOver
from trialyard.runner.spec import Saved
from trialyard.runner.steps import RunningStep
from trialyard.sandbox.exec import detached

# It starts the note, because other notes end in a name that the agent chose.
_REDACTED = "with a secret redacted, the verifier got"


def unless_redacted(outcome: Outcome, notes: list[str]) -> Outcome:
    """A pass is a pass, but a regrade may fail for what redaction took out of the artifacts."""
    note = next((note for note in notes if note.startswith(_REDACTED)), None)
    if note is None or outcome.reward is None or outcome.reward >= 1:
        return outcome
    message = f"{note}, which may be why the trial failed; run it again to get a score"
    return Outcome.of_fault(Fault(kind=FaultKind.TASK, step=StepName.RESTORE, message=message))


class _SavedFiles:
    """The agent's files, as far as the first job kept them. A loss of ours must not become a 0."""

    def __init__(self, saved: Saved, inventory: Inventory) -> None:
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

    async def read(self, entry: artifacts.ArtifactEntry, take: Take) -> None:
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


class Regrade(Part):
    async def _saved(self) -> Saved:
        assert self._bench.assignment.saved is not None
        return await self._bench.assignment.saved()

    async def _files(self, saved: Saved) -> _SavedFiles:
        listed = INVENTORY in saved.files
        return _SavedFiles(
            saved, Inventory.model_validate_json(await saved.files[INVENTORY]()) if listed else Inventory()
        )

    async def look_up(self, step: RunningStep) -> None:
        if (saved := await self._saved()).stands:
            self._record.verdict = saved.stands
            self._record.notes.append("the first job never came to grade this trial, so its outcome stands")
        else:
            await self._files(saved)

    async def restore(self, step: RunningStep) -> None:
        files, box = await self._files(await self._saved()), self._bench.main
        async with box.receiving(detached.state_folder(f"{StepName.RESTORE}-emptied")) as transfer:
            notes = await HandOver(
                transfer, files.entries, files, SandboxFiles(box.source), agent_is_root=files.inventory.agent_is_root
            ).run()
        notes += [f"{_REDACTED} {shorten(path, 200)}" for path in sorted(files.redacted)[:20]]
        self._record.notes += notes
