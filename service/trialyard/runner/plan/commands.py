"""The commands that an attempt runs in a sandbox."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trialyard.domain.jobs.profiles import Role
from trialyard.domain.tasks.instructions import rebuild_commands
from trialyard.domain.tasks.task import DEFAULT_BUDGET, DEFAULT_STORAGE_MB, Healthcheck, Hook
from trialyard.runner.plan.agent import AgentPlan, line_for
from trialyard.runner.plan.environment import EnvironmentPlan, StagePosition
from trialyard.runner.plan.network import NetworkPlan
from trialyard.runner.spec import AttemptSpec
from trialyard.sandbox.protocol import Command

# Each is lower than the one before, so that killing a step spares what earlier steps started.
_MARKS_OF_A_STAGE = 4000
_SETUP_MARK = 3500
_HEALTHCHECK_MARK = 3000
_CHECK_MARK = 2500
_AGENT_MARK = 2000
_REBUILD_MARK = 1500
_HOOK_MARK = 1200
_VERIFIER_MARK = 1000
_CHECK_BUDGET = 120
_OWN_TESTS = "if test -x /tests/test.sh; then /tests/test.sh; else bash /tests/test.sh; fi"
_VERIFIER_OUTPUT = "verifier/test-stdout.txt"


@dataclass(frozen=True)
class CommandPlan:
    """Builds each command of one sandbox during one stage."""

    _spec: AttemptSpec
    _stage: StagePosition
    _environment: EnvironmentPlan
    _network: NetworkPlan
    _agent: AgentPlan

    @property
    def script_budget(self) -> float:
        """The budget of a stage's setup.sh, and of a rebuild."""
        return self._spec.pin.overrides.budget(DEFAULT_BUDGET)

    def health_check(self, check: Healthcheck, name: str, number: int) -> Command:
        return self._command(f"{name}-{number}", check.command, None, check.timeout, _HEALTHCHECK_MARK)

    def stage_setup(self) -> Command:
        return self._command("setup", "bash ./setup.sh", self._spec.task.agent.user, self.script_budget, _SETUP_MARK)

    def agent_check(self) -> Command:
        return self._command(
            "check", line_for("check"), self._agent.user, _CHECK_BUDGET, _CHECK_MARK, self._agent.env()
        )

    def agent(self) -> Command | None:
        """Return the agent's command, or None if no agent runs in this sandbox."""
        if (line := self._spec.sandbox_setup.profile.command) is None:
            return None
        agent = self._agent
        line = line_for("agent") if agent.launch.has_folder else line
        command = self._command("agent", line, agent.user, agent.budget, _AGENT_MARK, agent.env())
        return replace(command, disk_mb=self._environment.storage_mb)

    def hook(self, number: int, hook: Hook) -> Command:
        # Its own mark, so that one that overruns does not take along what the one before it started.
        return self._command(f"hook-{number}", hook.command, hook.user, hook.budget, _HOOK_MARK - number)

    @property
    def may_rebuild(self) -> bool:
        given, policy = self._spec.pin.overrides.rebuild, self._spec.pin.policy
        return self._agent.profile.role is Role.AGENT and (policy.distrusts_agent if given is None else bool(given))

    def rebuild(self, instruction: str) -> Command | None:
        """Return the rebuild, if any. It has the agent's user and network, since it runs what the agent wrote."""
        given = self._spec.pin.overrides.rebuild
        if not (commands := rebuild_commands(instruction, self._environment.workdir) if given is None else given):
            return None
        each = 'for command; do echo "+ $command"; bash -c "$command" || failed=$?; done; exit "${failed-0}"'
        line, env = f"set -- {shlex.join(commands)}; {each}", self._network.env(self._network.agent)
        return self._command("rebuild", line, self._agent.user, self.script_budget, _REBUILD_MARK, env)

    def verifier(self, local_names: Sequence[str] = ()) -> Command:
        verifier = self._spec.task.verifier
        env = self._network.env(self._network.verifier, local_names) | self._environment.resolve(verifier.env)
        # An image that brings its own tests may have lost the script's execute bit.
        line = "/tests/test.sh" if self._spec.task.layout.tests else _OWN_TESTS
        line += "" if self.verifier_output else f" >/logs/{_VERIFIER_OUTPUT} 2>&1"
        # Bash would give its own process to a last command, and the leader of a process group cannot call `setsid`.
        command = self._command("verify", f"{line}\nexit", verifier.user, verifier.budget, _VERIFIER_MARK, env)
        # A task's figure is for the agent's work, and seldom counts the tools that its tests download.
        disk_mb = max(self._environment.storage_mb, DEFAULT_STORAGE_MB)
        return replace(command, confined=False, disk_mb=disk_mb, has_private_env=bool(verifier.env))

    @property
    def verifier_output(self) -> str | None:
        """The name under which the verifier's output is kept. None if the tests need it as a real file."""
        return None if _VERIFIER_OUTPUT in self._spec.task.logs_used_by_tests else _VERIFIER_OUTPUT

    def _command(
        self, name: str, line: str, user: str | None, budget: float, mark: int, env: Mapping[str, str] | None = None
    ) -> Command:
        user, mark = user or self._environment.image.user, mark + _MARKS_OF_A_STAGE * self._stage.remaining
        command = Command(self._stage.named(name), line, user, self._environment.workdir, budget, mark, env or {})
        return replace(command, knows_local_names=self._network.needs_local_names)
