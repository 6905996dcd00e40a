"""Pins each image by its digest. What has to be built is built once, on a Docker engine, and pushed to the registry."""

import hashlib
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

from trialyard.domain.attempts.record import Image
from trialyard.domain.errors import SetupError
from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.domain.tasks.compose import Build
from trialyard.sandbox.docker import backend as docker
from trialyard.sandbox.docker.builder import ImageBuilder
from trialyard.sandbox.docker.images import push
from trialyard.sandbox.images import (
    BoundedCache,
    ImageFetcher,
    NoSuchImageError,
    NoSuchPlatformError,
    architecture_of,
    describe_image,
)
from trialyard.sandbox.kubernetes.lock import LeaseLocks
from trialyard.sandbox.kubernetes.registry import ImageManifest, RegistryClient, without_scheme
from trialyard.sandbox.protocol import Begin, ImageSpec, Sink, UnreachableError
from trialyard.settings import Settings
from trialyard.system.outbound import OutboundConfig


class RegistryImages:
    def __init__(
        self, registries: RegistryClient, locks: LeaseLocks, settings: Settings, outbound: OutboundConfig, scratch: Path
    ) -> None:
        self._registries = registries
        self._locks = locks
        self._settings = settings
        self._outbound = outbound
        self._scratch = scratch
        self._fetcher = ImageFetcher(settings.retry_delay_sec)
        self._tools: Image | None = None
        self._named: BoundedCache[tuple[UUID, str], Image] = BoundedCache()
        self._configs: BoundedCache[str, dict[str, Any]] = BoundedCache()

    async def get(
        self,
        spec: ImageSpec,
        output: Sink,
        begin: Begin,
        prepare: Callable[[], Awaitable[None]] | None = None,
    ) -> Image:
        """A name is looked up once for a job. `prepare` fills a build's folder, if it comes to a build."""
        if spec.platform and architecture_of(spec.platform) != self._settings.kubernetes_architecture:
            raise InfrastructureError(
                f"the task asks for {spec.platform}, and the workers' kubernetes_architecture is "
                f"{self._settings.kubernetes_architecture}"
            )
        name = spec.source if isinstance(spec.source, str) else self._tag(spec.digest)

        async def find() -> Image | None:
            return self._named.get((spec.scope, name))

        async def fetch() -> None:
            if isinstance(spec.source, str):
                found = await self._registries.resolve(name, spec.scope)
            else:
                found = await self._pushed(name) or await self._build(spec.source, name, output, begin, prepare)
            self._configs.put(found.reference, found.config)
            image = describe_image(found.digest, found.reference, found.architecture, [found.reference], found.config)
            self._named.put((spec.scope, name), image)

        # Whoever waits for another's build waits for its push too, which no task is to blame for.
        wait = partial(begin, is_tasks=False)
        return await find() or await self._fetcher.get(spec, name, find, fetch, output, wait)

    async def tools(self) -> Image:
        if self._tools is None:
            found = await self._of_our_own(self._settings.proxy_image)
            self._tools = Image(id=found.digest, name=found.reference)
        return self._tools

    async def config(self, reference: str) -> dict[str, Any]:
        if (config := self._configs.get(reference)) is None:
            self._configs.put(reference, config := (await self._of_our_own(reference)).config)
        return config

    async def _of_our_own(self, name: str) -> ImageManifest:
        try:
            return await self._registries.resolve(name)
        except TaskError as error:
            raise InfrastructureError(str(error)) from None

    def _tag(self, digest: str) -> str:
        if not self._settings.registry:
            raise InfrastructureError("an image has to be built, and the worker has no registry setting to push it to")
        content = f"{digest}\0{self._settings.kubernetes_architecture}".encode() + (self._outbound.ca_bundle or b"")
        return f"{without_scheme(self._settings.registry)}:{hashlib.sha256(content).hexdigest()[:32]}"

    async def _pushed(self, tag: str) -> ImageManifest | None:
        try:
            return await self._registries.resolve(tag)
        except NoSuchImageError:
            return None
        except TaskError as error:
            raise InfrastructureError(f"the registry setting cannot be used: {error}") from None

    async def _build(
        self,
        build: Build,
        tag: str,
        output: Sink,
        begin: Begin,
        prepare: Callable[[], Awaitable[None]] | None,
    ) -> ImageManifest:
        async with self._locks.holding(f"trialyard-build-{tag.rpartition(':')[2]}"):
            if found := await self._pushed(tag):
                return found
            begin()
            if prepare:
                await prepare()
            try:
                await self._build_and_push(build, tag, output, begin)
            except (SetupError, UnreachableError) as error:
                raise InfrastructureError(f"there is no engine to build on: {error}") from None
        if found := await self._pushed(tag):
            return found
        raise InfrastructureError(f"the registry does not have {tag} after it was pushed")

    async def _build_and_push(self, build: Build, tag: str, output: Sink, begin: Begin) -> None:
        async with docker.connect(self._settings) as engine:
            await docker.describe(engine)
            builder = ImageBuilder(engine.address, self._settings, self._outbound, self._scratch)
            platform = f"linux/{self._settings.kubernetes_architecture}"
            try:
                await builder.build(build, tag, {}, output, platform)
            except NoSuchPlatformError as error:
                raise InfrastructureError(f"there is no image for {platform}, which the nodes need: {error}") from None
            begin(is_tasks=False)
            await push(engine, tag, output)
            # BuildKit's cache keeps its layers, within the engine's own limits.
            with suppress(InfrastructureError):
                await engine.json(f"remove {tag}", f"images/{tag}", {}, "DELETE")
