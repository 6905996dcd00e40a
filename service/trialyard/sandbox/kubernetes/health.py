"""Runs an image's or a service's health check, which a cluster ignores."""

from dataclasses import dataclass
from typing import Any, Self

import anyio

from trialyard.sandbox.exec.housekeeping import Captured
from trialyard.sandbox.kubernetes.container import PodContainer

_DEFAULTS = {"interval": 30.0, "timeout": 30.0, "start_period": 0.0}
_LONGEST_PAUSE = 1.0


@dataclass(frozen=True)
class HealthCheck:
    command: list[str]
    retries: int
    interval: float
    timeout: float
    start_period: float

    @classmethod
    def of(cls, image: dict[str, Any], service: dict[str, Any] | None = None) -> Self | None:
        """From an image's configuration, under a Compose service's `healthcheck`."""
        built, given = image.get("Healthcheck") or {}, service or {}
        kind, *words = given.get("test") or built.get("Test") or ["NONE"]
        if kind == "NONE" or given.get("disable"):
            return None
        times = {
            key: given.get(key) or built.get(key.title().replace("_", ""), 0) / 1e9 or default
            for key, default in _DEFAULTS.items()
        }
        shell = (image.get("Shell") or ["/bin/sh", "-c"]) if kind == "CMD-SHELL" else []
        return cls([*shell, *words], given.get("retries") or built.get("Retries") or 3, **times)

    async def failure(self, container: PodContainer) -> str | None:
        """What it last said, once Docker would call it unhealthy. None once it passes or its process has ended."""
        last_chance, failures = anyio.current_time() + self.start_period + self.retries * self.interval, 0
        while True:
            said, began = Captured(), anyio.current_time()
            try:
                if not await container.run_bounded(self.command, "", self.timeout, said.write):
                    return None
            except TimeoutError:
                await said.write(b"it overran")
            if (failures := failures + 1) >= self.retries and began >= last_chance:
                return str(said)
            await anyio.sleep(min(self.interval, _LONGEST_PAUSE))
