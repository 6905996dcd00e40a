"""The steps that take logs and artifacts out of a sandbox."""

import json
import posixpath
import tempfile
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from trialyard.domain.attempts.record import TRANSCRIPT_FILE
from trialyard.domain.attempts.verifications import Verification
from trialyard.domain.faults import TaskError
from trialyard.domain.redaction.redactor import Redactor
from trialyard.domain.tasks.compose import MAIN
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.outputs import artifacts
from trialyard.formats.outputs.artifacts import INVENTORY, Inventory
from trialyard.formats.outputs.collected import AGENT_LOGS, VERIFIER_LOGS, CollectedFiles
from trialyard.runner.attempt_sandbox import AttemptSandbox
from trialyard.runner.files.collect import ArtifactSaver, collect_logs, collect_one
from trialyard.runner.files.tars import IN_MEMORY_BYTES, packed
from trialyard.runner.plan.plan import Plan
from trialyard.runner.step_runner import RunningStep
from trialyard.runner.steps.tampering import private_folder
from trialyard.runner.steps.transcript import transcribe
from trialyard.sandbox.exec.downloads import read_file
from trialyard.sandbox.protocol import Sandbox, is_root, output_path


@contextmanager
def collecting(plan: Plan, redactor: Redactor | None = None) -> Iterator[CollectedFiles]:
    """Give an empty collection, in which no file can take the name of a step's output."""
    outputs = {step.output_file.removeprefix(plan.stage.folder) for step in plan.spec.record.steps if step.output_file}
    with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as spool:
        yield CollectedFiles(spool, plan.config.files, redactor or plan.redactor, {}, outputs)


@asynccontextmanager
async def paused_on_retry(step: RunningStep, sandbox: Sandbox) -> AsyncIterator[None]:
    """Pause the sandbox if the step has failed before: a file that shrinks while it is copied breaks the copy."""
    if step.follows_failure:
        await sandbox.set_paused(True)
    yield
    # If this try fails too, the sandbox stays paused for the next, or for the kill.
    if step.follows_failure:
        await sandbox.set_paused(False)


async def add_workdir(main: AttemptSandbox, collected: CollectedFiles) -> None:
    if (workdir := posixpath.normpath(main.plan.environment.workdir)) == "/":
        raise TaskError("the task has no workdir")
    collected.want({workdir: "work"})
    await collect_one(main.sandbox, collected, workdir)


async def add_artifacts(step: RunningStep, main: AttemptSandbox, collected: CollectedFiles, *, redacts: bool) -> None:
    """Collect the artifacts, before grading as in Harbor. One that is not there is the verifier's to judge."""
    plan, inventory = main.plan, Inventory(agent_is_root=is_root(main.plan.agent.user))
    if plan.task.separate and plan.stage.is_last:
        await main.sandbox.kill()
    entries = artifacts.entries(plan.task.artifacts, plan.environment.workdir)
    await _put_logs_in_place(step, main, entries, redacts=redacts)
    async with paused_on_retry(step, main.sandbox):
        manifest = await ArtifactSaver(main.source, collected, inventory).run(entries, plan.config.files)
    collected.add(artifacts.MANIFEST, plan.redactor.data(json.dumps(manifest, indent=2).encode()))
    _add_inventory(plan, collected, inventory)


async def add_logs(
    step: RunningStep,
    main: AttemptSandbox,
    collected: CollectedFiles,
    folders: dict[str, str],
    grader: AttemptSandbox,
    verification: Verification | None,
) -> None:
    """Collect those folders of the agent's sandbox, and the logs of the verifier's run if there is one."""
    verifier_logs: dict[str, str] = {}
    if verification:
        is_private = verification.private_logs
        verifier_logs = {private_folder(main, verification): "verifier"} if is_private else VERIFIER_LOGS
        if grader is main and not is_private:
            folders, verifier_logs = folders | verifier_logs, {}
    async with paused_on_retry(step, main.sandbox):
        cut = await collect_logs(main.sandbox, collected, folders, _transcript_files(main.plan)) if folders else set()
        inventory = Inventory(whole=artifacts.IMPLICIT not in cut)
        for path, member, kept in collected.seen:
            if path.startswith(f"{artifacts.IMPLICIT}/"):
                inventory.add(path, member, kept)
        if inventory.items or not inventory.whole:
            _add_inventory(main.plan, collected, inventory)
        if verifier_logs:
            await collect_logs(grader.sandbox, collected, verifier_logs)


async def add_service_logs(main: AttemptSandbox, collected: CollectedFiles) -> None:
    for name in composed.images if (composed := main.plan.environment.composed) else ():
        if log := await main.sandbox.service(name).log():
            collected.add(f"services/{name}.log", main.plan.redactor.data(log.encode()))


async def transcript_for_tests(step: RunningStep, main: AttemptSandbox, *, redacts: bool) -> dict[str, bytes]:
    """Return the transcript by its path under /logs, where Harbor has it when the tests run.

    It goes back to where its logs are, and redaction must not change a score. So `redacts` is only for an agent that
    has secrets which the sandbox does not.
    """
    if not main.plan.agent.profile.transcript:
        return {}
    with collecting(main.plan, None if redacts else Redactor()) as collected:
        async with paused_on_retry(step, main.sandbox):
            await collect_logs(main.sandbox, collected, AGENT_LOGS, _transcript_files(main.plan))
        transcribed = await transcribe(main, collected)
        return {TRANSCRIPT_FILE: transcribed.file.head(transcribed.file.size)} if transcribed else {}


async def _put_logs_in_place(
    step: RunningStep, main: AttemptSandbox, entries: list[artifacts.ArtifactEntry], *, redacts: bool
) -> None:
    """Write the agent's output and transcript to /logs/agent, if the task declares them as artifacts there."""

    def is_declared(path: str) -> bool:
        return any(entry.service == MAIN and entry.holds(f"/logs/{path}") for entry in entries)

    def add(tar: TarWriter) -> None:
        for path, content in logs.items():
            tar.data(f"logs/{path}", content)

    plan, output = main.plan, main.plan.agent.output_file
    logs = await transcript_for_tests(step, main, redacts=redacts) if is_declared(TRANSCRIPT_FILE) else {}
    if output and is_declared(output):
        logs[output] = await read_file(main.sandbox, output_path(plan.stage.named("agent")), plan.config.output_bytes)
    if logs:
        async with packed(add) as tar:
            # If the agent has put something else there, the verifier judges that.
            with suppress(TaskError):
                await main.sandbox.upload(tar)


def _transcript_files(plan: Plan) -> list[str]:
    return transcript.files if (transcript := plan.agent.profile.transcript) else []


def _add_inventory(plan: Plan, collected: CollectedFiles, inventory: Inventory) -> None:
    if plan.stage.current is None:
        inventory.workdir = plan.environment.workdir
        collected.add(INVENTORY, inventory.to_redacted_json(plan.redactor))
