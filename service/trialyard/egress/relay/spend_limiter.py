"""Keeps an attempt's model calls within its allowance."""

import asyncio
import time

from ..events import EventLog


class SpendLimiter:
    def __init__(self, allowance: float | None, events: EventLog, *, may_ask: bool) -> None:
        self._allowance = allowance
        self._events = events
        self._may_ask = may_ask
        self._answered: asyncio.Event | None = None
        self._asked_at = 0.0
        self._waited = 0.0
        self.spent = 0.0
        self.ran_out = False

    @property
    def limited(self) -> bool:
        return self._allowance is not None

    @property
    def is_empty(self) -> bool:
        return self._allowance is not None and self.spent >= self._allowance

    def grant(self, allowance: float) -> None:
        if self._allowance is not None:
            self._allowance = max(self._allowance, allowance)
        if self._answered:
            self._answered.set()
            self._answered, self._waited = None, self.waited(time.monotonic())

    def waited(self, until: float) -> float:
        """For a worker, which is no more the agent's doing than an outage is."""
        return self._waited + (max(until - self._asked_at, 0) if self._answered else 0)

    def close(self) -> None:
        self._may_ask = False
        self.grant(0)

    async def admits(self) -> bool:
        """Whether one more call may start. What it will cost is not known until it has ended."""
        while self.is_empty:
            if not self._may_ask:
                return False
            if self._answered is None:
                self._answered, self._asked_at = asyncio.Event(), time.monotonic()
                self._events.emit("needs_more", spent_usd=self.spent)
            await self._answered.wait()
        return True

    def refuse(self) -> None:
        if not self.ran_out:
            self.ran_out = True
            self._events.emit("ran_out", spent_usd=self.spent)
