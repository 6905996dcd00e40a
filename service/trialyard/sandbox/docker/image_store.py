"""The images that an engine holds: finding them, evicting old builds, and checking for disk space."""

import gzip
import io
import json
import math
from collections.abc import Mapping
from contextlib import AbstractAsyncContextManager
from datetime import datetime
from functools import cache
from typing import Any
from uuid import UUID, uuid4

import anyio
import structlog

from trialyard.domain.attempts.record import Image
from trialyard.domain.faults import InfrastructureError
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.sandbox.api_errors import ignoring
from trialyard.sandbox.docker import calls
from trialyard.sandbox.docker.client import EngineClient
from trialyard.sandbox.images import BoundedCache, cannot_emulate, describe_image
from trialyard.sandbox.labels import ATTEMPT_LABEL, INSTALLATION_LABEL
from trialyard.sandbox.protocol import ROOT
from trialyard.settings import MIB

COMMON_ARCHITECTURES = ("amd64", "arm64")
_OWN_COMMAND_SECONDS = 10
_USED = "-used"

logger = structlog.get_logger()
_NEEDED_MB = 64


class LocalImages:
    """Examines an engine's images, platform by platform. `labels` go on the containers that it makes for that."""

    def __init__(self, client: EngineClient, labels: Mapping[str, str]) -> None:
        self._client = client
        self._labels = dict(labels)
        self._runnable: BoundedCache[tuple[str, str], bool] = BoundedCache()

    async def find(self, name: str, architecture: str | None = None) -> Image | None:
        """Return the image if the engine has it. Without `architecture` any will do, the engine's own first."""
        found = None
        with ignoring(400, 404):
            async with self._client.call(f"inspect the image {name}") as docker:
                found = await docker.images.inspect(name)
        if found is None:
            return None
        shown, digests = found.get("Architecture") or "", found.get("RepoDigests") or []
        if shown and architecture in (None, shown):
            return describe_image(found["Id"], name, shown, digests, found.get("Config") or {})
        if shown and architecture == self._client.architecture:
            return None
        # The containerd store keeps all of a name's platforms under one id. It shows only one, and none if it had a
        # layer already under another compression. A container's configuration has the image's.
        for each in [architecture] if architecture else COMMON_ARCHITECTURES:
            with ignoring(404):
                async with self._container(found["Id"], each, {"Cmd": ["none"]}) as container:
                    if created := await calls.inspect(self._client, container):
                        return describe_image(found["Id"], name, each, digests, created["Config"])
        return None

    async def require_runnable(self, image: Image) -> None:
        """Raise InfrastructureError if the engine can neither run nor emulate the image's architecture."""
        if self._runnable.get((image.id, image.architecture)):
            return
        # An image that has no shell is tried with its own command, which need not end.
        for command, seconds in (({"Entrypoint": ["/bin/sh", "-c", ":"]}, math.inf), ({}, _OWN_COMMAND_SECONDS)):
            if (output := await self._output_of(image, command, seconds)) is not None:
                if "exec format error" in output:
                    raise InfrastructureError(cannot_emulate(f"{image.name} is for linux/{image.architecture}"))
                break
        self._runnable.put((image.id, image.architecture), True)

    async def _output_of(self, image: Image, command: Mapping[str, Any], seconds: float) -> str | None:
        """Run a command in the image and return its output, or None if the engine finds no such program."""
        with ignoring(400):
            async with self._container(image.id, image.architecture, {"User": ROOT, **command}) as container:
                await calls.start(self._client, container)
                with anyio.move_on_after(seconds):
                    await calls.wait(self._client, container)
                output = await calls.log_tail(self._client, container)
                if await calls.inspect(self._client, container) is None:
                    raise InfrastructureError(f"the container that tried {image.name} was removed")
                return output
        return None

    def _container(self, image: str, architecture: str, command: Mapping[str, Any]) -> AbstractAsyncContextManager[str]:
        host = {"NetworkMode": "none", "LogConfig": {"Type": "json-file"}, "Memory": 256 * MIB, "PidsLimit": 64}
        config = {"Image": image, "Labels": self._labels, "HostConfig": host, **command}
        return calls.temporary(self._client, config, architecture)


class BuiltImages:
    """Keeps the images that an installation has built within a disk budget, by removing the least recently used.

    Use is recorded at most once a `period`, and an image used in the last two is never removed. Tagging an image
    records the time on the engine, so all its workers share one order of use, which survives them. The containerd
    store records nothing for a tag that the image already has, so each use takes a second tag off and puts it on again.
    """

    def __init__(self, client: EngineClient, installation: UUID, budget_bytes: int, period: float) -> None:
        self._client = client
        self._budget_bytes = budget_bytes
        self._period = period
        self._marked: dict[str, float] = {}
        self.repository = f"trialyard-{installation.hex[:12]}"
        self.labels = {INSTALLATION_LABEL: str(installation)}

    async def mark_used(self, name: str) -> None:
        if anyio.current_time() >= self._marked.get(name, 0):
            self._marked[name] = anyio.current_time() + self._period
            await self._client.delete(f"untag {name}", f"images/{name}{_USED}")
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


@cache
def _test_layer() -> bytes:
    packed = io.BytesIO()
    with gzip.open(packed, "wb", compresslevel=1) as file:
        tar = TarWriter(file)  # type: ignore[arg-type]
        tar.file("ballast", _NEEDED_MB * MIB, [bytes(MIB)] * _NEEDED_MB)
        tar.end()
    return packed.getvalue()


async def check_disk(client: EngineClient, built: BuiltImages) -> None:
    """Raise unless the engine has disk space. Its API reports none, so this stores an image and removes it."""
    # The labels let the sweeper have both, should this worker be killed in between.
    probe = uuid4()
    name, labels = f"{built.repository}:probe-{probe.hex}", built.labels | {ATTEMPT_LABEL: str(probe)}
    changes = "LABEL " + " ".join(f"{key}={value}" for key, value in built.labels.items())
    layer = await anyio.to_thread.run_sync(_test_layer)
    importing = {"fromSrc": "-", "repo": name, "changes": changes}
    await client.json("store an image", "images/create", importing, "POST", layer)
    try:
        await calls.remove_container(client, await calls.create_for_files(client, Image(id=name), labels))
    finally:
        await client.delete(f"remove {name}", f"images/{name}")
