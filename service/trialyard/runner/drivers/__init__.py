"""The ways to run an agent. A new one implements `AgentDriver`, and `driver_for` chooses it."""

from trialyard.runner.attempt_sandbox import AttemptSandbox
from trialyard.runner.drivers.in_sandbox import SandboxDriver
from trialyard.runner.drivers.on_host import HostDriver
from trialyard.runner.drivers.protocol import AgentDriver, DriverCallbacks


def driver_for(main: AttemptSandbox, callbacks: DriverCallbacks) -> AgentDriver:
    return HostDriver(main, callbacks) if main.plan.agent.profile.on_host else SandboxDriver(main)
