"""Works out what a sandbox may reach in each phase, and whether that takes a proxy."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from trialyard.domain.attempts.egress import NetworkAccess
from trialyard.domain.attempts.record import Composed
from trialyard.domain.jobs.profiles import Role
from trialyard.domain.tasks.hosts import host_rule
from trialyard.domain.tasks.task import Phase, StageSpec
from trialyard.egress import commands
from trialyard.runner.spec import AttemptSpec, RunnerConfig
from trialyard.sandbox.protocol import API_WITH_CLOSED_NETWORKS


class Routes:
    def __init__(self, assignment: AttemptSpec, rules: RunnerConfig, composed: Callable[[], Composed | None]) -> None:
        task, profile, provider = assignment.task, assignment.setup.profile, assignment.setup.provider
        self._outbound = rules.outbound
        self._composed = composed
        self._task_env = task.environment.env
        self.baseline = NetworkAccess.of(task.environment.network, task.environment.allowed_hosts)
        self.agent, self.verifier = _accesses(assignment, task, self.baseline)
        # A public phase needs no list, except to reach these at private addresses.
        self.named_hosts = _jobs_hosts(assignment)
        self._phases = {"start": self.baseline, "agent": self.agent, "verify": self.verifier}
        self._first_rank = len(self._phases) * assignment.stage_number
        self.relays = provider is not None and not profile.on_host
        # The sandbox is made once, for all stages.
        every = [
            self.baseline,
            *(access for work in task.stage_specs for access in _accesses(assignment, work, self.baseline)),
        ]
        self.all_public = all(access.public for access in every)
        self.any_public = any(access.public for access in every)
        self.switches = self.any_public and not self.all_public
        # A probe must meet what an agent with a model would.
        probing = profile.role is Role.PROBE and not profile.on_host
        has_hosts = any(access.hosts for access in every)
        # Services need the engine's resolver, and only a proxy can keep that from answering for the outside at times.
        # On an older engine, it goes on answering even for a sandbox that has left every network.
        is_older = (engine := assignment.record.engine) is not None and engine.api_version < API_WITH_CLOSED_NETWORKS
        filters_names = self.switches and (task.environment.compose is not None or is_older)
        hides_password = self.any_public and bool(self._outbound.passwords)
        confirms = rules.restricts_by_proxy and not self.all_public
        imitates = assignment.control is not None and assignment.control.proxied
        self.proxied = self.relays or probing or has_hosts or filters_names or hides_password or confirms or imitates

    def access(self, phase: str) -> NetworkAccess:
        return self._phases[phase]

    def passes_all(self, access: NetworkAccess) -> bool:
        """The proxy is no way out for a `main` that its Compose file keeps in, unless other services need it to be."""
        walled = (composed := self._composed()) is not None and not composed.main_reaches_out
        return access.public and not (walled and self.all_public and not self._outbound.passwords)

    def order(self, phase: str) -> commands.ProxyCommand:
        access, rank = self._phases[phase], self._first_rank + list(self._phases).index(phase)
        hosts = self.named_hosts if (public := self.passes_all(access)) else access.hosts
        return {"phase": {"name": phase, "public": public, "hosts": hosts}, "rank": rank}

    def env(self, access: NetworkAccess, local_names: Sequence[str] = ()) -> dict[str, str]:
        """The variables of a phase. `local_names` are further names for the sandbox itself."""
        neighbours = [*(composed.hosts if (composed := self._composed()) else []), *local_names]
        given = self._outbound.env(access, proxied=self.proxied, neighbours=neighbours)
        # Every command inherits the baseline's. The script that starts it unsets those that are empty.
        inherited = self._outbound.env(self.baseline, proxied=self.proxied, neighbours=[])
        cleared = {name: "" for name in inherited if name.lower().endswith("_proxy")}
        return {name: value for name, value in (cleared | given).items() if name not in self._task_env}


def _accesses(assignment: AttemptSpec, work: StageSpec, baseline: NetworkAccess) -> tuple[NetworkAccess, NetworkAccess]:
    """In the agent's phase and the verifier's. Whoever runs elsewhere leaves the sandbox as it is."""
    agent = _agent_access(assignment, work.agent) if _has_agent(assignment) else baseline
    return agent, agent if work.separate else NetworkAccess.of(work.verifier.network, work.verifier.allowed_hosts)


def _has_agent(assignment: AttemptSpec) -> bool:
    return bool(assignment.setup.profile.command) and not assignment.setup.profile.on_host


def _agent_access(assignment: AttemptSpec, phase: Phase) -> NetworkAccess:
    access = NetworkAccess.of(phase.network, phase.allowed_hosts)
    if assignment.pin.policy.distrusts_agent:
        access = NetworkAccess(hosts=access.hosts)
    return access.widened(_jobs_hosts(assignment))


def _jobs_hosts(assignment: AttemptSpec) -> list[str]:
    """Return what the job's agent may reach in any task."""
    pin, setup = assignment.pin, assignment.setup
    hosts = [*setup.profile.hosts, *pin.overrides.allowed_hosts]
    if not pin.policy.distrusts_agent:
        hosts += filter(None, (server.host(pin.env | dict(assignment.secrets)) for server in pin.mcp_servers))
    rules = []
    for host in hosts:
        with suppress(ValueError):
            rules.append(host_rule(host))
    return rules
