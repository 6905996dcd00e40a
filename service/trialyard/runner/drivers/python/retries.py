"""Repeats a call that the engine fails while a Python agent runs. Giving up would waste all that the agent has done."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import anyio
import tenacity

from trialyard.domain.faults import InfrastructureError
from trialyard.runner.plan.plan import Plan
from trialyard.sandbox.protocol import SandboxEndedError

T = TypeVar("T")


async def with_retries(plan: Plan, action: Callable[[], Awaitable[T]]) -> T:
    began, budget = anyio.current_time(), plan.config.retry_budget(plan.spec.record)

    def is_worth_retrying(error: BaseException) -> bool:
        if not isinstance(error, InfrastructureError) or isinstance(error, SandboxEndedError):
            return False
        return anyio.current_time() - began <= budget.given(error)

    retry, wait = tenacity.retry_if_exception(is_worth_retrying), tenacity.wait_fixed(plan.config.retry_delay)
    return await tenacity.AsyncRetrying(retry=retry, wait=wait)(action)
