"""The loop of every background service: one bounded pass, then a wait for a notification or the next poll."""

from collections.abc import Awaitable, Callable

import anyio
import structlog

from trialyard.domain.errors import TrialyardError
from trialyard.domain.faults import FaultError
from trialyard.store.postgres.notifier import Listener

_RETRY_SECONDS = 1.0

logger = structlog.get_logger()


class PeriodicTask:
    """Runs a function over and over. A pass that fails is logged and does not stop the loop."""

    def __init__(self, name: str, one_pass: Callable[[], Awaitable[bool]], wake: Listener, every: float) -> None:
        """`one_pass` returns whether there may be more to do at once."""
        self._name = name
        self._one_pass = one_pass
        self._wake = wake
        self._every = every
        self.problem: str | None = None
        """Why the last pass failed."""

    async def run(self) -> None:
        while True:
            try:
                more = await self._one_pass()
            except Exception as error:
                self._report(error)
                await anyio.sleep(min(self._every, _RETRY_SECONDS))
                continue
            if self.problem is not None:
                logger.info(f"{self._name}.resumed")
                self.problem = None
            await (anyio.lowlevel.checkpoint() if more else self._wake.wait(self._every))

    def _report(self, error: Exception) -> None:
        """Log a failure once for each cause, so that an outage does not flood the log."""
        if self.problem != (problem := str(error) or type(error).__name__):
            expected = isinstance(error, TrialyardError | FaultError)
            logger.warning(f"{self._name}.stalled", error=problem, exc_info=None if expected else error)
            self.problem = problem
