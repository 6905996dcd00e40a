"""Pulls, builds and pushes images with a Docker engine."""

import hashlib
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

import anyio

from trialyard.domain.attempts.record import Image
from trialyard.domain.errors import SetupError
from trialyard.domain.faults import FaultError, InfrastructureError, TaskError
from trialyard.sandbox.docker.address import qualify, registry_credentials
from trialyard.sandbox.docker.builder import NO_LOGIN, NO_SUCH_IMAGE, NO_SUCH_PLATFORM, ImageBuilder
from trialyard.sandbox.docker.client import EngineClient, EngineError
from trialyard.sandbox.docker.image_store import COMMON_ARCHITECTURES, BuiltImages, LocalImages
from trialyard.sandbox.exec.housekeeping import Captured
from trialyard.sandbox.images import (
    RATE_LIMITED,
    BoundedCache,
    ImageFetcher,
    NoSuchImageError,
    NoSuchPlatformError,
    architecture_of,
)
from trialyard.sandbox.labels import ATTEMPT_LABEL, new_check_id
from trialyard.sandbox.protocol import Begin, ImageSpec, Sink
from trialyard.settings import Settings
from trialyard.system.outbound import OutboundConfig

_DEFAULT_PLATFORM = "DOCKER_DEFAULT_PLATFORM"


class DockerImages:
    """Gets each image onto the engine, for a platform that the engine can run."""

    def __init__(
        self,
        client: EngineClient,
        builder: ImageBuilder,
        built: BuiltImages,
        outbound: OutboundConfig,
        retry_delay: float,
    ) -> None:
        self._client = client
        self._builder = builder
        self._built = built
        self._ca_bundle = outbound.ca_bundle or b""
        self._fetcher = ImageFetcher(retry_delay)
        self.attempt_id = new_check_id()
        """The label on the containers that examine an image, so that a sweeper removes any that are left."""
        self._local = LocalImages(client, built.labels | {ATTEMPT_LABEL: str(self.attempt_id)})
        self._default_platform = _default_platform()
        self._pulled: BoundedCache[tuple[UUID, str, str], Image] = BoundedCache()
        self._pulls: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def get(self, spec: ImageSpec, output: Sink, begin: Begin) -> Image:
        """Get an image for the spec's platform, else the default one, else the engine's own, else any other."""
        platform = spec.platform or ("" if spec.prefers_native else self._default_platform)
        architecture = platform and architecture_of(platform)
        fetch: Callable[[], Awaitable[object]]
        if isinstance(spec.source, str):
            name, key = spec.source, (spec.scope, spec.source, platform)
            find = partial(self._find_pulled, key, architecture)
            fetch = partial(self._pull, key, architecture, output)
        else:
            name = self._tag(spec.digest, platform)
            find = partial(self._local.find, name)
            build = partial(self._builder.build, spec.source, name, self._built.labels, output)
            fetch = partial(self._fetch_any_platform, build, platform)
        if (image := await find()) is None:
            attributed = partial(_assign_fault, fetch, platform, task_asked=bool(spec.platform))
            image = await self._fetcher.get(spec, f"{name} {platform}".strip(), find, attributed, output, begin)
        elif name != spec.source:
            await self._built.mark_used(name)
        if image.architecture != self._client.architecture:
            await self._local.require_runnable(image)
            emulated = f"linux/{image.architecture} on an {self._client.architecture} engine"
            await output(f"{name} runs as {emulated}\n".encode())
        return image

    async def tools(self, settings: Settings, scope: UUID, retry_seconds: float, *, prefers_native: bool) -> Image:
        """Get the proxy_image, in which Trialyard runs its own scripts."""
        spec = ImageSpec(settings.proxy_image, "", scope, retry_seconds, prefers_native=prefers_native)
        return await self.get(spec, Captured().write, lambda **_: None)

    def _tag(self, digest: str, platform: str) -> str:
        """Name a build by its content alone, so that no task name has to fit the rules for image names."""
        content = hashlib.sha256((digest + platform).encode() + self._ca_bundle).hexdigest()
        return f"{self._built.repository}:{content[:32]}"

    async def _find_pulled(self, key: tuple[UUID, str, str], architecture: str) -> Image | None:
        """What a job has pulled is found by its id too, because a pull for another platform can take its name."""
        if image := await self._local.find(key[1], architecture or self._client.architecture):
            return image
        pulled = self._pulled.get(key)
        return pulled if pulled and await self._local.find(pulled.id, pulled.architecture) else None

    async def _pull(self, key: tuple[UUID, str, str], architecture: str, output: Sink) -> None:
        _, name, platform = key
        async with self._pulls.setdefault(name, anyio.Lock()):
            try:
                pulled = await self._fetch_any_platform(partial(pull, self._client, name, output), platform)
            except FaultError as error:
                # The engine may have it for another platform, with no registry to ask.
                image = await self._local.find(name)
                must_retry = isinstance(error, InfrastructureError) and (platform or RATE_LIMITED.search(str(error)))
                if image is None or must_retry:
                    raise
                if platform:
                    raise NoSuchPlatformError(f"{name} is for linux/{image.architecture}, and {error}") from None
            else:
                image = await self._local.find(name, architecture_of(pulled) if pulled else None)
                # An engine pulls an image that has a single platform, whichever was asked for.
                if image is None and platform and await self._local.find(name):
                    raise NoSuchPlatformError(f"{name} is for another platform")
        if image:
            self._pulled.put(key, image)

    async def _fetch_any_platform(self, fetch: Callable[[str], Awaitable[None]], platform: str) -> str:
        """Fetch for `platform`, or with none for the first that the image exists for. Return the one that worked."""
        others = [f"linux/{each}" for each in COMMON_ARCHITECTURES if each != self._client.architecture]
        errors = []
        for each in [platform] if platform else ["", *others]:
            try:
                await fetch(each)
            except NoSuchImageError as error:
                errors.append(error)
            else:
                return each
        raise errors[0]


