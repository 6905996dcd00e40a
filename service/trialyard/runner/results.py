"""The steps that take files out of a sandbox, and read the reward and the transcript from them."""

import io
import json
import posixpath
import tempfile
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress

from trialyard.domain.attempts.policy import Outcome
from trialyard.domain.attempts.record import TRANSCRIPT_FILE, StepName, StepOutcome
from trialyard.domain.attempts.rewards import NoHeadlineError, parse_rewards, redact_keys
from trialyard.domain.attempts.usage import Usage
from trialyard.domain.attempts.verifications import Verification
from trialyard.domain.faults import Fault, FaultKind, InfrastructureError, TaskError
from trialyard.domain.redaction.redactor import Redactor
from trialyard.domain.tasks.compose import MAIN
from trialyard.domain.values import now, shorten
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.outputs import artifacts
from trialyard.formats.outputs.artifacts import INVENTORY, Inventory
from trialyard.formats.outputs.collected import AGENT_LOGS, ARTIFACTS, VERIFIER_LOGS, CollectedFiles
from trialyard.runner import tampering
from trialyard.runner.agent_steps import AgentSteps
from trialyard.runner.collect import collect_logs, collect_one, read_file
from trialyard.runner.context import IN_MEMORY_BYTES, AttemptContext, Part
from trialyard.runner.saving import Saving
from trialyard.runner.signs import weigh_signs
from trialyard.runner.steps import RunningStep
from trialyard.runner.transcript import Transcriber
from trialyard.sandbox.exec.detached import output_path
from trialyard.sandbox.protocol import FileSource, SandboxEndedError

_WORK = "work"


