"""Works out, from the task, the pin and the operator's rules, what exactly an attempt runs."""

import shlex
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import IO

from trialyard.domain.attempts.isolation import MAX_PROBE_BUDGET
from trialyard.domain.attempts.record import Composed, Image
from trialyard.domain.attempts.stages import stage_folder
from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.domain.jobs.pins import MODEL_KEY, Setup
from trialyard.domain.jobs.profiles import NO_AGENT, Role
from trialyard.domain.redaction.redactor import Redactor
from trialyard.domain.tasks.compose import MAIN
from trialyard.domain.tasks.instructions import rebuild_commands, without_canary
from trialyard.domain.tasks.task import DEFAULT_BUDGET, DEFAULT_STORAGE_MB, Environment, Healthcheck, Hook, Task
from trialyard.domain.tasks.variables import is_secret, resolve
from trialyard.domain.text import decode
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.harbor import pre_artifacts, staging
from trialyard.formats.harbor.task_folder import ARTIFACTS_LOG
from trialyard.formats.harbor.task_md import read_instruction
from trialyard.runner.launch import RUN_FOLDER, AgentPaths, Launch, line_for
from trialyard.runner.routes import Routes
from trialyard.runner.spec import AttemptSpec, RunnerConfig
from trialyard.sandbox.exec.detached import Command, is_root, output_path, state_folder
from trialyard.sandbox.protocol import ProxySpec, SandboxSpec, VerifierSpec
from trialyard.system.outbound import PROXY_URL

UNPRIVILEGED = "10001:10001"
IN_SANDBOX = AgentPaths(PROXY_URL)
_VERIFIER_OUTPUT = "verifier/test-stdout.txt"

# Each is lower than the one before, so that killing a step spares what earlier steps started.
_MARKS_OF_A_STAGE = 4000
_SETUP_MARK = 3500
_HEALTHCHECK_MARK = 3000
_CHECK_MARK = 2500
_AGENT_MARK = 2000
_REBUILD_MARK = 1500
_HOOK_MARK = 1200
_VERIFIER_MARK = 1000
# Start, agent set-up, stop, seal, and one to spare for launching the commands.
_HOUSEKEEPING_STEPS = 5
_CHECK_BUDGET = 120
_OWN_TESTS = "if test -x /tests/test.sh; then /tests/test.sh; else bash /tests/test.sh; fi"
# A shorter value could be found in a variable by chance.
_MIN_CREDENTIAL = 8


def redactor_for(assignment: AttemptSpec, rules: RunnerConfig) -> Redactor:
    passed = [value for name, value in rules.passed_env.items() if is_secret(name, value)]
    if assignment.setup.profile.on_host:
        passed += [value for name, value in rules.host.env.items() if is_secret(name, value)]
    token = [assignment.token] if assignment.setup.provider else []
    return Redactor([*assignment.secrets.values(), *passed, *rules.outbound.passwords], own=token)


