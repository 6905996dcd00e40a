"""What all the steps of one attempt work with."""

import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import cached_property, partial
from typing import IO

import anyio

from trialyard.domain.attempts.record import StepName
from trialyard.domain.tasks.compose import MAIN, Project
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.harbor.staging import read_tests
from trialyard.formats.outputs.artifacts import ArtifactTransfer
from trialyard.runner.commands import Commands
from trialyard.runner.log import AttemptLog
from trialyard.runner.plan import Plan
from trialyard.runner.proxy_monitor import ProxyMonitor
from trialyard.runner.spec import AttemptSpec, Journal, RunnerConfig
from trialyard.sandbox.exec import detached, housekeeping
from trialyard.sandbox.protocol import Backend, FileSource, Proxy, Sandbox

IN_MEMORY_BYTES = 1024 * 1024


@asynccontextmanager
async def packed(write: Callable[[IO[bytes]], None]) -> AsyncIterator[IO[bytes]]:
    with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as tar:
        await anyio.to_thread.run_sync(write, tar)
        yield tar


class AttemptSandbox:
    """One of an attempt's sandboxes, with its plan."""

    def __init__(self, bench: "AttemptContext", plan: Plan) -> None:
        self._bench = bench
        self.plan = plan
        self._project: Project | None = None
        self.commands = Commands(lambda: self.sandbox, bench.assignment.record, bench.log, bench.rules)

    @cached_property
    def sandbox(self) -> Sandbox:
        """Not before the steps that decide what it is made of."""
        return self._bench.backend.sandbox(self.plan.sandbox(self._bench.journal.confirm_lease))

    async def project(self) -> Project | None:
        """Read again by each worker, and never stored, because it may hold secrets."""
        environment, bench = self.plan.task.environment, self._bench
        if environment.compose and self._project is None:
            project = await bench.rules.composer.read(
                await bench.assignment.task_folder(), environment, self.plan.compose_variables(environment)
            )
            overrides = bench.assignment.pin.overrides
            given = {"cpus": overrides.cpus, "memory_bytes": overrides.memory_mb, "gpus": overrides.gpus}
            main = project.services[MAIN].model_copy(
                update={key: 0 for key, value in given.items() if value is not None}
            )
            self._project = project.model_copy(update={"services": project.services | {MAIN: main}})
        return self._project

    def source(self, service: str) -> FileSource:
        return self.sandbox if service == MAIN else self.sandbox.service(service)

    @asynccontextmanager
    async def first_files(self) -> AsyncIterator[IO[bytes]]:
        folder, skills = await self._bench.assignment.task_folder(), await self._bench.skills()
        async with packed(partial(self.plan.write_first_files, folder=folder, skills=skills)) as tar:
            yield tar

    @asynccontextmanager
    async def receiving(self, receipt: str) -> AsyncIterator[ArtifactTransfer]:
        """The artifacts that are given to the transfer go into the sandbox at the end."""
        with tempfile.TemporaryFile(dir=self._bench.rules.scratch) as file:
            yield (transfer := ArtifactTransfer(tar := TarWriter(file, time.time())))
            tar.end()
            if transfer.folders:
                folders = [*transfer.folders, detached.state_folder("restoring")]
                await housekeeping.empty_folders(self.sandbox, folders, receipt=receipt)
            await self.sandbox.upload(file)

    async def enter(self, phase: str) -> None:
        """Give it that phase's network."""
        routes = self.plan.routes
        if self.sandbox.proxy:
            await self.sandbox.proxy.send(routes.order(phase))
        if routes.switches:
            await self.sandbox.set_public(routes.access(phase).public)


class AttemptContext:
    def __init__(
        self, assignment: AttemptSpec, rules: RunnerConfig, backend: Backend, journal: Journal, log: AttemptLog
    ) -> None:
        self.assignment = assignment
        self.rules = rules
        self.backend = backend
        self.journal = journal
        self.log = log
        self.main = AttemptSandbox(self, Plan(assignment, rules))
        self.grader = self._grader()
        self.started = anyio.Event()
        if assignment.record.done(StepName.START):
            self.started.set()

    def enter_stage(self, name: str) -> None:
        self.assignment.record.enter(name)
        self.main.plan = Plan(self.assignment, self.rules)
        self.grader = self._grader()

    def _grader(self) -> AttemptSandbox:
        return (
            AttemptSandbox(self, Plan(self.assignment, self.rules, for_verifier=True))
            if self.plan.task.separate
            else self.main
        )

    @property
    def plan(self) -> Plan:
        return self.main.plan

    @property
    def sandbox(self) -> Sandbox:
        return self.main.sandbox

    @cached_property
    def watch(self) -> ProxyMonitor | None:
        return self.watch_for(self.sandbox.proxy) if self.sandbox.proxy else None

    def watch_for(self, proxy: Proxy) -> ProxyMonitor:
        return ProxyMonitor(
            proxy, self.assignment, self.journal, self.log, self.plan.redactor, self.rules.housekeeping_budget
        )

    def receipt(self, what: str) -> str:
        """Return the path of a file that marks `what` as done in the sandbox, so that a late call does not do it again.

        Its name has the microsecond at which the agent, or the verifier's last run, ended. Every worker knows that,
        and the agent could not.
        """
        record = self.assignment.record
        ended = next(
            step.finished_at
            for step in reversed(record.steps)
            if step.finished_at
            and (
                step.name in (StepName.AGENT, StepName.RESTORE)
                or (step.name == StepName.COLLECT and step.run < record.run)
            )
        )
        return detached.state_folder(f"{what}-{ended:%M%S%f}")

    async def tests_text(self) -> str:
        folder = await self.assignment.task_folder()
        return await anyio.to_thread.run_sync(read_tests, folder, self.grader.plan.task.layout)

    async def skills(self) -> dict[str, bytes]:
        return {skill.name: await self.assignment.skill_tar(skill.digest) for skill in self.assignment.pin.skills}


class Part:
    """Some of an attempt's steps."""

    def __init__(self, bench: AttemptContext) -> None:
        self._bench = bench
        self._record = bench.assignment.record

    @property
    def _plan(self) -> Plan:
        return self._bench.plan
