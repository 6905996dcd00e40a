"""The steps that seal a sandbox and run its verifier."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO

from anyio.abc import TaskGroup

from trialyard.domain.attempts.record import StepName
from trialyard.domain.attempts.verifications import Verification
from trialyard.formats.harbor.staging import loopback_names
from trialyard.formats.outputs import artifacts
from trialyard.runner import tampering
from trialyard.runner.context import AttemptContext, Part, packed
from trialyard.runner.files import SandboxFiles
from trialyard.runner.fixtures import restore_fixtures
from trialyard.runner.hand_over import HandOver
from trialyard.runner.launch import RUN_FOLDER
from trialyard.runner.results import Results
from trialyard.runner.signs import SignScanner
from trialyard.runner.steps import RunningStep
from trialyard.sandbox.exec import detached, housekeeping, inline, private_logs
from trialyard.sandbox.exec.chained import ChainedExec


class Grading(Part):
    def __init__(self, bench: AttemptContext, results: Results) -> None:
        super().__init__(bench)
        self._results = results
        self._background: TaskGroup | None = None
        self._head_start: ChainedExec | None = None

    @contextmanager
    def in_one_call(self, background: TaskGroup) -> Iterator[None]:
        """Within this, `seal` may leave its call open for `verify`."""
        self._background = background
        try:
            yield
        finally:
            self._background = None
            self._drop_head_start()

    async def seal(self, verification: Verification, step: RunningStep) -> None:
        self._drop_head_start()
        bench, folder, receipt = self._bench, await self._bench.assignment.task_folder(), self._bench.receipt("sealed")
        grader, logs = bench.grader, {}
        await self._end_what_is_left(verification, receipt)
        await self._choose_private_logs(verification)
        await self._run_decoy(verification)
        # Where no agent has been, the tests are laid over those that the image has.
        is_touched = grader is bench.main and grader.plan.agent() is not None
        restores = is_touched and self._record.found_tests
        folders = grader.plan.tests_folders * is_touched
        folders += ["/logs/verifier", detached.state_folder(grader.plan.named("verify"))]
        if grader is bench.main:
            logs = await self._results.logs_for_tests()
            folders += [RUN_FOLDER] * self._plan.launch.has_folder
        else:
            await self._hand_artifacts_over()
        switches = grader.plan.routes.agent != grader.plan.routes.verifier
        async with packed(partial(grader.plan.write_tests, folder=folder, logs=logs)) as tests:
            # Tests must not arrive under the agent's network, nor logs be written by a script where it can put links.
            if logs or restores or switches or verification.is_guarded:
                await housekeeping.empty_folders(grader.sandbox, folders, receipt=receipt)
                await grader.enter("verify")
                if restores:
                    await restore_fixtures(bench, step)
                await grader.sandbox.upload(tests)
            elif not await self._seal_with_head_start(verification, folders, tests, receipt):
                await housekeeping.refill_folders(grader.sandbox, folders, tests, receipt=receipt)
                await grader.enter("verify")
        if verification.private_logs:
            await tampering.place_decoy(grader.sandbox, tampering.private_folder(bench, verification, decoy=True))
        if verification.is_guarded and verification.idle_sec:
            verification.changed_files += await tampering.watch_idle_tests(bench, step, verification.idle_sec)

    async def _end_what_is_left(self, verification: Verification, receipt: str) -> None:
        """Kill the processes of the verifier's last run, and the agent's too if this run is to be without them."""
        grader = self._bench.grader
        verifier = grader.plan.verifier() if self._record.run else None
        command = (verification.agent_stopped and grader.plan.agent()) or verifier
        if command:
            await detached.reap(grader.sandbox, command, unless=receipt)

    async def _choose_private_logs(self, verification: Verification) -> None:
        """Give the verifier private logs if anything else still runs. Even a task's service may act for the agent."""
        bench, record = self._bench, self._record
        if verification.private_logs is not None:
            return
        may_run = record.left_processes or record.background_processes or self._plan.image.has_entrypoint
        if bench.grader is not bench.main or not may_run or self._plan.agent() is None:
            verification.private_logs = False
            return
        others = await private_logs.find_others(bench.sandbox)
        if others is private_logs.Others.NONE:
            verification.private_logs = False
            return
        if detached.is_root(self._plan.verifier().user):
            verification.private_group = others is private_logs.Others.UNCONFINED
        else:
            verification.private_group = not await private_logs.can_lend_capability(bench.sandbox)
        verification.private_logs = True
        # An adopter has to know where the decoy is.
        await bench.log.checkpoint()

    async def _run_decoy(self, verification: Verification) -> None:
        if verification.decoy_sec and not verification.decoy_done:
            verification.changed_files = await tampering.run_decoy(self._bench, verification.decoy_sec)
            verification.decoy_done = True
            await self._bench.log.checkpoint()

    async def _seal_with_head_start(
        self, verification: Verification, folders: list[str], tests: IO[bytes], receipt: str
    ) -> bool:
        """Seal the sandbox and start the verifier in one call, if that is safe. Returns whether it is sealed.

        It is safe only at the first try, with nothing to do between the two, and with no variable that is the
        verifier's alone: the seal runs programs that may be the agent's.
        """
        bench, command, agent = self._bench, await self._verifier(verification), self._record.step(StepName.AGENT)
        if (
            self._background is None
            or not self._is_simple
            or not (agent and agent.deadline and detached.is_root(command.user))
            or self._plan.task.verifier.env
            or self._plan.routes.proxied
            or self._plan.routes.switches
            or len(self._record.tries(StepName.SEAL)) > 1
            or inline.listing(tests) is None
        ):
            return False
        first = housekeeping.refilling(folders, tests, receipt=receipt)
        second = command.first_script("run", bench.rules.output_bytes)
        self._head_start = ChainedExec(bench.sandbox, first, second, self._background)
        if not (sealed := await self._head_start.first_succeeds()):
            self._drop_head_start()
        return sealed

    def _drop_head_start(self) -> None:
        if self._head_start:
            self._head_start.close()
        self._head_start = None

    async def _hand_artifacts_over(self) -> None:
        """Straight from the agent's sandbox, so that no limit on what is kept, and no redaction, changes a score."""
        bench = self._bench
        entries = artifacts.entries(self._plan.task.artifacts, self._plan.workdir)
        agents, verifiers = SandboxFiles(bench.main.source), SandboxFiles(bench.grader.source)
        async with bench.grader.receiving(bench.receipt("restored")) as transfer:
            notes = await HandOver(transfer, entries, agents, verifiers, agent_is_root=self._plan.agent_is_root).run()
        self._record.notes += [note for note in map(self._plan.redactor.text, notes) if note not in self._record.notes]

    @property
    def _is_simple(self) -> bool:
        """One container, in which the agent has left nothing running."""
        left = self._record.background_processes or self._record.left_processes
        return self._bench.grader is self._bench.main and not (left or self._plan.composed)

    async def _verifier(self, verification: Verification) -> detached.Command:
        plan, is_private = self._bench.grader.plan, bool(verification.private_logs)
        if (command := plan.verifier()).env.get("no_proxy"):
            command = plan.verifier(loopback_names(await self._bench.tests_text()))
        folder = tampering.private_folder(self._bench, verification) if is_private else None
        command = replace(command, private_logs=folder, private_group=verification.private_group)
        return replace(command, gathers_logs=self._is_simple and not verification.is_guarded)

    async def verify(self, verification: Verification, step: RunningStep) -> None:
        grader, signs = self._bench.grader, SignScanner(verification, self._plan.redactor)
        step.record.output_file = grader.plan.verifier_output and self._plan.prefix + grader.plan.verifier_output
        command = await self._verifier(verification)
        ended = await grader.commands.run(step, command, head_start=self._head_start, observe=signs.feed)
        signs.end()
        self._results.gathered = None if ended.timed_out else ended.logs
        if self._record.passed_disk_allowance:
            verification.problem = f"the verifier wrote more than its disk allowance of {command.disk_mb:,} MB"
        elif ended.timed_out:
            verification.problem = f"the verifier passed its budget of {command.budget:g} s"
            verification.timed_out = True
        elif ended.unlinked:
            verification.problem = "/logs/verifier was replaced while the tests ran"
            verification.lost_private_logs = True
