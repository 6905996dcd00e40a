"""Decides whether a worker should claim. A broken engine would fail one trial after another."""

import anyio

from trialyard.domain.attempts.policy import Outcome, backoff
from trialyard.domain.attempts.record import Engine, StepName
from trialyard.domain.faults import FaultKind, InfrastructureError
from trialyard.sandbox.protocol import Backend

_TRUSTED_SECONDS = 1.0
_FAULTS_BEFORE_RESTING = 5
_LONGEST_REST = 30.0


class EngineHealth:
    """Tracks whether the worker's engine answers, has disk space and lets attempts succeed."""

    def __init__(self, backend: Backend, retry_delay: float) -> None:
        self._backend = backend
        self._retry_delay = retry_delay
        self._trusted_until = 0.0
        self._must_describe = True
        self._disk_was_full = False
        self._faults_in_a_row = 0
        self._resting_until = 0.0
        self.engine: Engine | None = None
        self.problem: str | None = None

    def note(self, outcome: Outcome) -> None:
        fault = outcome.own_fault
        if fault is None or fault.kind is not FaultKind.INFRASTRUCTURE:
            self._faults_in_a_row = 0
            return
        self._must_describe = True
        self._disk_was_full |= fault.is_full_disk
        # One job's registry says nothing about the engine.
        if fault.is_full_disk or fault.step not in (StepName.PREPARE, StepName.IMAGE, StepName.INSTALL):
            self._faults_in_a_row += 1
        excess = self._faults_in_a_row - (0 if fault.is_full_disk else _FAULTS_BEFORE_RESTING - 1)
        if excess > 0 and anyio.current_time() >= self._resting_until:
            self._resting_until = anyio.current_time() + min(backoff(excess, self._retry_delay), _LONGEST_REST)
            self.problem = f"{self._faults_in_a_row} attempts in a row failed, the last because {fault.message}"

    async def reach(self) -> Engine:
        """Return the engine once it has answered, which is enough for adopting. Raises InfrastructureError."""
        try:
            if self._must_describe or self.engine is None:
                self.engine = await self._backend.describe()
                self._must_describe = False
            elif anyio.current_time() >= self._trusted_until:
                await self._backend.ping()
            else:
                return self.engine
        except InfrastructureError as error:
            self._must_describe, self.problem = True, str(error)
            raise
        self._trusted_until = anyio.current_time() + _TRUSTED_SECONDS
        return self.engine

    async def can_start_more(self) -> bool:
        """Return whether to claim new trials. Raises InfrastructureError while the disk is full."""
        if anyio.current_time() < self._resting_until:
            return False
        if self._disk_was_full:
            try:
                await self._backend.check_disk()
            except InfrastructureError as error:
                self.problem = f"the engine's disk is full: {error}"
                self._resting_until = anyio.current_time() + 5 * self._retry_delay
                raise InfrastructureError(self.problem) from None
            self._disk_was_full = False
        self.problem = None
        return True
