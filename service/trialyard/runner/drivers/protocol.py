"""What the runner asks of each way to run an agent."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from trialyard.domain.attempts.isolation import Isolation
from trialyard.domain.attempts.record import Process
from trialyard.runner.proxy_monitor import ProxyMonitor
from trialyard.runner.step_runner import RunningStep
from trialyard.sandbox.protocol import Proxy


@dataclass(frozen=True)
class AgentResult:
    """How an agent's run ended. The runner redacts its texts."""

    exit_code: int | None
    timed_out: bool
    start_failure: str = ""
    """What the shell said of a command that it could not start."""
    survivors: Sequence[Process] = ()
    isolation: Isolation | None = None
    """A probe's findings, if it did not leave its report in the sandbox."""


@dataclass(frozen=True)
class DriverCallbacks:
    """What a driver can ask of its attempt."""

    monitor: Callable[[Proxy], ProxyMonitor]
    """Meters a proxy of the driver's own."""
    note: Callable[[str], None]
    cancel: Callable[[], None]


class AgentDriver(Protocol):
    """Runs an attempt's agent, so that its work ends up in the sandbox and its logs in /logs/agent there.

    The methods that raise do so with a FaultError. What has no default here is what a driver must implement.
    """

    has_own_secrets: bool = False
    """Whether its logs may hold secrets that the sandbox must not see."""

    def check(self) -> None:
        """Raise if this worker cannot run the agent. It is called before anything is built."""
        return

    @property
    def needs_setup(self) -> bool:
        """Whether `set_up` or `try_out` has anything to do."""
        return False

    async def set_up(self) -> None:
        """Prepare the sandbox for the agent, before the network becomes the agent's."""
        return

    async def try_out(self, step: RunningStep) -> None:
        """Raise if the agent cannot run, now that the sandbox is ready for it."""
        return

    async def run(self, step: RunningStep) -> AgentResult | None:
        """Run the agent to its end or its deadline. Returns None if there is nothing to run.

        It sets the step's `deadline` and stores it once the agent has started. If that is set already, an earlier
        worker started the agent: pick it up or raise, but never start it again.
        """

    async def interrupt(self) -> None:
        """End the running agent as its deadline would, because it has reached its spend limit."""

    async def stop(self) -> None:
        """Kill all that the agent has left running, and confirm it."""

    def proxy_logs(self) -> dict[str, bytes]:
        """Return the logs of a proxy of the driver's own, by their names among the trial's files."""
        return {}
