"""Gives a version that was pushed through /v1 its hash and its archive, when a client first needs them."""

from collections.abc import Callable
from functools import partial
from typing import IO, TypeVar

from trialyard.api.context import Context
from trialyard.api.uploads import read_in_turn, spool
from trialyard.domain.errors import InvalidError
from trialyard.formats.uploads import gateway_hash, pack_for_gateway
from trialyard.store.blobs import bundle_key
from trialyard.store.gateway.archives import Object, WireVersion

T = TypeVar("T")


async def hash_of(context: Context, version: WireVersion) -> str:
    """Empty if the version's links cannot be made into copies, which must spoil nothing but its own pull."""
    if version.content_hash:
        return version.content_hash
    try:
        found = await _from_bundle(context, version, gateway_hash)
    except InvalidError:
        return ""
    await context.store.gateway.archives.note(version.id, version.version_id, found)
    return found


async def packed(context: Context, version: WireVersion) -> WireVersion:
    if version.sha256:
        return version
    archives = context.store.gateway.archives
    with spool(context.settings) as target:
        archive = await _from_bundle(context, version, partial(pack_for_gateway, target=target))
        bundle = Object(archive.sha256, archive.size)
        await archives.keep_bundle(version.id, version.version_id, archive.content_hash, bundle, target)
    return await archives.get(version.id)


async def _from_bundle(context: Context, version: WireVersion, use: Callable[[IO[bytes]], T]) -> T:
    with spool(context.settings) as stored:
        async for chunk in context.store.blobs.read(bundle_key(version.version_id), 0, version.version_size):
            stored.write(chunk)
        return await read_in_turn(context, stored, partial(use, stored))
