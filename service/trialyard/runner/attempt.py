"""The order of an attempt's steps, and what each ending means under the job's policy."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from itertools import count

import anyio

from trialyard.agents.packages import FETCH_BUDGET
from trialyard.domain.attempts import StepName, StepOutcome
from trialyard.domain.faults import Fault, FaultKind, TaskError
from trialyard.domain.policy import TIMEOUT_EXIT_CODE, Outcome, backoff
from trialyard.domain.stages import combine, earned_before, lets_go_on
from trialyard.runner.actions import Actions
from trialyard.runner.agent_steps import AgentSteps
from trialyard.runner.assignment import Assignment, Journal, Rules
from trialyard.runner.bench import Bench, Part
from trialyard.runner.grading import Grading
from trialyard.runner.images import Images
from trialyard.runner.install import Installer
from trialyard.runner.regrade import Regrade
from trialyard.runner.results import Results
from trialyard.runner.steps import RunningStep, StepFailedError, Steps
from trialyard.sandbox.protocol import Backend, NoRoomError, SandboxEndedError

_Action = Callable[[RunningStep], Awaitable[None]]

_LEAST_TRIES = 3
# No control could tell whether an agent broke these, and a task's fault must not become a zero.
_TASKS_OWN_STEPS = (
    StepName.STAGE_SETUP,
    StepName.AGENT_SETUP,
    StepName.SERVICE_HOOKS,
    StepName.ARTIFACTS,
    StepName.VERIFIER_IMAGE,
    StepName.VERIFIER_START,
)


class Attempt(Part):
    def __init__(self, assignment: Assignment, rules: Rules, backend: Backend, journal: Journal) -> None:
        super().__init__(bench := Bench(assignment, rules, backend, journal))
        self._task = assignment.task
        self._rules = rules
        self._assignment = assignment
        self._log = bench.log
        self._steps = Steps(self._record, self._log, self._plan.redactor, rules.output_bytes, backend.ping)
        self._installer = Installer(assignment, self._plan, rules, backend)
        self._agent = AgentSteps(bench, self.cancel)
        self._results = Results(bench, self._agent)
        self._grading = Grading(bench, self._results)
        self._do = Actions(bench, self._grading)
        self._images = Images(bench, self._installer)
        self._background = anyio.create_task_group()
        self._playing = anyio.CancelScope()
        self._controlling = anyio.CancelScope()
        # Launching a command, stopping it and reading what is left each have the housekeeping budget.
        self._slack = 3 * rules.housekeeping_budget

    def cancel(self) -> None:
        """End the attempt and clean up. Cancelling `run` instead leaves it for another worker."""
        self._playing.cancel()
        self._controlling.cancel()

    async def run(self) -> Outcome:
        record = self._record
        async with self._background as background:
            background.start_soon(self._log.keep_flushing)
            async with anyio.create_task_group() as watching:
                watching.start_soon(self._agent.follow_proxy)
                outcome = record.outcome = record.outcome or self._concluded(await self._decide())
                await self._salvage()
                watching.cancel_scope.cancel()
            if outcome.fault and outcome.fault.kind is FaultKind.AGENT and not outcome.carried_over:
                outcome = record.outcome = self._concluded(await self._rule_out_the_task(outcome.fault))
            await self._remove()
            await self._log.flush()
            background.cancel_scope.cancel()
        return self._with_likely_causes(outcome)

    async def _decide(self) -> Outcome:
        with self._playing:
            try:
                return await self._play()
            except StepFailedError as failure:
                return Outcome.of_fault(self._blame(failure))
        return await self._cancelled()

    async def _play(self) -> Outcome:
        if self._assignment.saved:
            return await self._regrade()
        await self._make_sandbox()
        while True:
            if self._task.stages:
                await self._set_up_stage()
            outcome = await self._run_agent() or await self._rebuild() or await self._grade()
            if not self._goes_on(outcome):
                return outcome
            if self._plan.task.separate:
                await self._insist(StepName.VERIFIER_REMOVE, self._do.remove_verifier)
            self._record.end_stage(outcome)
            self._bench.enter_stage(self._task.stages[self._assignment.stage_number + 1].name)

    async def _regrade(self) -> Outcome:
        regrade = Regrade(self._bench)
        await self._housekeep(StepName.LOOK_UP, regrade.look_up)
        if self._record.verdict and self._record.verdict.carried_over:
            return self._record.verdict
        await self._make_sandbox()
        await self._housekeep(StepName.RESTORE, regrade.restore)
        return await self._grade()

    def _goes_on(self, outcome: Outcome) -> bool:
        record, stage = self._record, self._plan.stage
        was_verified = record.done(StepName.COLLECT) and not record.spend_limit_reached
        if stage is None or self._plan.is_last or outcome.rewards is None or not was_verified:
            return False
        return lets_go_on(stage, outcome.rewards)

    def _concluded(self, last: Outcome) -> Outcome:
        """The attempt's outcome, from that of the stage at hand."""
        if self._record.stage is None:
            return last
        record, key = self._record, self._assignment.pin.reward_key
        record.end_stage(last)
        if earned := earned_before(record.stages):
            record.notes.append(f"the stage {record.stage} could not be set up after one that was not passed")
            return combine(self._task, record.stages, earned, forfeits=False, reward_key=key)
        cut_short = last.fault is not None or record.spend_limit_reached or not record.done(StepName.COLLECT)
        return combine(self._task, record.stages, last, forfeits=cut_short, reward_key=key)

    async def _set_up_stage(self) -> None:
        if self._record.stage is None:
            self._bench.enter_stage(self._task.stages[0].name)
        check = self._plan.stage.healthcheck if self._plan.stage else None
        budget = self._plan.script_budget + (check.budget if check else 0)
        await self._steps.run(StepName.STAGE_SETUP, budget, self._do.set_up_stage, slack=self._slack)

    async def _make_sandbox(self) -> None:
        plan, steps, do = self._plan, self._steps, self._do
        await self._housekeep(StepName.PREPARE, do.prepare)
        await steps.run(StepName.IMAGE, plan.image_budget, self._images.fetch)
        if plan.installs:
            await steps.run(StepName.INSTALL, FETCH_BUDGET, self._installer.run)
        if not self._record.done(StepName.START):
            async with self._steps.in_turn(self._rules.starts):
                await self._housekeep(StepName.START, do.start)
        if plan.composed:
            await steps.run(StepName.SERVICES, plan.image_budget, do.start_services, slack=self._slack)
        if (check := self._task.environment.healthcheck) or plan.image.has_healthcheck:
            await steps.run(StepName.HEALTHCHECK, plan.image_budget + (check.budget if check else 0), do.await_health)

    async def _run_agent(self) -> Outcome | None:
        """The outcome, if the agent's run alone decides it."""
        plan, agent, record = self._plan, self._agent, self._record
        if plan.sets_up_agent:
            await self._housekeep(StepName.AGENT_SETUP, agent.set_up)
        await self._steps.run(StepName.AGENT, plan.agent_budget, agent.run, slack=self._slack)
        if plan.routes.relays:
            await self._insist(StepName.REVOKE, agent.revoke)
        if fault := agent.excuse():
            return Outcome.of_fault(fault)
        if record.timed_out or not plan.policy.spares_background_processes:
            await self._insist(StepName.STOP, agent.stop)
        await self._keep_workdir()
        if plan.is_probe:
            await self._insist(StepName.VERIFY, agent.judge_probe)
            return record.verdict
        return Outcome.zero() if record.timed_out and plan.policy.overrun_scores_zero else None

    async def _keep_workdir(self) -> None:
        """A failure changes no outcome."""
        tried = (keep := self._record.step(StepName.KEEP)) is not None and keep.finished_at is not None
        if self._assignment.setup.keep_workdir and self._record.step(StepName.AGENT) and not tried:
            try:
                await self._housekeep(StepName.KEEP, self._results.keep_workdir)
            except StepFailedError as failure:
                self._record.notes.append(f"the workdir was not kept: {failure}")

    async def _rebuild(self) -> Outcome | None:
        plan = self._plan
        command = plan.may_rebuild and plan.rebuild(plan.instruction(await self._assignment.task_folder()))
        if command:
            action = partial(self._agent.rebuild, command=command)
            await self._steps.run(StepName.REBUILD, command.budget, action, slack=self._slack)
        if self._timed_out(StepName.REBUILD):
            return self._overran()
        if command or plan.demotes_agent:
            await self._insist(StepName.HAND_BACK, self._agent.hand_back)
        return None

    async def _grade(self) -> Outcome:
        plan, bench = self._plan, self._bench
        if plan.composed and plan.task.separate:
            await self._insist(StepName.SERVICES_UP, partial(self._do.check_services, bench.main))
        for name, action in (
            (StepName.HOOKS, self._do.run_hooks),
            (StepName.SERVICE_HOOKS, self._do.run_service_hooks),
        ):
            if hooks := plan.hooks(in_main=name is StepName.HOOKS):
                await self._steps.run(name, sum(hook.budget for _, hook in hooks), action, slack=self._slack)
        if plan.gathers_artifacts:
            await self._insist(StepName.ARTIFACTS, self._results.gather_artifacts)
        if plan.task.separate:
            await self._insist(StepName.VERIFIER_IMAGE, self._images.fetch_verifiers, plan.task.separate.budget)
            budget = self._rules.housekeeping_budget + (plan.task.separate.budget if plan.task.separate.compose else 0)
            async with self._steps.in_turn(self._rules.starts):
                await self._insist(StepName.VERIFIER_START, self._do.start_verifier, budget)
        with self._grading.in_one_call(self._background):
            await self._insist(StepName.SEAL, self._grading.seal)
            await self._steps.run(StepName.VERIFY, plan.verifier_budget, self._grading.verify, slack=self._slack)
        if bench.grader.plan.composed:
            await self._insist(StepName.SERVICES_STILL_UP, partial(self._do.check_services, bench.grader))
        if self._timed_out(StepName.VERIFY) and plan.policy.overrun_scores_zero:
            return self._overran()
        if self._timed_out(StepName.VERIFY):
            message = f"the verifier passed its budget of {plan.verifier_budget:g} s"
            return Outcome.of_fault(Fault(kind=FaultKind.TASK, step=StepName.VERIFY, message=message))
        await self._insist(StepName.COLLECT, self._results.collect)
        assert self._record.verdict is not None
        return self._record.verdict

    def _timed_out(self, name: StepName) -> bool:
        return (step := self._record.step(name)) is not None and step.outcome is StepOutcome.TIMED_OUT

    def _overran(self) -> Outcome:
        self._record.timed_out, self._record.exit_code = True, TIMEOUT_EXIT_CODE
        return Outcome.zero()

    async def _salvage(self) -> None:
        """After an early end: stop everything, and keep what there is. A failure changes no outcome."""
        collect = self._record.step(StepName.COLLECT)
        if not self._record.done(StepName.START) or (collect and collect.outcome not in (None, StepOutcome.CANCELLED)):
            return
        try:
            await self._housekeep(StepName.KILL, self._do.kill)
            if (
                self._plan.routes.relays
                and self._record.step(StepName.AGENT)
                and not self._record.done(StepName.REVOKE)
            ):
                with suppress(StepFailedError):
                    await self._housekeep(StepName.REVOKE, self._agent.revoke)
            await self._keep_workdir()
            await self._housekeep(StepName.COLLECT, self._results.collect)
        except StepFailedError as failure:
            self._record.notes.append(f"files were not collected: {failure}")

    async def _remove(self) -> None:
        try:
            if self._record.step(StepName.START):
                await self._housekeep(StepName.REMOVE, self._do.remove)
        except StepFailedError as failure:
            self._record.notes.append(f"the sandbox was left for the sweeper: {failure}")

    async def _housekeep(self, name: StepName, action: _Action) -> None:
        await self._steps.run(name, self._rules.housekeeping_budget, action)

    async def _insist(self, name: StepName, action: _Action, budget: float | None = None) -> None:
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

    async def _cancelled(self) -> Outcome:
        record = self._record
        command = next((step for step in record.steps if step.deadline and not step.finished_at), None)
        record.end_open_steps(StepOutcome.CANCELLED, self._log.size, but=command)
        if command is not None:
            with suppress(StepFailedError):
                await self._housekeep(StepName.KILL, self._do.kill)
                await self._housekeep(StepName(command.name), self._do.read_rest)
            record.end_open_steps(StepOutcome.CANCELLED, self._log.size)
        return Outcome.cancelled()

    def _blame(self, failure: StepFailedError) -> Fault:
        """What breaks inside the sandbox once the agent has run is the agent's, until the control says otherwise."""
        if not _came_from_inside(failure):
            return failure.fault
        if isinstance(failure.cause, SandboxEndedError):
            self._record.out_of_memory |= failure.cause.out_of_memory
        agent = self._record.step(StepName.AGENT)
        has_run = agent.deadline is not None if agent else self._record.agent_ran
        is_agents = has_run and failure.fault.step not in _TASKS_OWN_STEPS
        return failure.fault.model_copy(update={"kind": FaultKind.AGENT if is_agents else FaultKind.TASK})

    async def _rule_out_the_task(self, fault: Fault) -> Outcome:
        """An entrypoint or a verifier that fails by itself looks just like one that the agent broke."""
        start = self._record.step(StepName.START)
        failed = next(step for step in reversed(self._record.steps) if step.name == fault.step)
        assert start is not None
        lived = (
            (failed.started_at if fault.step == StepName.VERIFY else failed.finished_at) or start.started_at
        ) - start.started_at
        # With no entrypoint, nothing in an idle sandbox could end it.
        grading = fault.step in (StepName.SEAL, StepName.VERIFY)
        has_entrypoint = (self._bench.grader.plan if grading else self._plan).image.has_entrypoint
        idle = 1.2 * lived.total_seconds() + 1 if has_entrypoint else 0
        if not idle and not grading and fault.step != StepName.HOOKS:
            return Outcome.of_fault(fault)
        budget = (
            idle
            + self._plan.script_budget
            + sum(hook.budget for hook in self._plan.task.hooks)
            + self._plan.verifier_budget
        )
        with self._controlling:
            try:
                await self._steps.run(
                    StepName.CONTROL, budget, lambda step: self._do.control(step, fault.step, idle), slack=self._slack
                )
            except StepFailedError as failure:
                if not _came_from_inside(failure):
                    return Outcome.of_fault(failure.fault)
                fault = Fault(kind=FaultKind.TASK, step=fault.step, message=f"even with no agent, {failure}")
            return Outcome.of_fault(fault)
        return await self._cancelled()

    def _with_likely_causes(self, outcome: Outcome) -> Outcome:
        causes = list(self._task.caveats)
        if outcome.reward is not None and outcome.reward < 1:
            self._record.notes += causes
        if outcome.fault is None or outcome.fault.kind is not FaultKind.TASK or outcome.carried_over:
            return outcome
        if self._record.out_of_memory:
            causes.append("a process in the sandbox was killed for lack of memory")
        fault = outcome.fault.model_copy(update={"message": "; ".join([outcome.fault.message, *causes])})
        return Outcome.of_fault(fault)


def _came_from_inside(failure: StepFailedError) -> bool:
    cause = failure.cause
    return isinstance(cause, TaskError) or (isinstance(cause, SandboxEndedError) and cause.from_inside)
