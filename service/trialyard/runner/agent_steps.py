"""The steps that set the agent up, run it and end it."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property

from trialyard.domain.attempts.isolation import is_sealed, read_report
from trialyard.domain.attempts.policy import TIMEOUT_EXIT_CODE, Outcome
from trialyard.domain.attempts.record import StepName
from trialyard.domain.faults import Fault, FaultKind, InfrastructureError, TaskError
from trialyard.domain.jobs.profiles import Role
from trialyard.domain.values import shorten
from trialyard.runner.collect import read_file
from trialyard.runner.context import AttemptContext, Part
from trialyard.runner.fixtures import save_fixtures
from trialyard.runner.launch import RUN_FOLDER
from trialyard.runner.on_host import HostRun
from trialyard.runner.plan import UNPRIVILEGED
from trialyard.runner.proxy_monitor import Reactions
from trialyard.runner.shell_errors import ShellErrors
from trialyard.runner.steps import RunningStep
from trialyard.sandbox.exec import detached
from trialyard.sandbox.exec.housekeeping import run_checked
from trialyard.sandbox.protocol import Script
from trialyard.sandbox.script_texts import script_text

_MAX_REPORT_BYTES = 4 * 1024 * 1024
_SHARE_BASHRC = '[[ ! -f ~root/.bashrc ]] || { rm -f -- "$1" && cat ~root/.bashrc >"$1" && chmod 644 -- "$1"; }'


class AgentSteps(Part):
    def __init__(self, bench: AttemptContext, cancel: Callable[[], None]) -> None:
        super().__init__(bench)
        self._cancel = cancel

    @cached_property
    def host_run(self) -> HostRun:
        bench = self._bench
        return HostRun(bench.assignment, self._plan, bench.rules, bench.log, bench.watch_for)

    async def follow_proxy(self) -> None:
        await self._bench.started.wait()
        if watch := self._bench.watch:
            await watch.follow(Reactions(self._expire, self._cancel))

    async def _expire(self) -> None:
        if command := self._plan.agent():
            await detached.expire(self._bench.sandbox, command)

    async def set_up(self, step: RunningStep) -> None:
        plan, sandbox, routes = self._plan, self._bench.sandbox, self._plan.routes
        if plan.saves_fixtures:
            await save_fixtures(self._bench)
        if plan.launch.task_skills:
            args = [plan.launch.task_skills, f"{RUN_FOLDER}/skills"]
            await run_checked(sandbox, Script(script_text("skills"), args), "copy the task's skills")
        if plan.demotes_agent:
            await self._change_owner(UNPRIVILEGED, "give the agent its workdir")
        if plan.demotes_agent and plan.profile.loads_bashrc:
            await run_checked(sandbox, Script(_SHARE_BASHRC, [f"{RUN_FOLDER}/bashrc"]), "copy root's .bashrc")
        if routes.agent.public != routes.baseline.public:
            await sandbox.set_public(routes.agent.public)
        if sandbox.proxy and (watch := self._bench.watch):
            model = await watch.model_order(plan.agent_budget) if routes.relays else {}
            if "model" in model:
                model["model"]["restricted"] = not routes.passes_all(routes.agent)
            await sandbox.proxy.send(routes.order("agent") | model)
        if plan.profile.check and not plan.profile.on_host:
            ended = await self._bench.main.commands.run_aside(step, plan.agent_check())
            if ended.timed_out:
                raise InfrastructureError(f"the check of {plan.profile.name} did not end")
            if ended.code != 0:
                raise TaskError(f"{plan.profile.name} cannot run in this image; the step's output says why")

    async def run(self, step: RunningStep) -> None:
        self._record.key_exposed = self._plan.exposes_key
        if self._plan.profile.on_host:
            await self.host_run.run(step, self._bench.sandbox, await self._bench.skills(), self._cancel)
        if (command := self._plan.agent()) is None:
            return
        step.record.output_file = f"{self._plan.prefix}{self._plan.agent_output}"
        box, shell = self._bench.main, ShellErrors()
        # An agent that runs already must not be left unwatched while its task is fetched.
        brings_files = self._record.files_come_with_agent and step.record.deadline is None
        async with box.first_files() if brings_files else nullcontext() as files:
            ended = await box.commands.run(step, command, files=files, observe=shell.feed)
        self._record.timed_out = ended.timed_out and not self._record.passed_disk_allowance
        self._record.exit_code, redact = step.record.exit_code, self._plan.redactor.text
        if self._plan.profile.role is Role.AGENT and not ended.timed_out:
            self._record.start_failure = redact(shell.start_failure(ended.code)) or None
        self._record.background_processes = [
            process.model_copy(update={"command": shorten(redact(process.command), 200)})
            for process in ([] if ended.timed_out else ended.survivors)
        ]

    async def revoke(self, step: RunningStep) -> None:
        assert self._bench.watch is not None
        await self._bench.watch.revoke()

    def disk_fault(self) -> Fault | None:
        if not self._record.agent_passed_disk_allowance:
            return None
        message = f"the agent wrote more than its disk allowance of {self._plan.storage_mb:,} MB"
        return Fault(kind=FaultKind.AGENT, step=StepName.AGENT, message=message)

    def provider_fault(self) -> Fault | None:
        """Why the agent's run must not be scored. Otherwise, notes a spend limit as an overrun."""
        record, standing = self._record, self._record.standing
        relay_tells = standing is not None and (standing.calls or self._plan.must_call_model)
        if record.start_failure and not relay_tells:
            message = f"the agent's command could not be started: {record.start_failure}"
            return Fault(kind=FaultKind.TASK, step=StepName.AGENT, message=message)
        if standing is None:
            return None
        if standing.ran_out:
            record.spend_limit_reached, record.timed_out, record.exit_code = True, True, TIMEOUT_EXIT_CODE
            return None
        if not standing.calls and not standing.held_sec and self._plan.must_call_model:
            message = f"{self._plan.profile.name} ended with code {record.exit_code} and never called the model"
            message += f"; the relay refused it: {standing.own_refusal}" if standing.own_refusal else ""
            return Fault(kind=FaultKind.INFRASTRUCTURE, step=StepName.AGENT, message=message)
        return standing.fault(StepName.AGENT, self._plan.agent_budget if record.timed_out else None)

    async def stop(self, step: RunningStep) -> None:
        if command := self._plan.agent():
            await detached.reap(self._bench.sandbox, command, unless=self._bench.receipt("sealed"))

    async def rebuild(self, step: RunningStep, command: detached.Command) -> None:
        ended = await self._bench.main.commands.run(step, command)
        if not ended.timed_out and ended.code != 0:
            self._record.notes.append(f"the rebuild failed with exit code {ended.code}")

    async def hand_back(self, step: RunningStep) -> None:
        """End what the rebuild left running, and undo the change of owner, for which git would refuse the verifier."""
        bench, plan = self._bench, self._plan
        if self._record.step(StepName.REBUILD):
            rebuild = plan.rebuild(plan.instruction(await bench.assignment.task_folder()))
            assert rebuild is not None
            await detached.reap(bench.sandbox, rebuild, unless=bench.receipt("sealed"))
        if plan.demotes_agent:
            await self._change_owner("", "give the workdir back")

    async def _change_owner(self, owner: str, purpose: str) -> None:
        args = [self._plan.workdir, detached.state_folder(self._plan.named("owner")), owner]
        await run_checked(self._bench.sandbox, Script(script_text("own"), args), purpose)

    async def judge_probe(self, step: RunningStep) -> None:
        record = self._record
        if record.timed_out:
            record.isolation = read_report(b"", b"", ())
        elif record.isolation is None:
            paths = (f"{RUN_FOLDER}/{name}" for name in ("report", "environments"))
            report, environments = [await read_file(self._bench.sandbox, path, _MAX_REPORT_BYTES) for path in paths]
            record.isolation = read_report(report, environments, self._plan.credentials)
        record.verdict = Outcome.graded({"reward": float(is_sealed(record.isolation))})
