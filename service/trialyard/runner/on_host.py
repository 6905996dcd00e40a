"""Runs an agent on the worker's own machine, on a copy of the sandbox's working directory."""

import io
import tarfile
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import IO

import anyio

from trialyard.domain.attempts.isolation import read_report
from trialyard.domain.attempts.policy import TIMEOUT_EXIT_CODE
from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.domain.values import now
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.outputs import workdir
from trialyard.runner.collect import read_tar
from trialyard.runner.launch import AgentPaths, line_for
from trialyard.runner.log import AttemptLog
from trialyard.runner.plan import Plan
from trialyard.runner.proxy_monitor import ProxyMonitor, Reactions
from trialyard.runner.shell_errors import ShellErrors
from trialyard.runner.spec import AttemptSpec, RunnerConfig
from trialyard.runner.steps import RunningStep
from trialyard.sandbox.exec.detached import output_path, state_folder
from trialyard.sandbox.exec.housekeeping import run_checked
from trialyard.sandbox.local_proxy import LocalProxy
from trialyard.sandbox.protocol import Proxy, Sandbox, Script
from trialyard.sandbox.script_texts import script_text
from trialyard.system import host

_DELETED = f"{state_folder('agent')}/deleted"
# Long enough for the relay's trivial call, with its retries.
_REVOKE_SECONDS = 200


class HostRun:
    def __init__(
        self,
        assignment: AttemptSpec,
        plan: Plan,
        rules: RunnerConfig,
        log: AttemptLog,
        watch: Callable[[Proxy], ProxyMonitor],
    ) -> None:
        self._assignment = assignment
        self._record = assignment.record
        self._plan = plan
        self._rules = rules
        self._log = log
        self._proxy = LocalProxy(rules.outbound.ca_bundle)
        self.watch = watch(self._proxy)
        self._output = bytearray()
        self._running = anyio.CancelScope()

    async def run(
        self, step: RunningStep, sandbox: Sandbox, skills: dict[str, bytes], cancel: Callable[[], None]
    ) -> None:
        if step.record.deadline is not None:
            raise InfrastructureError("an agent on the host ends with its worker")
        if self._plan.workdir == "/":
            raise TaskError("an agent on the host needs the task to have a workdir")
        self._plan.check()
        self._rules.host.folder.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._rules.host.folder, ignore_cleanup_errors=True) as name:
            root, task = Path(name), await self._assignment.task_folder()
            with closing(self._proxy):
                await self._proxy.start()
                places = AgentPaths(self._proxy.url, f"{root}/run", f"{root}/logs")
                await anyio.to_thread.run_sync(self._lay_out, root, places, task, skills)
                copied = await read_tar(sandbox, self._plan.workdir, partial(workdir.unpack, target=root / "work"))
                async with anyio.create_task_group() as group:
                    group.start_soon(self.watch.follow, Reactions(self._stop, cancel))
                    exit_code = await self._run_with_relay(step, root, self._env(root, places, task))
                    group.cancel_scope.cancel()
            ended_at = anyio.current_time()
            await self._copy_back(sandbox, root, copied or workdir.CopiedWorkdir())
        self._record.timed_out = exit_code is None
        self._record.exit_code = step.record.exit_code = TIMEOUT_EXIT_CODE if exit_code is None else exit_code
        (shell := ShellErrors()).feed(self._output)
        self._record.start_failure = self._plan.redactor.text(shell.start_failure(exit_code)) or None
        step.end(timed_out=exit_code is None, seconds_ago=anyio.current_time() - ended_at)

    def _lay_out(self, root: Path, places: AgentPaths, task: Path, skills: dict[str, bytes]) -> None:
        for name in ("work", "logs", "tmp"):
            (root / name).mkdir()
        inside = self._plan.workdir
        notice = f"Your working directory is a copy of {inside}. Read every path under {inside} as relative to it.\n\n"
        tar = TarWriter(packed := io.BytesIO())
        self._plan.launch.add_files(tar, "run", places, notice + self._plan.instruction(task), skills)
        tar.end()
        packed.seek(0)
        with tarfile.open(fileobj=packed, encoding="utf-8") as files:
            files.extractall(root, filter="data")

    def _env(self, root: Path, places: AgentPaths, task: Path) -> dict[str, str]:
        private = {"HOME": f"{root}/home", "TMPDIR": f"{root}/tmp"}
        to_probe = {"TRIALYARD_PROBE_TASK": str(task), "TRIALYARD_PROBE_HOME": str(Path.home())}
        env = {**self._rules.host.env, **self._plan.launch.env(places, public=True), **private}
        return env | (to_probe if self._plan.is_probe else {})

    async def _run_with_relay(self, step: RunningStep, root: Path, env: dict[str, str]) -> int | None:
        budget = self._plan.agent_budget
        if self._assignment.setup.provider:
            await self._proxy.send({"upstream": self._rules.outbound.upstream} | await self.watch.model_order(budget))

        async def output(chunk: bytes) -> None:
            self._output += chunk[: self._rules.output_bytes - len(self._output)]
            await step.output.write(chunk)

        if self._plan.profile.check:
            check = await host.run(["bash", "-c", line_for("check")], budget=self._rules.housekeeping_budget, env=env)
            if not check.ok:
                raise InfrastructureError(f"{self._plan.profile.name} cannot run on this host: {check.error_text}")
            self._record.notes.append(self._plan.redactor.text(f"the host's agent: {check.stdout.strip()}")[:300])
        step.record.output_file, step.record.started_at = self._plan.agent_output, now()
        step.record.deadline = now() + timedelta(seconds=budget)
        await self._log.checkpoint()
        try:
            with self._running:
                command = ["bash", "-c", line_for("agent")]
                return (await host.run(command, budget=budget, env=env, output=output, cwd=root / "work")).exit_code
            return None
        finally:
            with anyio.move_on_after(_REVOKE_SECONDS, shield=True):
                await self.watch.revoke()

    async def _stop(self) -> None:
        self._running.cancel()

    async def _copy_back(self, sandbox: Sandbox, root: Path, copied: workdir.CopiedWorkdir) -> None:
        if self._plan.is_probe:
            report, environments = (_read(root / "run" / name) for name in ("report", "environments"))
            self._record.isolation = read_report(report, environments, self._plan.credentials)
        with tempfile.TemporaryFile(dir=self._rules.scratch) as packed:
            await anyio.to_thread.run_sync(self._pack, packed, root, copied)
            await sandbox.upload(packed)
        await run_checked(sandbox, Script(script_text("delete"), [_DELETED]), "delete what the agent deleted")

    def _pack(self, target: IO[bytes], root: Path, copied: workdir.CopiedWorkdir) -> None:
        with tarfile.open(fileobj=target, mode="w", encoding="utf-8") as tar:
            kept = workdir.pack(root / "work", tar, self._plan.workdir, copied)
            workdir.pack(root / "logs", tar, "/logs/agent", workdir.CopiedWorkdir())
            deleted = "".join(f"{self._plan.workdir}/{name}\0" for name in sorted(copied.originals.keys() - kept))
            for path, data in (
                (_DELETED, deleted.encode(errors="surrogateescape")),
                (output_path("agent"), self._output),
            ):
                member = tarfile.TarInfo(path.lstrip("/"))
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def _read(path: Path) -> bytes:
    with suppress(OSError):
        return path.read_bytes()
    return b""