def _default_platform() -> str:
    try:
        if platform := os.environ.get(_DEFAULT_PLATFORM, ""):
            architecture_of(platform)
    except TaskError as error:
        raise SetupError(f"{_DEFAULT_PLATFORM}: {error}") from None
    return platform


async def _assign_fault(fetch: Callable[[], Awaitable[object]], platform: str, *, task_asked: bool) -> None:
    """An image that lacks a platform is the task's fault only if the task asked for that platform."""
    try:
        await fetch()
    except NoSuchPlatformError as error:
        if task_asked:
            raise TaskError(f"there is no image for {platform}: {error}") from None
        wanted = f"{platform}, the worker's {_DEFAULT_PLATFORM}" if platform else " or ".join(COMMON_ARCHITECTURES)
        raise InfrastructureError(f"there is no image for {wanted}: {error}") from None


async def pull(client: EngineClient, name: str, output: Sink, platform: str = "") -> None:
    """Pull an image. The caller sets the deadline."""
    repository, tag = qualify(name)
    credentials = await _credentials(repository)
    try:
        async with client.call(f"pull {name}", math.inf) as docker:
            events = docker.images.pull(repository, tag=tag, auth=credentials, platform=platform or None, stream=True)
            await _report(events, name, output)
    except EngineError as error:
        if error.status is None or NO_LOGIN.search(str(error)):
            raise
        if NO_SUCH_PLATFORM.search(str(error)):
            raise NoSuchPlatformError(str(error)) from None
        if error.status in (400, 404) or NO_SUCH_IMAGE.search(str(error)):
            raise NoSuchImageError(str(error)) from None
        raise


async def push(client: EngineClient, name: str, output: Sink) -> None:
    """Push an image. The caller sets the deadline."""
    repository, tag = qualify(name)
    credentials = await _credentials(repository)
    async with client.call(f"push {name}", math.inf) as docker:
        await _report(docker.images.push(repository, tag=tag, auth=credentials, stream=True), name, output)


async def _credentials(repository: str) -> dict[str, str] | None:
    try:
        return await registry_credentials(repository)
    except (SetupError, OSError, ValueError) as error:
        raise InfrastructureError(f"cannot read the credentials for {repository}: {error}") from None


async def _report(events: AsyncIterator[dict[str, Any]], name: str, output: Sink) -> None:
    last_status: dict[str, str] = {}
    async for event in events:
        part, status = event.get("id", name), event.get("status", "")
        # The containerd store repeats the status of each layer ten times a second.
        if not event.get("progressDetail") and last_status.get(part) != status:
            last_status[part] = status
            await output(f"{part}: {status}\n".encode())
