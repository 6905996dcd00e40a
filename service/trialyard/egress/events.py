"""The proxy's log: numbered JSON lines, so that a reader can tell when it has them all."""

import json
from collections.abc import Callable
from datetime import UTC, datetime

from .commands import Decision

MAX_DECISIONS = 20_000


class EventLog:
    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._decisions = 0
        self.count = 0

    def emit(self, kind: str, **fields: object) -> None:
        self.count += 1
        time = datetime.now(UTC).isoformat(timespec="milliseconds")
        self._write(json.dumps({"seq": self.count, "event": kind, "time": time, **fields}).encode() + b"\n")

    def decide(self, decision: Decision, host: str, port: int, phase: str, reason: str) -> None:
        self._decisions += 1
        if self._decisions <= MAX_DECISIONS:
            self.emit("egress", decision=decision, host=host[:255], port=port, phase=phase, reason=reason[:200])
        elif self._decisions == MAX_DECISIONS + 1:
            self.emit("egress_cut")
