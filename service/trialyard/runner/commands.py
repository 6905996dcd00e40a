"""Runs a step's command in the sandbox, and keeps the step's record in line with it."""

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import IO

import anyio

from trialyard.domain.attempts.policy import TIMEOUT_EXIT_CODE
from trialyard.domain.attempts.record import AttemptRecord, StepName
from trialyard.domain.faults import InfrastructureError, TaskError, unwrapped
from trialyard.domain.tasks.task import Healthcheck
from trialyard.domain.values import now
from trialyard.runner.collect import copy_file
from trialyard.runner.disk import DiskAllowance
from trialyard.runner.log import AttemptLog
from trialyard.runner.spec import RunnerConfig
from trialyard.runner.steps import RunningStep
from trialyard.sandbox.exec.chained import ChainedExec
from trialyard.sandbox.exec.detached import Command, Execution, Exit, Observers, output_path
from trialyard.sandbox.protocol import Sandbox, SandboxEndedError, Sink


class Commands:
    def __init__(
        self, sandbox: Callable[[], Sandbox], record: AttemptRecord, log: AttemptLog, rules: RunnerConfig
    ) -> None:
        self._sandbox = sandbox
        self._record = record
        self._log = log
        self._cap = rules.output_bytes
        self._rules = rules

    async def run(
        self,
        step: RunningStep,
        command: Command,
        *,
        files: IO[bytes] | None = None,
        head_start: ChainedExec | None = None,
        observe: Callable[[bytes], None] = lambda _: None,
    ) -> Exit:
        """`observe` gets the command's output from its first byte, also when the command is picked up."""
        record = self._record

        async def checkpoint(seconds_run: float) -> None:
            step.record.started_at = max(now() - timedelta(seconds=seconds_run), step.record.started_at)
            step.record.deadline = step.record.started_at + timedelta(seconds=command.budget)
            await self._log.checkpoint()

        async def output(chunk: bytes) -> None:
            observe(chunk)
            await step.output.write(chunk)

        def note_tests() -> None:
            # Later commands find the tests that Trialyard has brought.
            record.found_tests |= step.record.name == StepName.AGENT and not record.stages

        async def note_disk_use() -> None:
            record.passed_disk_allowance = True
            await self._log.checkpoint()

        known, disk = step.record.deadline, DiskAllowance(self._sandbox(), command, self._rules.housekeeping_budget)
        execution = Execution(
            self._sandbox(),
            command,
            output=output,
            cap=self._cap,
            patience=self._rules.patience(record),
            deadline=anyio.current_time() + (known - now()).total_seconds() if known else None,
            observers=Observers(checkpoint, note_tests, disk.note_free_space),
            files=files,
            head_start=head_start,
        )
        try:
            with unwrapped():
                async with anyio.create_task_group() as group:
                    group.start_soon(disk.enforce, note_disk_use)
                    ended = await execution.wait()
                    group.cancel_scope.cancel()
        except SandboxEndedError:
            # Its last words often say why.
            with suppress(InfrastructureError):
                await self.copy_output(command.name, execution.replay())
            raise
        if not record.passed_disk_allowance:
            record.passed_disk_allowance = await disk.is_passed_at_end(disk_was_full=ended.disk_full)
        step.record.exit_code = TIMEOUT_EXIT_CODE if ended.timed_out else ended.code
        step.end(timed_out=ended.timed_out and not record.passed_disk_allowance, seconds_ago=ended.seconds_ago)
        record.out_of_memory |= ended.oom_kills > 0
        return self._noted(step, ended)

    def _noted(self, step: RunningStep, ended: Exit) -> Exit:
        record = self._record
        record.left_processes |= bool(ended.survivors) or ended.is_forking
        if ended.starved:
            record.starved_in = record.starved_in or step.record.name
        if ended.disk_full and not record.passed_disk_allowance:
            record.disk_full_in = record.disk_full_in or step.record.name
        return ended

    async def copy_output(self, command_name: str, sink: Sink) -> None:
        """From a sandbox that no longer runs."""
        await copy_file(self._sandbox(), output_path(command_name), self._cap + 1, sink)

    async def run_aside(self, step: RunningStep, command: Command) -> Exit:
        """For a step that starts over if its worker goes away."""
        ended = await Execution(
            self._sandbox(),
            command,
            output=step.output.write,
            cap=self._cap,
            patience=self._rules.patience(self._record),
        ).wait()
        return self._noted(step, ended)

    async def probe_until_healthy(self, step: RunningStep, check: Healthcheck, probe: Callable[[int], Command]) -> None:
        """Failures during the start period are free; after it, `retries` of them fail the task."""
        free_until = anyio.current_time() + check.start_period
        failures = 0
        for number in count(1):
            free = anyio.current_time() < free_until
            ended = await self.run_aside(step, probe(number))
            if ended.timed_out:
                raise TaskError(f"the health check did not answer within {check.timeout:g} s")
            if ended.code == 0:
                return
            failures += not free
            if failures >= check.retries:
                raise TaskError(f"the health check failed {failures} times, last with exit code {ended.code}")
            await anyio.sleep(check.start_interval if free else check.interval)
