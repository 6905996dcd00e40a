"""The control run: the task once more, in a fresh sandbox that the agent never touched."""

from dataclasses import replace
from functools import cached_property
from typing import IO

import anyio

from trialyard.agents.catalog import built_in
from trialyard.domain.attempts.policy import Outcome, Policy
from trialyard.domain.attempts.record import AttemptRecord
from trialyard.domain.attempts.verifications import Verification
from trialyard.domain.faults import FaultError, InfrastructureError, TaskError
from trialyard.domain.jobs.pins import Setup
from trialyard.domain.jobs.profiles import NO_AGENT, Role
from trialyard.domain.values import now
from trialyard.runner.context import AttemptContext, Part
from trialyard.runner.phases import Phases
from trialyard.runner.plan import Plan
from trialyard.runner.spec import AttemptSpec, Control, Journal
from trialyard.runner.steps import RunningStep, StepFailedError, came_from_inside
from trialyard.sandbox.protocol import NoRoomError, SandboxEndedError

_POLL_SECONDS = 0.25
_CONDITIONS = {"stage", "private_logs", "private_group", "decoy_sec"}


class ControlRun(Part):
    """Takes the steps of an attempt up to the stage at hand, with the reference solution or with no agent.

    Its own record is kept inside the attempt's, so a worker that adopts the attempt carries the control run on too.
    """

    async def verify(self, step: RunningStep, like: Verification, *, twice: bool) -> Verification:
        """Run the verifier as `like` was run. A sandbox that breaks is the verification's `problem`.

        With `twice`, a first result that is not in doubt is followed by a second, to learn if the tests are repeatable.
        """
        try:
            made = await self._run(step, like, idle_seconds=0, twice=twice)
        except TaskError as error:
            made = Verification(problem=str(error), finished_at=now())
        assert made is not None
        return self.describe(made)

    async def find_breakage(self, step: RunningStep, like: Verification | None, idle_seconds: float) -> str | None:
        """Keep the sandbox for so long, then verify if `like` is given. Returns how the sandbox broke, if it did."""
        try:
            await self._run(step, like, idle_seconds, twice=False)
        except TaskError as error:
            return str(error)
        return None

    def describe(self, made: Verification) -> Verification:
        about = {"stage": self._record.stage, "sandbox": "control", "with_solution": self.uses_solution}
        return made.model_copy(update=about)

    async def remove(self) -> None:
        if self._record.control is not None:
            await self._phases(self._record.control).discard()
            self._record.control = None

    @cached_property
    def uses_solution(self) -> bool:
        """Not if the oracle is the agent: its work is what is in doubt."""
        if self._plan.profile.role is Role.ORACLE:
            return False
        try:
            Plan(self._assignment(AttemptRecord(), with_solution=True), self._bench.rules).check()
        except TaskError:
            return False
        return True

    async def _run(
        self, step: RunningStep, like: Verification | None, idle_seconds: float, *, twice: bool
    ) -> Verification | None:
        """Raises TaskError if the task breaks its own sandbox, and InfrastructureError if the run shows nothing."""
        if self._record.control is None:
            self._record.control = AttemptRecord()
            await step.output.write(f"A fresh sandbox, with {self.describe(Verification()).work}.\n".encode())
        record, made = self._record.control, None
        failure: FaultError | None = None
        async with (phases := self._phases(record)).running():
            try:
                await self._play(phases, record, idle_seconds)
                made = await self._grade(phases, record, like, twice=twice)
            except StepFailedError as error:
                failure, message = error.cause, str(error)
            except SandboxEndedError as error:
                failure, message = error, self._plan.redactor.text(str(error))
        await self.remove()
        if record.shortage:
            raise InfrastructureError(f"in the control run, {record.shortage[0]}")
        if isinstance(failure, NoRoomError):
            raise failure
        if failure:
            raise (TaskError if came_from_inside(failure) else InfrastructureError)(message)
        return made

    async def _play(self, phases: Phases, record: AttemptRecord, idle_seconds: float) -> None:
        await phases.make_sandbox()
        until = anyio.current_time() + idle_seconds
        while True:
            try:
                await phases.set_up_stage()
            except StepFailedError as failure:
                # A stage's set-up may need the work of the stages before it.
                if self.uses_solution or not isinstance(failure.cause, TaskError):
                    raise
            await phases.run_agent()
            if record.stage == self._record.stage:
                break
            # An earlier stage's tests may leave something that this stage's need.
            await phases.prepare_grading()
            await phases.verify(Verification(stage=record.stage))
            await phases.enter_next_stage(record.verdict or Outcome.zero())
        while (left := until - anyio.current_time()) > 0:
            await anyio.sleep(max(min(left / 10, 5), _POLL_SECONDS))
            await phases.check_sandbox()

    async def _grade(
        self, phases: Phases, record: AttemptRecord, like: Verification | None, *, twice: bool
    ) -> Verification | None:
        if like is None:
            await phases.run_hooks()
            await phases.check_sandbox()
            return None
        await phases.prepare_grading()
        first = await self._verify(phases, record, 0, Verification(**like.model_dump(include=_CONDITIONS)))
        first.needs_processes = bool(record.background_processes) or not self.uses_solution
        if first.lost_private_logs:
            # The agent's work is about to be graded in this way too.
            second = await self._verify(phases, record, 1, Verification(stage=like.stage, private_logs=False))
            first.repeatable = not (self.uses_solution and second.failed and not second.unreachable)
        elif twice and not first.doubt:
            second = await self._verify(phases, record, 1, Verification(**like.model_dump(include=_CONDITIONS)))
            first.repeatable = second.problem is None and (second.reward or 0) >= (first.reward or 0)
        elif twice and first.unreachable and self.uses_solution and not like.unreachable:
            # The agent's work has failed in just such a second run.
            second = await self._verify(phases, record, 1, Verification(**like.model_dump(include=_CONDITIONS)))
            first.repeatable = not second.failed or bool(second.unreachable)
        return first

    @staticmethod
    async def _verify(phases: Phases, record: AttemptRecord, number: int, blank: Verification) -> Verification:
        """Return the run of that number, which an earlier worker may have made."""
        record.run = max(record.run, number)
        if record.run == number:
            await phases.verify(blank)
        return record.stage_verifications[number]

    def _phases(self, record: AttemptRecord) -> Phases:
        bench, assignment = self._bench, self._assignment(record, with_solution=self.uses_solution)
        own = AttemptContext(assignment, bench.rules, bench.backend, _WithoutFiles(bench.journal), bench.log)
        return Phases(own, cancel=lambda: None)

    def _assignment(self, record: AttemptRecord, *, with_solution: bool) -> AttemptSpec:
        """Under `standard`, since the reference solution may need the network, root and its own processes."""
        given = self._bench.assignment
        overrides = given.pin.overrides.model_copy(update={"rebuild": None})
        return replace(
            given,
            pin=given.pin.model_copy(update={"policy": Policy.STANDARD, "overrides": overrides}),
            setup=Setup(profile=built_in("oracle") if with_solution else NO_AGENT),
            task=given.whole_task,
            record=record,
            saved=None,
            control=Control(proxied=self._plan.routes.proxied and not given.saved),
        )


class _WithoutFiles:
    """An attempt's journal, for a control run, whose files are not kept."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    async def save(self, record: AttemptRecord | None, log_offset: int, log: bytes) -> None:
        await self._journal.save(record, log_offset, log)

    async def confirm_lease(self) -> None:
        await self._journal.confirm_lease()

    async def store_files(self, kind: str, files: IO[bytes]) -> str:
        return ""

    async def top_up(self, spent: float) -> float | None:
        return None
