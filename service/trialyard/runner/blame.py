"""Decides by experiment whose failure it is, when a verifier's result is in doubt or a sandbox breaks."""

from functools import partial

import anyio

from trialyard.domain.attempts import verifications
from trialyard.domain.attempts.policy import Outcome, backoff
from trialyard.domain.attempts.record import StepName
from trialyard.domain.attempts.verifications import Decision, Verification
from trialyard.domain.faults import Fault, FaultKind
from trialyard.domain.values import now, shorten
from trialyard.runner.context import AttemptContext, Part
from trialyard.runner.control import ControlRun
from trialyard.runner.phases import Phases
from trialyard.runner.steps import RunningStep, StepFailedError
from trialyard.sandbox.protocol import NoRoomError

_MAX_MESSAGE = 2000


class Blame(Part):
    def __init__(self, bench: AttemptContext, phases: Phases, control: ControlRun) -> None:
        super().__init__(bench)
        self._phases = phases
        self._control = control

    async def verify(self) -> Outcome:
        """Run the verifier until its result is not in doubt, or until it is known whose failure it is."""
        record, rules = self._record, self._bench.rules
        while True:
            own = await self._phases.verify(verifications.next_run(record.stage_verifications, record.stage))
            assert record.verdict is not None
            zero_stands = own.timed_out and self._plan.policy.overrun_scores_zero
            # The provider's fault, which the transcript can show, leaves nothing to decide. Nor does a shortage.
            if own.finished_at is None or (own.failed and record.shortage):
                return record.verdict
            if zero_stands and not own.unreachable:
                return self._phases.overran()
            if (decision := self._decide()) is Decision.CONTROL:
                try:
                    await self._phases.retry_step(
                        StepName.CONTROL, partial(self._run_control, own), self._plan.lifetime
                    )
                except StepFailedError as failure:
                    # Running the agent again would only take more of the room that is lacking.
                    if isinstance(failure.cause, NoRoomError):
                        return Outcome.of_outage(failure.fault)
                    raise
                decision = self._decide()
            if decision is Decision.WAIT_AND_RERUN:
                left = rules.download_window - verifications.seconds_in_doubt(self._experiment)
                await anyio.sleep(min(backoff(len(self._experiment), rules.retry_delay), left))
            elif decision is not Decision.RERUN:
                is_zero = zero_stands and decision not in (Decision.BLAME_NETWORK, Decision.SPOILT)
                return self._phases.overran() if is_zero else self._conclude(decision, own, record.verdict)
            record.run, record.passed_disk_allowance = record.run + 1, False

    @property
    def _experiment(self) -> list[Verification]:
        return list(verifications.experiment(self._record.stage_verifications))

    def _decide(self) -> Decision:
        runs = self._record.stage_verifications
        decision = verifications.decide(runs, self._bench.rules.download_window)
        if len(runs) > 1 or decision is not Decision.ACCEPT:
            runs[-1].conclusion = verifications.CONCLUSIONS[decision]
        return decision

    async def _run_control(self, own: Verification, step: RunningStep) -> None:
        assignment, first = self._bench.assignment, self._experiment[0]
        since, twice = first.finished_at or now(), bool(first.unreachable)
        conditions = (own.stage, own.private_logs, own.private_group, bool(own.decoy_sec), twice)
        key = (assignment.job_id, assignment.task_name, conditions)
        made = await self._bench.rules.controls.get(key, since, partial(self._control.verify, step, own, twice=twice))
        # An adopted attempt may have begun a run of its own.
        await self._control.remove()
        self._record.verifications.append(made)

    def _conclude(self, decision: Decision, own: Verification, verdict: Outcome) -> Outcome:
        if decision is Decision.TAMPERED or (decision is Decision.BLAME_AGENT and own.problem):
            what = own.tampering if decision is Decision.TAMPERED else own.problem
            return Outcome.of_fault(_fault(FaultKind.AGENT, f"{what}, which did not happen in a control run"))
        if decision is Decision.UNGUARDABLE:
            message = "with the reference solution, the tests fail both with private logs and in a second run without"
            return Outcome.of_fault(_fault(FaultKind.TASK, message))
        if decision in (Decision.ACCEPT, Decision.BLAME_AGENT):
            return verdict
        if decision is Decision.SPOILT:
            message = f"{self._experiment[0].doubt}; it was run again, but these tests fail when they run a second time"
            return Outcome.of_outage(_fault(FaultKind.INFRASTRUCTURE, message))
        control = next(run for run in self._experiment if run.sandbox == "control")
        doubt = own.doubt or next(run.tampering for run in self._experiment if run.tampering)
        again = "it happened again" if control.doubt == doubt else control.doubt
        message = f"{doubt}; in a control run with {control.work}, {again}"
        if decision is Decision.BLAME_TASK:
            return Outcome.of_fault(_fault(FaultKind.TASK, message))
        return Outcome.of_outage(_fault(FaultKind.INFRASTRUCTURE, message))

    async def check_breakage(self, fault: Fault) -> Outcome:
        """An entrypoint, a hook or a verifier that ends the sandbox by itself looks just like an agent that did."""
        record, start = self._record, self._record.step(StepName.START)
        failed = next(step for step in reversed(record.steps) if step.name == fault.step)
        assert start is not None
        grading = fault.step in (StepName.SEAL, StepName.VERIFY)
        ended = (failed.started_at if fault.step == StepName.VERIFY else failed.finished_at) or start.started_at
        # With no entrypoint, nothing in an idle sandbox could end it.
        can_end = self._plan.image.has_entrypoint and not (grading and self._plan.task.separate)
        idle = 1.2 * (ended - start.started_at).total_seconds() + 1 if can_end else 0
        if not idle and not grading and fault.step != StepName.HOOKS:
            return Outcome.of_fault(fault)

        async def run(step: RunningStep) -> None:
            await self._phases.discard()
            problem = await self._control.find_breakage(step, record.verification if grading else None, idle)
            conclusion = verifications.CONCLUSIONS[Decision.BLAME_TASK] if problem else "The sandbox did not break."
            made = Verification(problem=problem, finished_at=now(), conclusion=conclusion)
            record.verifications.append(self._control.describe(made))

        await self._phases.retry_step(StepName.CONTROL, run, idle + self._plan.lifetime)
        if (control := record.verifications[-1]).problem is None:
            return Outcome.of_fault(fault)
        message = f"even with {control.work}, {control.problem}"
        return Outcome.of_fault(_fault(FaultKind.TASK, message, fault.step))


def _fault(kind: FaultKind, message: str, step: str = StepName.VERIFY) -> Fault:
    return Fault(kind=kind, step=step, message=shorten(message, _MAX_MESSAGE))
