"""The routes that push and pull versions."""

from typing import Annotated, Self

from fastapi import APIRouter, Request
from pydantic import Field, model_validator

from trialyard.api.context import Ctx, Traceparent
from trialyard.api.gateway.objects import content_hash_of, ensure_archive, signed_url
from trialyard.api.gateway.run_configs import run_on_push
from trialyard.api.gateway.wire import CONTAINERS, SUBMIT, Body, JsonObject, Name, Slug, as_uuid, id_of, read_large
from trialyard.domain.errors import NotFoundError, TooLargeError
from trialyard.domain.values import Text
from trialyard.settings import MIB
from trialyard.store.gateway.archives import ArchiveFile
from trialyard.store.gateway.refs import HASH_PREFIX, MAIN, BranchMove, unknown_ref

router = APIRouter(prefix=CONTAINERS)

_Sha256 = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]{43}=$")]
_Size = Annotated[int, Field(ge=1)]
_Prose = Annotated[Text, Field(max_length=10_000)]
_LABELS = {"semantic_version", "change_reason", "author", "image_ref", "base_version_id"}


class _Description(Body):
    name: Name | None = None
    description: _Prose | None = None
    tags: Annotated[list[Name], Field(max_length=100)] | None = None


class _Resolve(_Description):
    slug: Slug


class _Push(Body):
    branch: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._/+-]{0,127}$")] = MAIN
    base_version_id: Name | None = None
    force: bool = False

    @property
    def move(self) -> BranchMove:
        return BranchMove(MAIN if self.branch == "latest" else self.branch, as_uuid(self.base_version_id), self.force)


class _NewVersion(_Push):
    container_id: Name
    content_hash: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    bundle_sha256: _Sha256
    bundle_size_bytes: _Size
    semantic_version: Name | None = None
    change_reason: _Prose | None = None
    author: Name | None = None
    image_ref: _Prose | None = None
    wheel_sha256: _Sha256 | None = None
    wheel_size_bytes: _Size | None = None
    wheel_filename: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._+!-]{0,200}\.whl$")] | None = None

    @model_validator(mode="after")
    def _check_wheel(self) -> Self:
        if self.wheel_sha256 and self.wheel is None:
            raise ValueError("wheelSha256 needs wheelSizeBytes and wheelFilename")
        return self

    @property
    def wheel(self) -> ArchiveFile | None:
        if self.wheel_sha256 and self.wheel_size_bytes and self.wheel_filename:
            return ArchiveFile(self.wheel_sha256, self.wheel_size_bytes, self.wheel_filename)
        return None


class _Finalize(_Push, _Description):
    pass


class _Lookup(Body):
    slug: Name
    ref: Name | None = None


@router.post("/resolve", dependencies=SUBMIT)
async def resolve(body: _Resolve, context: Ctx) -> JsonObject:
    await context.store.gateway.containers.describe(body.slug, body.name, body.description, body.tags, replace=False)
    return {"containerId": body.slug, "slug": body.slug}


@router.post("/versions", dependencies=SUBMIT)
async def announce_version(request: Request, context: Ctx) -> JsonObject:
    body, gateway = await read_large(request, _NewVersion), context.store.gateway
    slug = (await gateway.containers.get(body.container_id)).slug
    if max(body.bundle_size_bytes, body.wheel_size_bytes or 0) > (limit := context.settings.max_upload_mb) * MIB:
        raise TooLargeError(f"The upload is past the limit of {limit} MiB")
    if tip := await gateway.refs.find(slug, body.move.branch):
        await content_hash_of(context, tip.version)
    await gateway.refs.check(slug, body.move, body.content_hash)
    bundle = ArchiveFile(body.bundle_sha256, body.bundle_size_bytes)
    labels = body.model_dump(include=_LABELS, by_alias=True, exclude_none=True)
    upload = await gateway.archives.expect(slug, body.content_hash, bundle, body.wheel, labels)
    answer: JsonObject = {"versionId": upload.id, "alreadyUploaded": upload.version_id is not None}
    if upload.version_id is None:
        answer["uploadUrl"] = signed_url(request, context, "PUT", upload.id, bundle.name)
    if body.wheel and not upload.has_wheel:
        answer["wheelUploadUrl"] = signed_url(request, context, "PUT", upload.id, body.wheel.name)
    return answer


@router.post("/versions/{version_id}/finalize", dependencies=SUBMIT)
async def finalize_version(version_id: Name, body: _Finalize, context: Ctx, traceparent: Traceparent) -> JsonObject:
    gateway = context.store.gateway
    version = await ensure_archive(context, await gateway.archives.get(id_of("version", version_id)))
    await gateway.refs.move(version, body.move)
    await gateway.containers.describe(version.benchmark, body.name, body.description, body.tags, replace=True)
    runs = await run_on_push(context, version, traceparent)
    return {"versionId": version.id, "state": "READY", "branch": body.move.branch, "runs": runs}


@router.post("/resolve-version")
async def resolve_version(body: _Lookup, request: Request, context: Ctx) -> JsonObject:
    gateway = context.store.gateway
    found = await gateway.refs.find(body.slug, body.ref)
    if found is None and body.ref and HASH_PREFIX.fullmatch(body.ref):
        for each in await gateway.archives.of_benchmark(body.slug):
            await content_hash_of(context, each)
        found = await gateway.refs.by_hash(body.slug, body.ref)
    if found is None:
        await gateway.containers.get(body.slug)
        raise unknown_ref(body.slug, body.ref)
    version = await ensure_archive(context, found.version)
    return {
        "containerId": version.benchmark,
        "versionId": version.id,
        "downloadUrl": signed_url(request, context, "GET", version.id, ArchiveFile.name),
        "bundleSha256": version.sha256,
        "contentHash": version.content_hash,
        "semanticVersion": version.labels.get("semanticVersion"),
        "forkedFromVersionId": version.labels.get("baseVersionId"),
        "envKind": version.kind,
        "branch": found.branch,
        "tag": found.tag,
    }


@router.get("/versions/{version_id}/download")
async def download_version(version_id: Name, request: Request, context: Ctx, artifact: str = "bundle") -> JsonObject:
    archives = context.store.gateway.archives
    version = await ensure_archive(context, await archives.get(id_of("version", version_id)))
    upload = await archives.upload(version.id)
    kept = (upload.wheel if upload.has_wheel else None) if artifact == "wheel" else upload.bundle
    if kept is None:
        raise NotFoundError(f"The version {version.id} was pushed without a wheel")
    return {"downloadUrl": signed_url(request, context, "GET", version.id, kept.name)}


@router.get("/refs")
async def list_refs(slug: Name, context: Ctx) -> JsonObject:
    await context.store.gateway.containers.get(slug)
    refs = [
        {
            "name": ref.branch or ref.tag,
            "kind": "branch" if ref.branch else "tag",
            "versionId": ref.version.id,
            "contentHash": await content_hash_of(context, ref.version),
            "semanticVersion": ref.version.labels.get("semanticVersion"),
        }
        for ref in await context.store.gateway.refs.all(slug)
    ]
    return {"refs": refs}
