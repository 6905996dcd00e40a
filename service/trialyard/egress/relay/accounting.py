"""The running totals of an attempt's model calls: how they ended, and what they cost."""

import asyncio
import time

from ..commands import EventLog
from .failures import CallFailure, FailureCause


class CallStatsRecorder:
    """Counts how the provider answered an agent's calls. From its report, the worker decides whose fault it was."""

    def __init__(self) -> None:
        self._failing_since: float | None = None
        self._lost = 0.0
        self._refusal: str | None = None
        self.failure: CallFailure | None = None
        self.successes = 0
        self.calls = 0
        self.answers = 0

    def record(self, began: float, failure: CallFailure | None) -> None:
        """Count a finished call. A refusal is the model's answer, whether it comes as a success or as an error."""
        if failure and failure.cause is not FailureCause.REFUSAL:
            self.failure, self._refusal = failure, None
            if self._failing_since is None and failure.is_transient:
                self._failing_since = began
            return
        if self._failing_since is not None:
            self._lost += max(began - self._failing_since, 0)
        self._failing_since = self.failure = None
        self._refusal = failure.message if failure else None
        self.successes += 1

    def report(self, at: float) -> dict[str, object]:
        return {
            "calls": self.calls,
            "answers": self.answers,
            "succeeded": self.successes,
            "last_failure": self.failure and _describe(self.failure),
            "last_refusal": self._refusal,
            "lost_sec": self._lost + (max(at - self._failing_since, 0) if self._failing_since is not None else 0),
        }

    @staticmethod
    def control_result(failure: CallFailure | None) -> dict[str, object]:
        """Return what the control call changes in the report. Its failure counts if it says whether to retry."""
        is_decisive = failure and (failure.is_transient or failure.limit or failure.cause is FailureCause.KEY)
        return {"refuses_everything": failure is not None} | (
            {"last_failure": _describe(failure)} if failure and is_decisive else {}
        )


def _describe(failure: CallFailure) -> dict[str, object]:
    return {
        "status": failure.status,
        "message": failure.message,
        "limit": failure.limit,
        "retry_after_sec": failure.retry_after,
        "key_refused": failure.cause is FailureCause.KEY,
    }


class SpendLimiter:
    """Keeps an attempt's calls within its allowance in USD. With `may_ask`, it waits for the worker to raise it."""

    def __init__(self, allowance: float | None, events: EventLog, *, may_ask: bool) -> None:
        self._allowance = allowance
        self._events = events
        self._may_ask = may_ask
        self._granted: asyncio.Event | None = None
        self._asked_at = 0.0
        self._waited = 0.0
        self.spent = 0.0
        self.ran_out = False

    @property
    def limited(self) -> bool:
        return self._allowance is not None

    @property
    def is_exhausted(self) -> bool:
        return self._allowance is not None and self.spent >= self._allowance

    def grant(self, allowance: float) -> None:
        if self._allowance is not None:
            self._allowance = max(self._allowance, allowance)
        if self._granted:
            self._granted.set()
            self._granted, self._waited = None, self.waited(time.monotonic())

    def waited(self, until: float) -> float:
        """Return the seconds spent waiting for the worker, which do not count against the agent."""
        return self._waited + (max(until - self._asked_at, 0) if self._granted else 0)

    def close(self) -> None:
        self._may_ask = False
        self.grant(0)

    async def admits(self) -> bool:
        """Return whether one more call may start. What it will cost is not known until it has ended."""
        while self.is_exhausted:
            if not self._may_ask:
                return False
            if self._granted is None:
                self._granted, self._asked_at = asyncio.Event(), time.monotonic()
                self._events.emit("needs_more", spent_usd=self.spent)
            await self._granted.wait()
        return True

    def refuse(self) -> None:
        if not self.ran_out:
            self.ran_out = True
            self._events.emit("ran_out", spent_usd=self.spent)
