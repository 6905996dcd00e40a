"""One call to a provider, and what its ending means."""

import time
from dataclasses import dataclass, field

import h11

from ..wire import Peer
from .endings import AnswerEnding
from .failures import CallFailure, read_failure
from .routing import Request


@dataclass(eq=False)
class Call:
    request: Request
    client: Peer | None
    began: float = field(default_factory=time.monotonic)
    heard: float = field(default_factory=time.monotonic)
    reading: AnswerEnding = field(default_factory=AnswerEnding)
    status: int | None = None
    received: int = 0
    broke: str | None = None
    abandoned: bool = False
    retry_after: float | None = None
    held_back: tuple[h11.Response, bytes] | None = None
    """An error, which the agent gets only if the call is not tried again."""

    def failure(self) -> CallFailure | None:
        reading = self.reading
        if self.status is not None and self.status >= 300:
            return read_failure(next(iter(reading.errors), {}), self.status, self.retry_after)
        if failures := [read_failure(error) for error in reading.errors]:
            # A stream may report one error twice, and name it only once.
            return max(failures, key=lambda failure: (failure.cause is not None, bool(failure.message)))
        if self.abandoned:
            return CallFailure(None, "the agent's step ended first")
        if reading.ended and (reading.streamed or not self.broke):
            return None
        return CallFailure(None, self.broke or "it was cut off, or is not this API's")