class Plan:
    """For one sandbox, during the stage at hand."""

    def __init__(self, assignment: AttemptSpec, rules: RunnerConfig, *, for_verifier: bool = False) -> None:
        if command := assignment.record.pre_artifacts:
            assignment = replace(assignment, task=pre_artifacts.with_hook(assignment.task, command))
        stages, number = assignment.task.stages, assignment.stage_number
        self.stage = stages[number] if stages else None
        self.is_last = number >= len(stages) - 1
        self.prefix = stage_folder(self.stage.name if self.stage else None)
        self._suffix = f"-{number}" if stages else ""
        self._lowest_mark = _MARKS_OF_A_STAGE * max(len(stages) - 1 - number, 0)
        self._for_verifier = for_verifier
        task = assignment.task.at(self.stage)
        assignment = _for_verifier(assignment, task) if for_verifier else replace(assignment, task=task)
        self._assignment = assignment
        self._record = assignment.record
        self._rules = rules
        self.task = task = assignment.task
        self._pin = pin = assignment.pin
        self._known = {**rules.passed_env, **pin.env, **assignment.secrets}
        self._known.pop(MODEL_KEY, None)
        self.policy = pin.policy
        self.profile = assignment.setup.profile
        self.routes = Routes(assignment, rules, lambda: self.composed)
        self.launch = Launch(assignment, self._known)
        self.is_probe = self.profile.role is Role.PROBE
        self.image_budget = task.environment.budget
        self.agent_budget = min(task.agent.budget, MAX_PROBE_BUDGET) if self.is_probe else task.agent.budget
        self.verifier_budget = task.verifier.budget
        self.script_budget = pin.overrides.budget(DEFAULT_BUDGET)
        self.redactor = redactor_for(assignment, rules)

    def check(self) -> None:
        """Fail before anything is built or spent."""
        if self.profile.on_host and self.profile.name not in self._rules.host.agents:
            raise InfrastructureError(f"this worker's host_agents setting does not have {self.profile.name}")
        if self._uses_solution and not self.task.has_solution:
            raise TaskError("the task has no solution/solve.sh for the oracle to run")
        for env in self.task.templates(with_solution=self._uses_solution):
            self._resolve(env)
        self.launch.servers()
        for compose in self.task.composes:
            self._rules.composer.check(compose)

    @property
    def is_ever_restricted(self) -> bool:
        """In any of the attempt's sandboxes."""
        return not (self.routes.all_public and all(routes.all_public for _, routes in self._separate_verifiers()))

    def _separate_verifiers(self) -> list[tuple[Environment, Routes]]:
        """Of every stage."""
        tasks = map(self.task.at, self.task.stages) if self.task.stages else [self.task]
        own = [_for_verifier(self._assignment, task) for task in tasks if task.separate]
        return [(each.task.environment, Routes(each, self._rules, lambda: None)) for each in own]

    @property
    def image(self) -> Image:
        image = self._record.verifier_image if self._for_verifier else self._record.image
        assert image is not None
        return image

    @property
    def composed(self) -> Composed | None:
        return self._record.verifier_composed if self._for_verifier else self._record.composed

    def compose_variables(self, environment: Environment) -> dict[str, str]:
        return self._known | self._resolve(environment.env)

    def named(self, command: str) -> str:
        return command + self._suffix

    def instruction(self, folder: Path) -> str:
        data = (folder / self.task.layout.instruction).read_bytes()
        return without_canary(read_instruction(data) if self.task.layout.instruction == "task.md" else decode(data))

    @property
    def gathers_artifacts(self) -> bool:
        """Otherwise /logs/artifacts is collected with the logs, which saves a call. Tests must not add to it."""
        return bool(
            self.task.artifacts
            or self.task.hooks
            or self.task.separate
            or ARTIFACTS_LOG in self.task.logs_used_by_tests
        )

    @property
    def workdir(self) -> str:
        return self.task.environment.workdir or self.image.workdir or "/"

    @property
    def installs(self) -> bool:
        return self.routes.proxied or self.profile.install.has_files or bool(self.profile.install.script)

    @property
    def demotes_agent(self) -> bool:
        in_sandbox = self.launch.has_folder and not self.profile.on_host
        return in_sandbox and self.policy.distrusts_agent and is_root(self.task.agent.user or self.image.user)

    @property
    def agent_is_root(self) -> bool:
        return is_root(self._agent_user)

    @property
    def sets_up_agent(self) -> bool:
        changes_network = self.routes.proxied or self.routes.agent != self.routes.baseline
        checks = self.profile.check is not None and not self.profile.on_host
        has_skills = self.launch.task_skills is not None
        return changes_network or checks or self.demotes_agent or has_skills or self.saves_fixtures

    @property
    def saves_fixtures(self) -> bool:
        """Whether something may have put files into the folders of the tests since the image was built."""
        shares_tests = bool(self.tests_folders) and self.profile.command is not None and not self._record.stages
        return shares_tests and (self.image.has_entrypoint or self.composed is not None)

    @property
    def first_files_can_wait(self) -> bool:
        """Until the agent's own script, because nothing runs before it that could miss them."""
        image, environment = self.image, self.task.environment
        earlier = image.has_entrypoint or image.has_healthcheck or environment.healthcheck or environment.compose
        has_agent = self.profile.command is not None and not self.profile.on_host and not self._assignment.saved
        # Only an upload gives a workdir's files all one time, which matters to `make`.
        return has_agent and not (earlier or self.stage or self.sets_up_agent or environment.copy_to_workdir)

    @property
    def must_call_model(self) -> bool:
        """If such an agent makes no call, it has failed to start, and the model has not been measured."""
        return bool(self.profile.providers) and not self.profile.model_optional and self._pin.agent.command is None

    @property
    def exposes_key(self) -> bool:
        """Whether the agent can read the model's real key, as it can if the task itself asks for it."""
        parts = self._assignment.secrets.get(MODEL_KEY, "").splitlines()
        handed = [*self._agent_env().values(), *self._resolve(self.task.environment.env).values()]
        handed += [server.model_dump_json() for server in self.launch.servers()]
        return any(part in text for part in parts for text in handed)

    @property
    def credentials(self) -> list[str]:
        """What no agent should be able to find."""
        given, key = self._assignment.secrets, self._assignment.secrets.get(MODEL_KEY, "").splitlines()
        workers = [value for value in self._rules.credentials if value not in given.values()]
        return [each for each in (*workers, *self._rules.outbound.passwords, *key) if len(each) >= _MIN_CREDENTIAL]

    @property
    def agent_output(self) -> str | None:
        if self.profile.command is None:
            return None
        return f"agent/{self.profile.output_file}"

    @property
    def verifier_output(self) -> str | None:
        """None for tests that use Harbor's file of their output themselves: it is then a real file."""
        return None if _VERIFIER_OUTPUT in self.task.logs_used_by_tests else _VERIFIER_OUTPUT

    @property
    def storage_mb(self) -> int:
        return self.task.environment.storage_mb or self._record.storage_mb or DEFAULT_STORAGE_MB

    @property
    def lifetime(self) -> float:
        """The longest that a sandbox can be needed: for its own steps, and then while its result is in doubt."""
        environment = self.task.environment
        checks = [environment.healthcheck, *(stage.healthcheck for stage in self.task.stages)]
        budgets = self.image_budget * (2 if environment.compose else 1) + sum(check.budget for check in checks if check)
        for work in self.task.stage_specs:
            budgets += work.agent.budget + work.verifier.budget + sum(hook.budget for hook in work.hooks)
            budgets += self.script_budget * (self.may_rebuild + work.layout.has_setup)
            budgets += _HOUSEKEEPING_STEPS * self._rules.housekeeping_budget
            budgets += work.separate.budget + self._rules.pending_budget if work.separate else 0
        reruns = sum(self._rules.download_window + 2 * work.verifier.budget for work in self.task.stage_specs)
        # A control run takes as long as the attempt's own steps.
        return 2 * budgets + reruns

    def sandbox(self, confirm_lease: Callable[[], Awaitable[None]]) -> SandboxSpec:
        environment, routes, proxy_image = self.task.environment, self.routes, self._record.proxy_image
        verifiers = [
            VerifierSpec(own.cpus, own.memory_mb, own.gpus, own_routes.proxied)
            for own, own_routes in self._separate_verifiers()
        ]
        return SandboxSpec(
            trial_id=self._assignment.trial_id,
            attempt_id=self._assignment.attempt_id,
            lifetime=self.lifetime,
            public=routes.baseline.public,
            confirm_lease=confirm_lease,
            hosts=routes.named_hosts if routes.any_public else (),
            cpus=environment.cpus,
            memory_mb=environment.memory_mb,
            gpus=environment.gpus,
            services=self.composed.images if self.composed else {},
            # A service has no copy of the operator's certificates.
            service_env={
                name: url for name, url in routes.env(routes.baseline).items() if name.lower().endswith("_proxy")
            },
            verifiers=verifiers,
            proxy=ProxySpec(proxy_image, not routes.all_public) if routes.proxied and proxy_image else None,
            installed=None if self._for_verifier else self._record.installed,
            part="-ctl" * bool(self._assignment.control) + self.named("-verifier") * self._for_verifier,
            env=routes.env(routes.baseline) | self._resolve(environment.env),
        )

    def _command(
        self, name: str, line: str, user: str | None, budget: float, mark: int, env: Mapping[str, str] | None = None
    ) -> Command:
        user = user or self.image.user
        command = Command(self.named(name), line, user, self.workdir, budget, self._lowest_mark + mark, env or {})
        return replace(command, knows_local_names=not self.routes.all_public or bool(self._rules.outbound.proxy_env))

    def probe(self, check: Healthcheck, name: str, number: int) -> Command:
        return self._command(f"{name}-{number}", check.command, None, check.timeout, _HEALTHCHECK_MARK)

    def stage_setup(self) -> Command:
        return self._command("setup", "bash ./setup.sh", self.task.agent.user, self.script_budget, _SETUP_MARK)

    def agent_check(self) -> Command:
        return self._command(
            "check", line_for("check"), self._agent_user, _CHECK_BUDGET, _CHECK_MARK, self._agent_env()
        )

    def agent(self) -> Command | None:
        if self.profile.command is None or self.profile.on_host:
            return None
        line = line_for("agent") if self.launch.has_folder else self.profile.command
        command = self._command("agent", line, self._agent_user, self.agent_budget, _AGENT_MARK, self._agent_env())
        return replace(command, disk_mb=self.storage_mb)

    def hooks(self, *, in_main: bool) -> list[tuple[int, Hook]]:
        return [(number, hook) for number, hook in enumerate(self.task.hooks, 1) if (hook.service == MAIN) == in_main]

    def hook(self, number: int, hook: Hook) -> Command:
        # Its own mark, so that one that overruns does not take along what the one before it started.
        return self._command(f"hook-{number}", hook.command, hook.user, hook.budget, _HOOK_MARK - number)

    @property
    def may_rebuild(self) -> bool:
        given = self._pin.overrides.rebuild
        return self.profile.role is Role.AGENT and (self.policy.distrusts_agent if given is None else bool(given))

    def rebuild(self, instruction: str) -> Command | None:
        """As the agent's user and on its network, because a build runs what the agent wrote."""
        given = self._pin.overrides.rebuild
        if not (commands := rebuild_commands(instruction, self.workdir) if given is None else given):
            return None
        each = 'for command; do echo "+ $command"; bash -c "$command" || failed=$?; done; exit "${failed-0}"'
        line, env = f"set -- {shlex.join(commands)}; {each}", self.routes.env(self.routes.agent)
        return self._command("rebuild", line, self._agent_user, self.script_budget, _REBUILD_MARK, env)

    def verifier(self, local_names: Sequence[str] = ()) -> Command:
        verifier = self.task.verifier
        env = self.routes.env(self.routes.verifier, local_names) | self._resolve(verifier.env)
        # An image that brings its own tests may have lost the script's execute bit.
        line = "/tests/test.sh" if self.task.layout.tests else _OWN_TESTS
        line += "" if self.verifier_output else f" >/logs/{_VERIFIER_OUTPUT} 2>&1"
        # Bash would give its own process to a last command, and the leader of a process group cannot call `setsid`.
        command = self._command("verify", f"{line}\nexit", verifier.user, self.verifier_budget, _VERIFIER_MARK, env)
        # A task's figure is for the agent's work, and seldom counts the tools that its tests download.
        return replace(command, confined=False, disk_mb=max(self.storage_mb, DEFAULT_STORAGE_MB))

    def write_first_files(self, target: IO[bytes], folder: Path, skills: Mapping[str, bytes]) -> None:
        tar = TarWriter(target, time.time())
        tar.folder("logs/artifacts", 0o777)
        if self.routes.any_public or self.routes.proxied:
            for path, data in self._rules.outbound.files.items():
                tar.data(path, data)
        if self.stage is None or self._for_verifier:
            self._add_stage_files(tar, folder, skills)
        tar.end()

    def write_stage_files(self, target: IO[bytes], folder: Path, skills: Mapping[str, bytes]) -> None:
        tar = TarWriter(target, time.time())
        self._add_stage_files(tar, folder, skills)
        tar.end()

    def _add_stage_files(self, tar: TarWriter, folder: Path, skills: Mapping[str, bytes]) -> None:
        layout = self.task.layout
        for name in ("agent", "verifier"):
            tar.folder(f"logs/{name}", 0o777)
        if self.agent_output in self.task.logs_used_by_tests:
            tar.link(f"logs/{self.agent_output}", output_path(self.named("agent")))
        if self._uses_solution and layout.solution:
            for name in self.solution_folders:
                staging.add_scripts_folder(tar, folder / layout.solution, name[1:])
        if self.launch.has_folder and not self.profile.on_host:
            tar.folder(RUN_FOLDER[1:].rpartition("/")[0])
            self.launch.add_files(tar, RUN_FOLDER[1:], IN_SANDBOX, self.instruction(folder), skills)

    @property
    def solution_folders(self) -> list[str]:
        return ["/solution", "/oracle"][: 1 + self.task.layout.has_other_names] if self._uses_solution else []

    @property
    def tests_folders(self) -> list[str]:
        return ["/tests", "/verifier"][: 1 + self.task.layout.has_other_names] if self.task.layout.tests else []

    @property
    def left_by_the_stage_before(self) -> list[str]:
        """What the agent must not find: above all the tests, and what they printed."""
        output = state_folder(f"verify-{self._assignment.stage_number - 1}")
        return ["/tests", "/logs/agent", "/logs/verifier", output, *self.tests_folders[1:], *self.solution_folders]

    def write_tests(self, target: IO[bytes], folder: Path, logs: Mapping[str, bytes]) -> None:
        tar = TarWriter(target, time.time())
        tar.folder("logs/verifier", 0o777)
        for path, content in logs.items():
            tar.data(f"logs/{path}", content)
        for name in self.tests_folders:
            for tests in self.task.layout.tests:
                staging.add_scripts_folder(tar, folder / tests, name[1:])
        tar.end()

    @property
    def _agent_user(self) -> str:
        return UNPRIVILEGED if self.demotes_agent else self.task.agent.user or self.image.user

    def _agent_env(self) -> dict[str, str]:
        access = self.routes.agent
        env = self.routes.env(access) | self.launch.env(IN_SANDBOX, public=self.routes.passes_all(access))
        return env | self._resolve(self._solution_env)

    @property
    def _uses_solution(self) -> bool:
        return self.profile.role is Role.ORACLE

    @property
    def _solution_env(self) -> dict[str, str]:
        return self.task.solution_env if self._uses_solution else {}

    def _resolve(self, env: Mapping[str, str]) -> dict[str, str]:
        return resolve(env, self._known)


def _for_verifier(assignment: AttemptSpec, task: Task) -> AttemptSpec:
    control = assignment.control and replace(assignment.control, proxied=False)
    return replace(assignment, task=task.for_verifier(), setup=Setup(profile=NO_AGENT), control=control)
