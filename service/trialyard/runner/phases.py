"""The steps of an attempt, grouped into phases. An attempt and its control run take the same ones."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count

import anyio

from trialyard.agents.packages import FETCH_BUDGET
from trialyard.domain.attempts.policy import TIMEOUT_EXIT_CODE, Outcome, backoff
from trialyard.domain.attempts.record import StepName, StepOutcome
from trialyard.domain.attempts.verifications import Verification
from trialyard.domain.faults import TaskError
from trialyard.runner.actions import Actions
from trialyard.runner.agent_steps import AgentSteps
from trialyard.runner.context import AttemptContext, Part
from trialyard.runner.grading import Grading
from trialyard.runner.images import ImageSteps
from trialyard.runner.install import Installer
from trialyard.runner.regrade import Regrade
from trialyard.runner.results import Results
from trialyard.runner.steps import RunningStep, StepFailedError, Steps
from trialyard.sandbox.protocol import NoRoomError, SandboxEndedError

Action = Callable[[RunningStep], Awaitable[None]]

_LEAST_TRIES = 3


class Phases(Part):
    """Each method skips the steps that an earlier worker finished, and raises StepFailedError."""

    def __init__(self, bench: AttemptContext, cancel: Callable[[], None]) -> None:
        super().__init__(bench)
        assignment, rules = bench.assignment, bench.rules
        self._task = assignment.task
        self._rules = rules
        self._assignment = assignment
        label = "control run: " if assignment.control else ""
        self._steps = Steps(self._record, bench.log, self._plan.redactor, rules.output_bytes, bench.backend.ping, label)
        self._installer = Installer(assignment, self._plan, rules, bench.backend)
        self._agent = AgentSteps(bench, cancel)
        self._results = Results(bench, self._agent)
        self._grading = Grading(bench, self._results)
        self._do = Actions(bench)
        self._images = ImageSteps(bench, self._installer)
        # Launching a command, stopping it and reading what is left each have the housekeeping budget.
        self._slack = 3 * rules.housekeeping_budget

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Around every phase that needs the sandbox's proxy to be followed."""
        async with anyio.create_task_group() as self._background:
            self._background.start_soon(self._agent.follow_proxy)
            yield
            self._background.cancel_scope.cancel()

    async def make_sandbox(self) -> None:
        steps, do = self._steps, self._do
        await self.housekeep(StepName.PREPARE, do.prepare)
        plan = self._plan
        await steps.run(StepName.IMAGE, plan.image_budget, self._images.fetch)
        if plan.installs:
            await steps.run(StepName.INSTALL, FETCH_BUDGET, self._installer.run)
        if not self._record.done(StepName.START):
            async with steps.in_turn(self._rules.starts):
                await self.housekeep(StepName.START, do.start)
        if plan.composed:
            await steps.run(StepName.SERVICES, plan.image_budget, do.start_services, slack=self._slack)
        if (check := self._task.environment.healthcheck) or plan.image.has_healthcheck:
            await steps.run(StepName.HEALTHCHECK, plan.image_budget + (check.budget if check else 0), do.await_health)

    async def restore(self) -> Outcome | None:
        """For a regrade, in place of the sandbox's start and the agent. Returns an outcome that is carried over."""
        regrade = Regrade(self._bench)
        await self.housekeep(StepName.LOOK_UP, regrade.look_up)
        if self._record.verdict and self._record.verdict.carried_over:
            return self._record.verdict
        await self.make_sandbox()
        await self.housekeep(StepName.RESTORE, regrade.restore)
        return None

    async def set_up_stage(self) -> None:
        if not self._task.stages:
            return
        if self._record.stage is None:
            self._bench.enter_stage(self._task.stages[0].name)
        check = self._plan.stage.healthcheck if self._plan.stage else None
        budget = self._plan.script_budget + (check.budget if check else 0)
        await self._steps.run(StepName.STAGE_SETUP, budget, self._do.set_up_stage, slack=self._slack)

    async def enter_next_stage(self, outcome: Outcome) -> None:
        if self._plan.task.separate:
            await self.retry_step(StepName.VERIFIER_REMOVE, self._do.remove_verifier)
        self._record.end_stage(outcome)
        self._bench.enter_stage(self._task.stages[self._assignment.stage_number + 1].name)

    async def run_agent(self) -> Outcome | None:
        """Returns the outcome, if the agent's run alone decides it."""
        plan, agent, record = self._plan, self._agent, self._record
        if plan.sets_up_agent:
            await self.housekeep(StepName.AGENT_SETUP, agent.set_up)
        await self._steps.run(StepName.AGENT, plan.agent_budget, agent.run, slack=self._slack)
        if plan.routes.relays:
            await self.retry_step(StepName.REVOKE, agent.revoke)
        if fault := agent.disk_fault() or agent.provider_fault():
            return Outcome.of_fault(fault)
        if record.timed_out or not plan.policy.spares_background_processes:
            await self.retry_step(StepName.STOP, agent.stop)
        await self._keep_workdir()
        if plan.is_probe:
            await self.retry_step(StepName.VERIFY, agent.judge_probe)
            return record.verdict
        return Outcome.zero() if record.timed_out and plan.policy.overrun_scores_zero else None

    async def _keep_workdir(self) -> None:
        """A failure changes no outcome."""
        tried = (keep := self._record.step(StepName.KEEP)) is not None and keep.finished_at is not None
        if self._assignment.setup.keep_workdir and self._record.step(StepName.AGENT) and not tried:
            try:
                await self.housekeep(StepName.KEEP, self._results.keep_workdir)
            except StepFailedError as failure:
                self._record.notes.append(f"the workdir was not kept: {failure}")

    async def rebuild(self) -> Outcome | None:
        """Returns the outcome, if the rebuild overran."""
        plan = self._plan
        command = plan.may_rebuild and plan.rebuild(plan.instruction(await self._assignment.task_folder()))
        if command:
            action = partial(self._agent.rebuild, command=command)
            await self._steps.run(StepName.REBUILD, command.budget, action, slack=self._slack)
        if (step := self._record.step(StepName.REBUILD)) and step.outcome is StepOutcome.TIMED_OUT:
            return self.overran()
        if command or plan.demotes_agent:
            await self.retry_step(StepName.HAND_BACK, self._agent.hand_back)
        return None

    async def run_hooks(self) -> None:
        for name, action in (
            (StepName.HOOKS, self._do.run_hooks),
            (StepName.SERVICE_HOOKS, self._do.run_service_hooks),
        ):
            if hooks := self._plan.hooks(in_main=name is StepName.HOOKS):
                await self._steps.run(name, sum(hook.budget for _, hook in hooks), action, slack=self._slack)

    async def prepare_grading(self) -> None:
        plan = self._plan
        if plan.composed and plan.task.separate:
            await self.retry_step(StepName.SERVICES_UP, partial(self._do.check_services, self._bench.main))
        await self.run_hooks()
        if plan.gathers_artifacts:
            await self.retry_step(StepName.ARTIFACTS, self._results.gather_artifacts)
        if plan.task.separate:
            await self.retry_step(StepName.VERIFIER_IMAGE, self._images.fetch_verifiers, plan.task.separate.budget)
            budget = self._rules.housekeeping_budget + (plan.task.separate.budget if plan.task.separate.compose else 0)
            async with self._steps.in_turn(self._rules.starts):
                await self.retry_step(StepName.VERIFIER_START, self._do.start_verifier, budget)

    async def verify(self, blank: Verification) -> Verification:
        """Run the verifier once. Returns `blank` filled in, or the same run as an earlier worker began it."""
        record, grader = self._record, self._bench.grader
        if (verification := record.verification) is None:
            record.verifications.append(verification := blank)
        with self._grading.in_one_call(self._background):
            await self.retry_step(StepName.SEAL, partial(self._grading.seal, verification))
            verify = partial(self._grading.verify, verification)
            await self._steps.run(StepName.VERIFY, self._plan.verifier_budget, verify, slack=self._slack)
        if grader.plan.composed:
            await self.retry_step(StepName.SERVICES_STILL_UP, partial(self._do.check_services, grader))
        await self.retry_step(StepName.COLLECT, self._results.collect)
        return verification

    def overran(self) -> Outcome:
        """Record an overrun that scores 0."""
        self._record.timed_out, self._record.exit_code = True, TIMEOUT_EXIT_CODE
        return Outcome.zero()

    async def check_sandbox(self) -> None:
        """Raises SandboxEndedError unless the sandbox runs."""
        await self._bench.sandbox.check()

    async def salvage(self) -> None:
        """After an early end: stop everything, and keep what there is. A failure changes no outcome."""
        record, collect = self._record, self._record.step(StepName.COLLECT)
        if not record.done(StepName.START) or (collect and collect.outcome not in (None, StepOutcome.CANCELLED)):
            return
        try:
            await self.housekeep(StepName.KILL, self._do.kill)
            if self._plan.routes.relays and record.step(StepName.AGENT) and not record.done(StepName.REVOKE):
                with suppress(StepFailedError):
                    await self.housekeep(StepName.REVOKE, self._agent.revoke)
            await self._keep_workdir()
            await self.housekeep(StepName.COLLECT, self._results.collect)
        except StepFailedError as failure:
            record.notes.append(f"files were not collected: {failure}")

    async def end_cancelled(self) -> None:
        """End the steps that a cancel left open, and the command that was running."""
        record, log = self._record, self._bench.log
        command = next((step for step in record.steps if step.deadline and not step.finished_at), None)
        record.end_open_steps(StepOutcome.CANCELLED, log.size, but=command)
        if command is not None:
            with suppress(StepFailedError):
                await self.housekeep(StepName.KILL, self._do.kill)
                await self.housekeep(StepName(command.name), self._do.read_rest)
            record.end_open_steps(StepOutcome.CANCELLED, log.size)

    async def discard(self) -> None:
        """Remove the sandboxes, as part of some step. Raises InfrastructureError."""
        if self._record.step(StepName.START):
            await self._do.remove()

    async def housekeep(self, name: StepName, action: Action) -> None:
        await self._steps.run(name, self._rules.housekeeping_budget, action)

    async def retry_step(self, name: StepName, action: Action, budget: float | None = None) -> None:
        """Once the agent has run, a step that fails is tried again rather than the whole attempt."""
        began, patience = anyio.current_time(), self._rules.patience(self._record)
        for tries in count(1):
            try:
                await self._steps.run(name, budget or self._rules.housekeeping_budget, action)
                return
            except StepFailedError as failure:
                exhausted = tries >= _LEAST_TRIES and anyio.current_time() - began > patience.given(failure.cause)
                if exhausted or isinstance(failure.cause, SandboxEndedError | TaskError | NoRoomError):
                    raise
            await anyio.sleep(backoff(min(tries, _LEAST_TRIES), self._rules.retry_delay))
