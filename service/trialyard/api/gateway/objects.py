"""Bundles and wheels, up and down. Clients send no key here, so each URL is signed for one method and object."""

import time
from functools import partial
from typing import IO
from uuid import UUID

import anyio
from fastapi import APIRouter, Request
from fastapi.responses import StreamingResponse

from trialyard.api.context import Context, Ctx
from trialyard.api.gateway.wire import Answer
from trialyard.api.middleware import GATEWAY_OBJECTS
from trialyard.api.streams import streamed
from trialyard.api.uploads import read_upload, receive, spool, upload_limits
from trialyard.domain.errors import ConflictError, ForbiddenError, InvalidError, NotFoundError
from trialyard.formats.gateway.archive import checksum
from trialyard.formats.harbor.bundle import BundleFiles
from trialyard.formats.uploads import make_gateway_bundle
from trialyard.store.gateway.archives import Object, PendingUpload

_LINK_SECONDS = 15 * 60

router = APIRouter(prefix=GATEWAY_OBJECTS.rstrip("/"))


def link(request: Request, context: Context, method: str, archive_id: UUID, name: str) -> str:
    expires = str(int(time.time()) + _LINK_SECONDS)
    base = (context.settings.public_url or str(request.base_url)).rstrip("/")
    signature = context.store.vault.sign(_signed(method, archive_id, name, expires))
    return f"{base}{GATEWAY_OBJECTS}{archive_id}/{name}?expires={expires}&signature={signature}"


def _signed(method: str, archive_id: UUID, name: str, expires: str) -> str:
    return f"{method} {archive_id}/{name} {expires}"


async def _linked(request: Request, context: Context, archive_id: UUID, name: str) -> tuple[PendingUpload, Object]:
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
async def put_object(archive_id: UUID, name: str, request: Request, context: Ctx) -> Answer:
    upload, expected = await _linked(request, context, archive_id, name)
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
    upload, kept = await _linked(request, context, archive_id, name)
    if upload.version_id is None:
        raise NotFoundError(f"The version {archive_id} has no {name}")
    chunks = context.store.gateway.archives.read(upload.version_id, kept)
    media_type = "application/gzip" if kept is upload.bundle else "application/octet-stream"
    return await streamed(chunks, media_type, {"Content-Length": str(kept.size)})
