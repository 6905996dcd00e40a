"""Looks at the images that an engine has, platform by platform."""

import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio

from trialyard.domain.attempts.record import Image
from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.docker import calls
from trialyard.sandbox.docker.client import EngineClient, ignoring
from trialyard.sandbox.fetching import BoundedCache, describe_image
from trialyard.sandbox.platforms import cannot_emulate
from trialyard.sandbox.protocol import ROOT
from trialyard.settings import MIB

COMMON_ARCHITECTURES = ("amd64", "arm64")
_OWN_COMMAND_SECONDS = 10


class LocalImages:
    def __init__(self, client: EngineClient, labels: Mapping[str, str]) -> None:
        """`labels` go on the containers that it makes for a moment."""
        self._client = client
        self._labels = dict(labels)
        self._runnable: BoundedCache[tuple[str, str], bool] = BoundedCache()

    async def find(self, name: str, architecture: str | None = None) -> Image | None:
        """Without `architecture`, any will do, and the engine's own is preferred."""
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
        """None if the engine finds no such program."""
        with ignoring(400):
            async with self._container(image.id, image.architecture, {"User": ROOT, **command}) as container:
                await calls.start(self._client, container)
                with anyio.move_on_after(seconds):
                    await self._client.json("wait for a container", f"containers/{container}/wait", {}, "POST")
                output = await calls.last_words(self._client, container)
                if await calls.inspect(self._client, container) is None:
                    raise InfrastructureError(f"the container that tried {image.name} was removed")
                return output
        return None

    @asynccontextmanager
    async def _container(self, image_id: str, architecture: str, command: Mapping[str, Any]) -> AsyncIterator[str]:
        host = {"NetworkMode": "none", "LogConfig": {"Type": "json-file"}, "Memory": 256 * MIB, "PidsLimit": 64}
        config = {"Image": image_id, "Labels": self._labels, "HostConfig": host, **command}
        async with calls.temporary(self._client, config, architecture) as container:
            yield container
