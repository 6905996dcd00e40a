"""Uploads, downloads and packs bundles and wheels. Clients send no key here, so each URL is signed."""

import time
from collections.abc import Callable
from functools import partial
from typing import IO, TypeVar
from uuid import UUID

import anyio
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from trialyard.api.context import Context, Ctx
from trialyard.api.gateway.wire import JsonObject
from trialyard.api.middleware import GATEWAY_OBJECTS
from trialyard.api.streams import streamed
from trialyard.api.uploads import read_archive, read_upload, receive, spool, upload_limits
from trialyard.domain.errors import ConflictError, ForbiddenError, InvalidError, NotFoundError
from trialyard.formats.gateway.archive import checksum
from trialyard.formats.harbor.bundle import BundleFiles
from trialyard.formats.uploads import gateway_hash, make_gateway_bundle, pack_for_gateway
from trialyard.store.blobs import bundle_key
from trialyard.store.gateway.archives import ArchiveFile, PendingUpload, WireVersion

T = TypeVar("T")

_LINK_SECONDS = 15 * 60

router = APIRouter(prefix=GATEWAY_OBJECTS.rstrip("/"))


def signed_url(request: Request, context: Context, method: str, archive_id: UUID, name: str) -> str:
    expires = str(int(time.time()) + _LINK_SECONDS)
    base = (context.settings.public_url or str(request.base_url)).rstrip("/")
    signature = context.store.vault.sign(_signed(method, archive_id, name, expires))
    return f"{base}{GATEWAY_OBJECTS}{archive_id}/{name}?expires={expires}&signature={signature}"


def _signed(method: str, archive_id: UUID, name: str, expires: str) -> str:
    return f"{method} {archive_id}/{name} {expires}"


async def _verify_link(
    request: Request, context: Context, archive_id: UUID, name: str
) -> tuple[PendingUpload, ArchiveFile]:
    expires, given = (request.query_params.get(key, "") for key in ("expires", "signature"))
    if not context.store.vault.has_signed(_signed(request.method, archive_id, name, expires), given):
        raise ForbiddenError("The link's signature is wrong; do all processes have one secret_key?")
    if int(expires) < time.time():
        raise ForbiddenError("The link has expired; ask for a new one")
    upload = await context.store.gateway.archives.upload(archive_id)
    if found := next((each for each in (upload.bundle, upload.wheel) if each and each.name == name), None):
        return upload, found
    raise NotFoundError(f"The version {archive_id} has no {name}")


@router.put("/{archive_id}/{name}")
async def put_object(archive_id: UUID, name: str, request: Request, context: Ctx) -> JsonObject:
    upload, expected = await _verify_link(request, context, archive_id, name)
    archives = context.store.gateway.archives
    with spool(context.settings) as content:
        await receive(request, content)
        if (size := content.tell()) != expected.size:
            raise InvalidError(f"The upload has {size:,} bytes, and {expected.size:,} were announced")
        if (sha256 := await anyio.to_thread.run_sync(checksum, content)) != expected.sha256:
            raise InvalidError(f"The upload has the SHA-256 {sha256}, and {expected.sha256} was announced")
        if expected is upload.wheel:
            if upload.version_id is None:
                raise ConflictError("Upload the bundle before its wheel")
            await archives.keep_wheel(upload.id, upload.version_id, expected, content)
        elif upload.version_id is None:
            version_id = await _add_version(request, context, upload, content)
            await archives.keep_bundle(upload.id, version_id, upload.content_hash, expected, content)
    return {"size": size}


async def _add_version(request: Request, context: Context, upload: PendingUpload, archive: IO[bytes]) -> UUID:
    with spool(context.settings) as tar, spool(context.settings) as tasks:
        files, limits, name = BundleFiles(tar, tasks), upload_limits(context.settings), upload.benchmark
        read = partial(make_gateway_bundle, archive, limits, files, benchmark=name, claimed_hash=upload.content_hash)
        bundle = await read_upload(request, context, archive, read)
        version, _ = await context.store.versions.add(name, bundle, files, draft=upload.id)
    return version.id


@router.get("/{archive_id}/{name}")
async def get_object(archive_id: UUID, name: str, request: Request, context: Ctx) -> StreamingResponse:
    upload, kept = await _verify_link(request, context, archive_id, name)
    if upload.version_id is None:
        raise NotFoundError(f"The version {archive_id} has no {name}")
    chunks = context.store.gateway.archives.read(upload.version_id, kept)
    media_type = "application/gzip" if kept is upload.bundle else "application/octet-stream"
    return await streamed(chunks, media_type, {"Content-Length": str(kept.size)})


async def content_hash_of(context: Context, version: WireVersion) -> str:
    """Return a version's Gateway hash, computing it on first use for one that was pushed through /v1.

    It is empty if the version's links cannot be made into copies, which must spoil nothing but its own pull.
    """
    if version.content_hash:
        return version.content_hash
    try:
        found = await _from_bundle(context, version, gateway_hash)
    except InvalidError:
        return ""
    await context.store.gateway.archives.note(version.id, version.version_id, found)
    return found


async def ensure_archive(context: Context, version: WireVersion) -> WireVersion:
    """Return the version with its Gateway archive, packing it on first use for one that was pushed through /v1."""
    if version.sha256:
        return version
    archives = context.store.gateway.archives
    with spool(context.settings) as target:
        archive = await _from_bundle(context, version, partial(pack_for_gateway, target=target))
        bundle = ArchiveFile(archive.sha256, archive.size)
        await archives.keep_bundle(version.id, version.version_id, archive.content_hash, bundle, target)
    return await archives.get(version.id)


async def _from_bundle(context: Context, version: WireVersion, use: Callable[[IO[bytes]], T]) -> T:
    with spool(context.settings) as stored:
        async for chunk in context.store.blobs.read(bundle_key(version.version_id), 0, version.version_size):
            stored.write(chunk)
        return await read_archive(context, stored, partial(use, stored))
