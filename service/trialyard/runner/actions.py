"""The steps that make, set up and remove sandboxes. `phases` decides which run."""

from functools import partial

from trialyard.domain.attempts.record import StepName, StepOutcome
from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.compose import MAIN
from trialyard.formats.harbor import pre_artifacts
from trialyard.formats.uploads import declared_storage_mb
from trialyard.runner.context import AttemptContext, AttemptSandbox, Part, packed
from trialyard.runner.fixtures import restore_fixtures
from trialyard.runner.overlay import lay_over
from trialyard.runner.plan import Plan
from trialyard.runner.steps import RunningStep
from trialyard.sandbox.exec import detached, housekeeping, inline
from trialyard.sandbox.protocol import SandboxEndedError


class Actions(Part):
    def __init__(self, bench: AttemptContext) -> None:
        super().__init__(bench)
        self._task_folder = bench.assignment.task_folder

    async def prepare(self, step: RunningStep) -> None:
        self._plan.check()
        self._bench.backend.check(restricted=self._plan.is_ever_restricted)
        folder, assignment = await self._task_folder(), self._bench.assignment
        if assignment.task.environment.storage_mb is None:
            self._record.storage_mb = await declared_storage_mb(folder, assignment.task, self._bench.rules.scratch)
        if not assignment.saved and (command := pre_artifacts.missing_from(assignment.task, folder)):
            self._record.pre_artifacts = command
            self._bench.main.plan = Plan(assignment, self._bench.rules)

    async def start(self, step: RunningStep) -> None:
        self._record.sandbox = self._bench.sandbox.handle
        await self._start(step, self._bench.main, for_agent=True)
        self._bench.started.set()

    async def start_verifier(self, step: RunningStep) -> None:
        await self._start(step, self._bench.grader)
        await self._up(self._bench.grader)

    async def start_services(self, step: RunningStep) -> None:
        await self._up(self._bench.main)

    async def _up(self, box: AttemptSandbox) -> None:
        if project := await box.project():
            await box.sandbox.up(project, box.plan.image_budget)

    async def _start(self, step: RunningStep, box: AttemptSandbox, *, for_agent: bool = False) -> None:
        start, budget = partial(self._try_to_start, box, for_agent=for_agent), self._bench.rules.pending_budget
        holds_room = box is not self._bench.main or self._bench.assignment.control is not None
        await step.when_there_is_room(start, budget, holds_room=holds_room)

    async def _try_to_start(self, box: AttemptSandbox, *, for_agent: bool) -> None:
        sandbox = box.sandbox
        async with box.first_files() as files:
            if later := for_agent and box.plan.first_files_can_wait and inline.listing(files) is not None:
                self._record.files_come_with_agent = True
            if sandbox.proxy:
                await sandbox.proxy.start()
                await sandbox.proxy.send(
                    box.plan.routes.order("start") | {"upstream": self._bench.rules.outbound.upstream}
                )
            copy = partial(lay_over, sandbox, await self._task_folder() / "environment", box.plan.workdir)
            fill = copy if box.plan.task.environment.copy_to_workdir else None
            await sandbox.start(box.plan.image, None if later else files, await box.project(), fill)

    async def await_health(self, step: RunningStep) -> None:
        if self._plan.image.has_healthcheck:
            step.overrun_is_tasks = True
            await self._bench.sandbox.await_health()
        if check := self._plan.task.environment.healthcheck:
            # The probes keep their own budgets, so from here an overrun is the engine's.
            step.overrun_is_tasks = False
            step.restart_clock()
            await self._bench.main.commands.probe_until_healthy(
                step, check, partial(self._plan.probe, check, "healthcheck")
            )

    async def set_up_stage(self, step: RunningStep) -> None:
        plan, box = self._plan, self._bench.main
        assert plan.stage is not None
        if self._record.stages:
            left = plan.left_by_the_stage_before
            await housekeeping.empty_folders(box.sandbox, left, receipt=self._bench.receipt("cleared"))
            # With no agent, no command has looked for them.
            if self._record.found_tests or plan.agent() is None:
                await restore_fixtures(self._bench, step)
            await box.enter("start")
        if (ended := await self._lay_out_stage(step)) and (ended.timed_out or ended.code != 0):
            how = (
                f"passed its budget of {plan.script_budget:g} s" if ended.timed_out else f"ended with code {ended.code}"
            )
            raise TaskError(f"setup.sh {how}")
        if check := plan.stage.healthcheck:
            await box.commands.probe_until_healthy(step, check, partial(plan.probe, check, "stagecheck"))

    async def _lay_out_stage(self, step: RunningStep) -> detached.Exit | None:
        """How its setup.sh ended, if it has one."""
        plan, box, folder = self._plan, self._bench.main, await self._task_folder()
        if plan.task.layout.workdir:
            await lay_over(box.sandbox, folder / plan.task.layout.workdir, plan.workdir, is_stages=True)
        async with packed(partial(plan.write_stage_files, folder=folder, skills=await self._bench.skills())) as tar:
            await box.sandbox.upload(tar)
        return await box.commands.run_aside(step, plan.stage_setup()) if plan.task.layout.has_setup else None

    async def check_services(self, box: AttemptSandbox, step: RunningStep) -> None:
        """One that failed by itself may be the agent's doing, and is graded. One that was killed is ours."""
        for name in sorted(box.plan.composed.images.keys() - {MAIN}) if box.plan.composed else ():
            try:
                how = await box.sandbox.service(name).failure()
            except SandboxEndedError as error:
                raise SandboxEndedError(f"the service {name} {error}", from_inside=False) from None
            if how and (note := f"the service {name} {how}") not in self._record.notes:
                self._record.notes.append(note)

    async def run_hooks(self, step: RunningStep) -> None:
        """As in Harbor, one that fails changes no outcome."""
        notes = []
        for number, hook in self._plan.hooks(in_main=True):
            try:
                ended = await self._bench.main.commands.run_aside(step, self._plan.hook(number, hook))
            except TaskError as error:
                notes.append(self._plan.redactor.text(f"collect hook {number} could not start: {error}"))
                continue
            if ended.timed_out or ended.code != 0:
                notes.append(
                    f"collect hook {number} " + ("overran" if ended.timed_out else f"ended with code {ended.code}")
                )
        self._record.notes += notes

    async def run_service_hooks(self, step: RunningStep) -> None:
        if self._plan.task.separate and self._plan.is_last:
            # So that nothing of the agent's can still change what they dump.
            await self._bench.sandbox.service(MAIN).kill()
        notes = []
        for number, hook in self._plan.hooks(in_main=False):
            try:
                code = await self._bench.sandbox.service(hook.service).run(
                    hook.command, hook.user or "", step.output.write, hook.budget
                )
            except TimeoutError:
                notes.append(f"collect hook {number} overran")
            else:
                if code != 0:
                    notes.append(
                        f"collect hook {number} " + (f"ended with code {code}" if code else "found its service ended")
                    )
        self._record.notes += notes

    @property
    def _separate_verifier(self) -> AttemptSandbox | None:
        """If it may be on the engine."""
        exists = self._record.step(StepName.VERIFIER_START) and not self._record.done(StepName.VERIFIER_REMOVE)
        return self._bench.grader if exists else None

    async def kill(self, step: RunningStep) -> None:
        await self._bench.sandbox.kill()
        if box := self._separate_verifier:
            await box.sandbox.kill()

    async def read_rest(self, step: RunningStep) -> None:
        """End a cancelled command's step with what it printed since a worker last looked."""
        box = self._bench.grader if step.record.name == StepName.VERIFY else self._bench.main
        await box.commands.copy_output(box.plan.named(step.record.name), step.output.write)
        step.record.outcome = StepOutcome.CANCELLED

    async def remove_verifier(self, step: RunningStep) -> None:
        if box := self._separate_verifier:
            await box.sandbox.remove()

    async def remove(self) -> None:
        for box in filter(None, [self._separate_verifier, self._bench.main]):
            await box.sandbox.remove()
