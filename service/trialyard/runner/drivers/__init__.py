"""The ways to run an agent. A new one implements `AgentDriver`, and `driver_for` chooses it."""

from trialyard.runner.attempt_sandbox import AttemptSandbox
from trialyard.runner.drivers.in_sandbox import SandboxDriver
from trialyard.runner.drivers.on_host import HostDriver
from trialyard.runner.drivers.protocol import AgentDriver, DriverCallbacks
from trialyard.runner.drivers.python.driver import PythonDriver


def driver_for(main: AttemptSandbox, callbacks: DriverCallbacks) -> AgentDriver:
    profile = main.plan.agent.profile
    if profile.import_path:
        return PythonDriver(main, callbacks)
    return HostDriver(main, callbacks) if profile.on_host else SandboxDriver(main)
