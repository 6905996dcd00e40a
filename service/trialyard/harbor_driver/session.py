"""One agent's life in a trial: its set-up, a run for each stage, and the collection of its logs after each."""

import asyncio
import json
import math
import time
import traceback
from pathlib import Path

from harbor.agents.base import BaseAgent
from harbor.models.agent.context import AgentContext

from . import logs
from .agents import construct, summary, uses_tmux
from .calls import Caller
from .environments import SandboxEnvironment
from .protocol import DESCRIPTION, HOME, ClassDescription, Order, OrderStatus

# `bundle_tmux.sh` makes the first, for use at the second.
_TMUX_FILES, _TMUX_PLACE = Path(HOME, "tmux"), "/opt/trialyard/tmux"


class AgentSession:
    """Carries out a worker's orders, one at a time. Each gives a status, and what went wrong."""

    def __init__(self, first: Order) -> None:
        self._spec = first["agent"]
        self._caller = Caller()
        self._environment = SandboxEnvironment(self._spec, self._caller)
        self._agent: BaseAgent | None = None
        self._context = AgentContext()
        self._timeout: asyncio.Timeout | None = None

    async def carry_out(self, order: Order) -> tuple[OrderStatus, str]:
        # A task's stages can name different users.
        self._environment.default_user = order["agent"]["user"]
        action = {"setup": self._set_up, "run": self._run, "collect": self._collect}[order["action"]]
        result = await action(order)
        return (OrderStatus.BROKEN, summary(self._caller.failure)) if self._caller.failure else result

    def interrupt(self) -> None:
        """End the run as its deadline would."""
        if self._timeout and not self._timeout.expired():
            self._caller.deadline = 0
            self._timeout.reschedule(0)

    async def _set_up(self, order: Order) -> tuple[OrderStatus, str]:
        if self._agent:
            return OrderStatus.DONE, ""
        try:
            self._agent = construct(self._spec)
        except Exception as error:
            return _failed(OrderStatus.INVALID, error)
        try:
            await self._bring_tmux()
            with self._environment.scoped_exec_env(self._agent.extra_env):
                await self._agent.setup(environment=self._environment)
        except Exception as error:
            return _failed(OrderStatus.RAISED, error)
        print(f"{self._agent.name()} {self._agent.version() or '(version unknown)'} is set up")
        return OrderStatus.DONE, ""

    async def _bring_tmux(self) -> None:
        if uses_tmux() and (await self._environment.exec("tmux -V")).return_code != 0:
            await self._environment.upload_dir(_TMUX_FILES, _TMUX_PLACE)
            await self._environment.upload_file(_TMUX_FILES / "tmux", "/usr/local/bin/tmux")

    async def _run(self, order: Order) -> tuple[OrderStatus, str]:
        if (agent := self._agent) is None:
            return OrderStatus.BROKEN, "its process has ended since the agent was set up"
        environment, self._context = self._environment, AgentContext()
        environment.on_exec = logs.record_command
        self._caller.deadline = time.monotonic() + order["budget"]
        result, timeout = (OrderStatus.DONE, ""), asyncio.timeout(order["budget"])
        try:
            async with timeout as self._timeout:
                with environment.scoped_exec_env(agent.extra_env):
                    await agent.set_web_tools_disabled(order["is_restricted"], environment)
                    await agent.run(instruction=order["instruction"], environment=environment, context=self._context)
        except BaseException as error:
            result = result if timeout.expired() else _failed(OrderStatus.RAISED, error)
        self._timeout, self._caller.deadline = None, math.inf
        return (OrderStatus.TIMED_OUT, "") if timeout.expired() else result

    async def _collect(self, order: Order) -> tuple[OrderStatus, str]:
        """Hand the logs over. It also works in a new process, after the one that ran the agent has been killed."""
        result, unchanged = (OrderStatus.DONE, ""), logs.add_sandbox_logs()
        try:
            agent = self._agent
            if agent is None and _description()["is_installed"]:
                agent = construct(self._spec)
            if agent and self._context.is_empty():
                agent.populate_context_post_run(self._context)
        except Exception as error:
            result = _failed(OrderStatus.RAISED, error)
        logs.hand_over(order, self._context, unchanged)
        return result


def _description() -> ClassDescription:
    found: ClassDescription = json.loads(Path(DESCRIPTION).read_bytes())
    return found


def _failed(status: OrderStatus, error: BaseException) -> tuple[OrderStatus, str]:
    traceback.print_exception(error)
    return status, summary(error)
