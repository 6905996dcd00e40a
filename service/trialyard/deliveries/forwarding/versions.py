"""Makes sure that a Gateway host has the benchmark version that an evaluation measured."""

import tempfile
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import quote
from uuid import UUID

import anyio

from trialyard.deliveries.client import PermanentError, TransientError
from trialyard.deliveries.forwarding.host import GatewayHost
from trialyard.domain.errors import InvalidError, UnavailableError
from trialyard.domain.tasks.versions import VersionSummary
from trialyard.formats.archives.tree import CHUNK
from trialyard.formats.uploads import gateway_hash, pack_for_gateway, read_capped
from trialyard.store.benchmarks.versions import Versions

T = TypeVar("T")


class VersionForwarder:
    """Finds a version on a Gateway host by its content hash, and pushes it if it is not there."""

    def __init__(self, versions: Versions, home: Path) -> None:
        self._versions = versions
        self._home = home
        self._hashes: dict[UUID, str] = {}

    async def find_or_push(self, host: GatewayHost, version: VersionSummary, *, may_push: bool) -> str:
        """Return the version's id on the host."""
        if version.id not in self._hashes:
            self._hashes[version.id] = await self._from_bundle(version, gateway_hash)
        wanted = self._hashes[version.id]
        if found := await _resolve(host, version.benchmark, wanted):
            return found
        if not may_push:
            raise PermanentError(
                f"The host has no version of {version.benchmark} with the content hash {wanted}, "
                "and push_versions is off"
            )
        await self._push(host, version)
        if found := await _resolve(host, version.benchmark, wanted):
            return found
        raise TransientError(f"The version was pushed, but the host has none with its content hash {wanted}")

    async def _push(self, host: GatewayHost, version: VersionSummary) -> None:
        container = await host.post("name the benchmark", "resolve", dict.fromkeys(("slug", "name"), version.benchmark))
        with self._spool() as packed:
            archive = await self._from_bundle(version, partial(pack_for_gateway, target=packed, with_manifest=True))
            # A branch of its own, and never by force: an old version must not become the tip of anybody's.
            branch = {"branch": f"trialyard-{archive.content_hash[:12]}", "baseVersionId": None}
            described = {
                "containerId": container["containerId"],
                "contentHash": archive.content_hash,
                "bundleSha256": archive.sha256,
                "bundleSizeBytes": archive.size,
                "pyprojectMeta": {},
                "fileManifest": archive.manifest,
                "changeReason": f"Version {version.number} in Trialyard, {version.digest}",
            }
            draft = await host.post("add the version", "versions", described | branch)
            if url := draft.get("uploadUrl"):
                await host.upload(url, _chunks(packed), archive.size, archive.sha256)
        try:
            await host.post("finalize the version", f"versions/{quote(draft['versionId'], safe='')}/finalize", branch)
        except PermanentError as error:
            # Another daemon may have pushed it meanwhile.
            if error.status != HTTPStatus.CONFLICT or not await _resolve(host, version.benchmark, archive.content_hash):
                raise

    async def _from_bundle(self, version: VersionSummary, use: Callable[[IO[bytes]], T]) -> T:
        with self._spool() as bundle:
            async for chunk in self._versions.download(version):
                await anyio.to_thread.run_sync(bundle.write, chunk)
            try:
                return await read_capped(partial(use, bundle), version.size, self._home)
            except InvalidError as error:
                raise PermanentError(str(error)) from None

    @contextmanager
    def _spool(self) -> Iterator[IO[bytes]]:
        try:
            with tempfile.TemporaryFile(dir=self._home) as file:
                yield file
        except OSError as error:
            raise UnavailableError(f"The version could not be written to disk: {error.strerror}") from None


async def _resolve(host: GatewayHost, slug: str, wanted: str) -> str | None:
    try:
        found = await host.post("find the version", "resolve-version", {"slug": slug, "ref": wanted})
    except PermanentError as error:
        if error.status == HTTPStatus.NOT_FOUND:
            return None
        raise
    if found.get("contentHash") != wanted:
        raise PermanentError(f"Asked for the version with the content hash {wanted}, the host gave one without it")
    return found["versionId"]


async def _chunks(file: IO[bytes]) -> AsyncIterator[bytes]:
    while chunk := await anyio.to_thread.run_sync(file.read, CHUNK):
        yield chunk
