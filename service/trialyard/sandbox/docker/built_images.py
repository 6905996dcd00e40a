"""Keeps the images that an installation has built within a disk budget.

Giving an image a tag records the time on the engine itself, so all workers of an engine share one
order of use, and it survives them. The containerd store records nothing for a tag that the image
already has, so each use takes a second tag off and puts it on again.
"""

import json
from datetime import datetime
from uuid import UUID

import anyio
import structlog

from trialyard.sandbox.docker.client import EngineClient, ignoring
from trialyard.sandbox.labels import INSTALLATION_LABEL

_USED = "-used"

logger = structlog.get_logger()


class BuiltImages:
    def __init__(self, client: EngineClient, installation: UUID, budget_bytes: int, period: float) -> None:
        """Use is recorded at most once a `period`, and an image used in the last two is never removed."""
        self._client = client
        self._budget_bytes = budget_bytes
        self._period = period
        self._marked: dict[str, float] = {}
        self.repository = f"trialyard-{installation.hex[:12]}"
        self.labels = {INSTALLATION_LABEL: str(installation)}

    async def mark_used(self, name: str) -> None:
        if anyio.current_time() >= self._marked.get(name, 0):
            self._marked[name] = anyio.current_time() + self._period
            with ignoring(404, 409):
                await self._client.json(f"untag {name}", f"images/{name}{_USED}", {}, "DELETE")
            async with self._client.call(f"tag {name}") as docker:
                await docker.images.tag(name, self.repository, tag=name.rpartition(":")[2] + _USED)

    async def evict(self) -> None:
        self._marked = {name: until for name, until in self._marked.items() if until > anyio.current_time()}
        filters = {"label": [f"{k}={v}" for k, v in self.labels.items()], "reference": [self.repository]}
        images = await self._client.json("list images", "images/json", {"filters": json.dumps(filters)})
        excess = sum(image["Size"] for image in images) - self._budget_bytes
        if excess <= 0:
            return
        async with self._client.call("describe itself") as docker:
            engine_now = datetime.fromisoformat((await docker.system.info())["SystemTime"])
        by_use = sorted([(await self._last_used(image["Id"], engine_now), n) for n, image in enumerate(images)])
        for used, index in by_use:
            if excess <= 0 or (engine_now - used).total_seconds() < 2 * self._period:
                return
            # By tag and without force, so the engine keeps what a container or another tag still needs.
            with ignoring(404, 409):
                for tag in sorted(images[index]["RepoTags"] or (), key=lambda tag: not tag.endswith(_USED)):
                    if tag.startswith(f"{self.repository}:"):
                        await self._client.json(f"remove {tag}", f"images/{tag}", {}, "DELETE")
                        if not tag.endswith(_USED):
                            logger.info("image.evicted", image=tag)
                excess -= images[index]["Size"]

    async def _last_used(self, image_id: str, if_gone: datetime) -> datetime:
        with ignoring(404):
            found = await self._client.json("inspect an image", f"images/{image_id}/json", {})
            return datetime.fromisoformat((found.get("Metadata") or {}).get("LastTagTime") or found["Created"])
        return if_gone