class Results(Part):
    def __init__(self, bench: AttemptContext, agent: AgentSteps) -> None:
        super().__init__(bench)
        self._agent = agent
        self.gathered: FileSource | None = None
        """What came with the verifier's end, for the next `collect` alone."""

    @property
    def _transcriber(self) -> Transcriber:
        return Transcriber(self._bench.assignment, self._plan, self._bench.rules)

    @property
    def _transcript_files(self) -> list[str]:
        return transcript.files if (transcript := self._plan.profile.transcript) else []

    @contextmanager
    def _collecting(self, folders: Mapping[str, str], redactor: Redactor | None = None) -> Iterator[CollectedFiles]:
        reserved = {step.output_file.removeprefix(self._plan.prefix) for step in self._record.steps if step.output_file}
        with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as spool:
            yield CollectedFiles(spool, self._bench.rules.files, redactor or self._plan.redactor, folders, reserved)

    @asynccontextmanager
    async def _holding_still(self, name: StepName) -> AsyncIterator[None]:
        """After a try that failed: a file that shrinks while the engine copies it breaks the whole copy."""
        if all(step.outcome is not StepOutcome.FAILED for step in self._record.tries(name)):
            yield
            return
        await self._bench.sandbox.set_paused(True)
        yield
        # If this try fails too, the sandbox stays paused for the next, or for the kill.
        await self._bench.sandbox.set_paused(False)

    async def _store(self, kind: str, collected: CollectedFiles) -> None:
        """A stage's files go under its folder, but for the proxy's, which cover all stages."""
        record = self._record
        blob = await self._bench.journal.store_files(self._plan.named(kind), collected.spool) if collected.files else ""
        files = {file.path: file for file in record.files}
        for file in collected.files.values():
            path = self._plan.prefix * ("/" in file.path) + file.path
            files[path] = file.model_copy(update={"blob": blob, "path": path})
        record.files = list(files.values())
        record.files_cut |= collected.cut
        record.notes += [note for note in collected.notes if note not in record.notes]

    async def keep_workdir(self, step: RunningStep) -> None:
        """Before the tests come in, and before they change it."""
        if (workdir := posixpath.normpath(self._plan.workdir)) == "/":
            raise TaskError("the task has no workdir")
        with self._collecting({workdir: _WORK}) as collected:
            await collect_one(self._bench.sandbox, collected, workdir)
            await self._store(_WORK, collected)

    async def logs_for_tests(self) -> dict[str, bytes]:
        """Under Harbor the transcript is there when the tests run, and some grade it."""
        used = TRANSCRIPT_FILE in self._bench.assignment.task.logs_used_by_tests
        return await self._transcript(StepName.SEAL) if used else {}

    async def _transcript(self, step: StepName) -> dict[str, bytes]:
        if not self._plan.profile.transcript:
            return {}
        # It goes back to where its logs are, and redaction must not change a score. An agent on the host may have
        # secrets that the sandbox does not.
        with self._collecting(AGENT_LOGS, None if self._plan.profile.on_host else Redactor()) as collected:
            async with self._holding_still(step):
                await collect_logs(self._bench.sandbox, collected, AGENT_LOGS, self._transcript_files)
            transcribed = await self._transcriber.read(self._bench.sandbox, collected)
            return {TRANSCRIPT_FILE: transcribed.file.head(transcribed.file.size)} if transcribed else {}

    async def _put_logs_in_place(self, entries: list[artifacts.ArtifactEntry]) -> None:
        """The agent's output and transcript are not under /logs/agent, where a task may declare them as artifacts."""
        plan, sandbox = self._plan, self._bench.sandbox

        def declared(path: str) -> bool:
            return any(entry.service == MAIN and entry.holds(f"/logs/{path}") for entry in entries)

        logs = await self._transcript(StepName.ARTIFACTS) if declared(TRANSCRIPT_FILE) else {}
        if plan.agent_output and declared(plan.agent_output):
            logs[plan.agent_output] = await read_file(
                sandbox, output_path(plan.named("agent")), self._bench.rules.output_bytes
            )
        if logs:
            tar = TarWriter(packed := io.BytesIO(), time.time())
            for path, content in logs.items():
                tar.data(f"logs/{path}", content)
            tar.end()
            # If the agent has put something else there, the verifier judges that.
            with suppress(TaskError):
                await sandbox.upload(packed)

    async def gather_artifacts(self, step: RunningStep) -> None:
        """Before grading, as in Harbor. One that is not there is the verifier's to judge."""
        sandbox, inventory = self._bench.sandbox, Inventory(agent_is_root=self._plan.agent_is_root)
        if self._plan.task.separate and self._plan.is_last:
            await sandbox.kill()
        await self._put_logs_in_place(entries := artifacts.entries(self._plan.task.artifacts, self._plan.workdir))
        with self._collecting({}) as collected:
            async with self._holding_still(StepName.ARTIFACTS):
                saving = Saving(self._bench.main.source, collected, inventory)
                manifest = await saving.run(entries, self._bench.rules.files)
            collected.add(artifacts.MANIFEST, self._plan.redactor.data(json.dumps(manifest, indent=2).encode()))
            self._add_inventory(collected, inventory)
            await self._store("artifacts", collected)

    def _add_inventory(self, collected: CollectedFiles, inventory: Inventory) -> None:
        if self._plan.stage is None:
            inventory.workdir = self._plan.workdir
            collected.add(INVENTORY, inventory.to_redacted_json(self._plan.redactor))

    async def collect(self, step: RunningStep) -> None:
        """After a further run of the verifier, its files take the place of the earlier run's."""
        record, bench, is_first = self._record, self._bench, self._record.run == 0
        source, self.gathered = self.gathered or bench.sandbox, None
        # Until the seal, what lies in /logs/verifier is the agent's.
        verification = record.verification if record.done(StepName.SEAL) else None
        private = tampering.private_folder(bench, verification) if verification and verification.private_logs else None
        verifiers = {private: "verifier"} if private else VERIFIER_LOGS
        in_one_call = verification is not None and bench.grader is bench.main and not private
        folders = AGENT_LOGS | ({} if record.done(StepName.ARTIFACTS) else ARTIFACTS) if is_first else {}
        folders |= verifiers if in_one_call else {}
        with self._collecting(folders) as collected:
            async with self._holding_still(StepName.COLLECT):
                cut = await collect_logs(source, collected, folders, self._transcript_files) if folders else set()
                self._list_implicit_artifacts(collected, is_whole=artifacts.IMPLICIT not in cut)
                if verification and not in_one_call:
                    await collect_logs(bench.grader.sandbox, collected, verifiers)
            await self._add_proxy_log(collected)
            await self._add_service_logs(collected)
            if transcribed := await self._transcriber.read(bench.sandbox, collected) if is_first else None:
                collected.add_range(TRANSCRIPT_FILE, transcribed.file.offset, transcribed.file.size)
            if verification:
                record.files = [
                    file for file in record.files if not file.path.startswith(f"{self._plan.prefix}verifier/")
                ]
            if verification and record.outcome is None:
                record.verdict = await self._grade(step, verification, collected)
            await self._store("files" if is_first else f"files{record.run}", collected)
        if transcribed:
            record.transcript = transcribed.summary
        if transcribed and transcribed.usage and not (record.usage and record.usage.source == "proxy"):
            record.usage = Usage.total(filter(None, [record.usage, transcribed.usage]))

    def _list_implicit_artifacts(self, collected: CollectedFiles, *, is_whole: bool) -> None:
        inventory = Inventory(whole=is_whole)
        for path, member, kept in collected.seen:
            if path.startswith(f"{artifacts.IMPLICIT}/"):
                inventory.add(path, member, kept)
        if inventory.items or not inventory.whole:
            self._add_inventory(collected, inventory)

    async def _add_service_logs(self, collected: CollectedFiles) -> None:
        for name in self._plan.composed.images if self._plan.composed else ():
            if log := await self._bench.sandbox.service(name).log():
                collected.add(f"services/{name}.log", self._plan.redactor.data(log.encode()))

    async def _add_proxy_log(self, collected: CollectedFiles) -> None:
        files = self._agent.host_run.watch.ledger.files(whole=False) if self._plan.profile.on_host else {}
        if watch := self._bench.watch:
            try:
                whole = await watch.read_to_end()
            except InfrastructureError as error:
                # If the proxy died under the verifier, the tests may have failed for that.
                if isinstance(error, SandboxEndedError) and self._record.outcome is None:
                    raise
                whole = False
            self._record.egress = watch.ledger.egress(whole=whole)
            files |= watch.ledger.files(whole=whole)
        for path, data in files.items():
            collected.add(path, data)

    async def _grade(self, step: RunningStep, verification: Verification, collected: CollectedFiles) -> Outcome:
        """Returns the verdict of this run alone, and completes the record of it."""
        redact, reward_key = self._plan.redactor.text, self._bench.assignment.pin.reward_key
        try:
            if verification.problem:
                raise TaskError(verification.problem)
            rewards = parse_rewards(collected.reward_files, reward_key)
            verdict = Outcome.graded(redact_keys(rewards, redact, reward_key), reward_key=reward_key)
        except TaskError as error:
            message = shorten(redact(str(error)), 500)
            verdict = Outcome.of_fault(Fault(kind=FaultKind.TASK, step=StepName.VERIFY, message=message))
            # Rewards with no headline may be those of a pass, so no experiment can make a 0 of them.
            verification.problem = None if isinstance(error, NoHeadlineError) else message
        verification.reward = verdict.reward
        if verification.is_guarded and (verdict.reward != 0 or self._bench.assignment.control):
            async with self._holding_still(StepName.COLLECT):
                verification.changed_files = await tampering.changed_files(self._bench, step, verification)
        await weigh_signs(self._bench, verification, collected)
        verification.finished_at = now()
        return verdict
