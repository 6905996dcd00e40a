"""The steps that seal a sandbox and run its verifier."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import IO

from anyio.abc import TaskGroup

from trialyard.domain.attempts import StepName
from trialyard.formats import artifacts
from trialyard.runner.bench import Bench, Part, packed
from trialyard.runner.files import SandboxFiles
from trialyard.runner.hand_over import HandOver
from trialyard.runner.launch import RUN_FOLDER
from trialyard.runner.results import Results
from trialyard.runner.steps import RunningStep
from trialyard.sandbox import detached, housekeeping, inline
from trialyard.sandbox.head_start import HeadStart


class Grading(Part):
    def __init__(self, bench: Bench, results: Results) -> None:
        super().__init__(bench)
        self._results = results
        self._background: TaskGroup | None = None
        self._head_start: HeadStart | None = None

    @contextmanager
    def in_one_call(self, background: TaskGroup) -> Iterator[None]:
        """Within this, `seal` may leave its call open for `verify`."""
        self._background = background
        try:
            yield
        finally:
            self._background = None
            self._drop_head_start()

    async def seal(self, step: RunningStep, *, for_control: bool = False) -> None:
        self._drop_head_start()
        bench, folder, receipt = self._bench, await self._bench.assignment.task_folder(), self._bench.receipt("sealed")
        grader, logs = bench.grader, {}
        folders = [*grader.plan.tests_folders, "/logs/verifier", detached.state_folder(grader.plan.named("verify"))]
        if grader is bench.main:
            logs = await self._results.logs_for_tests()
            folders += [RUN_FOLDER] * self._plan.launch.has_folder
        elif not for_control:
            await self._hand_artifacts_over()
        async with packed(partial(grader.plan.write_tests, folder=folder, logs=logs)) as tests:
            # Tests must not arrive under the agent's network, nor logs be written by a script where it can put links.
            if logs or grader.plan.routes.agent != grader.plan.routes.verifier:
                await housekeeping.empty_folders(grader.sandbox, folders, receipt=receipt)
                await grader.enter("verify")
                await grader.sandbox.upload(tests)
            elif not await self._seal_with_head_start(folders, tests, receipt):
                await housekeeping.refill_folders(grader.sandbox, folders, tests, receipt=receipt)
                await grader.enter("verify")

    async def _seal_with_head_start(self, folders: list[str], tests: IO[bytes], receipt: str) -> bool:
        """Only where nothing is left to do between the seal and the verifier, and only at the first try.

        The two share their variables, and the seal runs programs that may be the agent's.
        """
        bench, command, agent = self._bench, self._verifier(), self._record.step(StepName.AGENT)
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
        self._head_start = HeadStart(bench.sandbox, first, second, self._background)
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
        return self._bench.grader is self._bench.main and not (self._record.background_processes or self._plan.composed)

    def _verifier(self) -> detached.Command:
        return replace(self._bench.grader.plan.verifier(), gathers_logs=self._is_simple)

    async def verify(self, step: RunningStep) -> None:
        grader = self._bench.grader
        step.record.output_file = grader.plan.verifier_output and self._plan.prefix + grader.plan.verifier_output
        ended = await grader.commands.run(step, self._verifier(), head_start=self._head_start)
        self._results.gathered = None if ended.timed_out else ended.logs
