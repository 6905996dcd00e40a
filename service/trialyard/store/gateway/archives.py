"""Versions as Gateway clients know them: by an archive, which has an id before its content is there.

An archive has its version's id, unless the same content came before in other bytes.
"""

import base64
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from typing import IO
from uuid import UUID, uuid4

from trialyard.domain.errors import ConflictError, NotFoundError
from trialyard.store.benchmarks.versions import NEVER
from trialyard.store.blobs import Blobs, version_prefix
from trialyard.store.postgres.database import Database, Session, as_json


@dataclass(frozen=True)
class Object:
    sha256: str
    """In base64."""
    size: int
    name: str = "bundle.tar.gz"


@dataclass(frozen=True)
class PendingUpload:
    """What a client has said that it will send."""

    id: UUID
    benchmark: str
    version_id: UUID | None
    content_hash: str
    bundle: Object | None
    wheel: Object | None
    has_wheel: bool


@dataclass(frozen=True)
class WireVersion:
    id: UUID
    version_id: UUID
    benchmark: str
    number: int
    kind: str
    version_size: int
    created_at: datetime
    ready: bool
    content_hash: str | None
    """None until it has been worked out, of a version that was pushed through /v1."""
    sha256: str | None
    labels: dict[str, str]

    @property
    def label(self) -> str:
        return self.labels.get("semanticVersion") or f"v{self.number}"


async def find_versions(
    session: Session, where: str, order: str = "number DESC", limit: int | None = None, **parameters: object
) -> list[WireVersion]:
    """Each under the last archive that was pushed of it, among those that `where` leaves."""
    rows = await session.all(
        f"""SELECT id, version_id, benchmark, number, kind, version_size, created_at, ready, content_hash, sha256,
                labels
            FROM (SELECT DISTINCT ON (versions.id) coalesce(archives.id, versions.id) AS id, versions.id AS version_id,
                      versions.benchmark, number, kind, versions.size AS version_size, created_at, pushed_at,
                      pushed_at > {NEVER} OR finalized_at IS NOT NULL AS ready, content_hash, sha256, finalized_at,
                      coalesce(labels, '{{}}') AS labels
                  FROM versions LEFT JOIN gateway_archives AS archives ON version_id = versions.id
                  WHERE {where} ORDER BY versions.id, finalized_at DESC NULLS LAST, asked_at) AS found
            ORDER BY {order} LIMIT :limit""",
        limit=limit,
        **parameters,
    )
    return [WireVersion(**dict(row)) for row in rows]


async def find_by_id(session: Session, either_id: UUID) -> WireVersion | None:
    found = await find_versions(session, "archives.id = :id", id=either_id) or await find_versions(
        session, "versions.id = :id", id=either_id
    )
    return found[0] if found else None


class Archives:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    async def get(self, either_id: UUID) -> WireVersion:
        async with self._database.session() as session:
            if found := await find_by_id(session, either_id):
                return found
        await self.upload(either_id)
        raise ConflictError(f"The bundle of the version {either_id} has not been uploaded")

    async def of_benchmark(self, benchmark: str, limit: int | None = None) -> list[WireVersion]:
        """Newest first."""
        async with self._database.session() as session:
            return await find_versions(session, "versions.benchmark = :benchmark", limit=limit, benchmark=benchmark)

    async def expect(
        self, benchmark: str, content_hash: str, bundle: Object, wheel: Object | None, labels: dict[str, str]
    ) -> PendingUpload:
        """Only the same bytes are a duplicate: the hash omits execute bits, and two trees can share one."""
        (row,) = await self._database.all(
            """INSERT INTO gateway_archives AS old (id, benchmark, content_hash, sha256, size, labels, wheel)
               VALUES (coalesce((SELECT id FROM gateway_archives
                                 WHERE (benchmark, content_hash, sha256, size) = (:benchmark, :hash, :sha256, :size)
                                 ORDER BY version_id NULLS LAST LIMIT 1), :id),
                       :benchmark, :hash, :sha256, :size, CAST(:labels AS json), CAST(:wheel AS json))
               ON CONFLICT (id) DO UPDATE SET asked_at = now(),
                   labels = CASE WHEN old.finalized_at IS NULL THEN excluded.labels ELSE old.labels END,
                   wheel = CASE WHEN old.has_wheel THEN old.wheel ELSE coalesce(excluded.wheel, old.wheel) END
               RETURNING id""",
            id=uuid4(),
            benchmark=benchmark,
            hash=content_hash,
            sha256=bundle.sha256,
            size=bundle.size,
            labels=as_json(labels),
            wheel=as_json(wheel),
        )
        return await self.upload(row.id)

    async def upload(self, archive_id: UUID) -> PendingUpload:
        row = await self._database.first(
            """SELECT id, benchmark, version_id, content_hash, sha256, size, wheel, has_wheel
               FROM gateway_archives WHERE id = :id""",
            id=archive_id,
        )
        if row is None:
            raise NotFoundError(f"There is no version {archive_id}")
        bundle, wheel = row.sha256 and Object(row.sha256, row.size), row.wheel and Object(**row.wheel)
        return PendingUpload(row.id, row.benchmark, row.version_id, row.content_hash, bundle, wheel, row.has_wheel)

    async def keep_bundle(
        self, archive_id: UUID, version_id: UUID, content_hash: str, bundle: Object, content: IO[bytes]
    ) -> None:
        await self._blobs.put(_key(version_id, bundle), content)
        await self.note(archive_id, version_id, content_hash, bundle)

    async def note(self, archive_id: UUID, version_id: UUID, content_hash: str, bundle: Object | None = None) -> None:
        """Once an archive has both a version and bytes, neither changes."""
        async with self._database.transaction() as session:
            version = await session.first("SELECT benchmark FROM versions WHERE id = :id FOR KEY SHARE", id=version_id)
            if version is None:
                raise ConflictError("The version has just been deleted")
            await session.all(
                """INSERT INTO gateway_archives AS old (id, benchmark, version_id, content_hash, sha256, size)
                   VALUES (:id, :benchmark, :version, :hash, :sha256, :size)
                   ON CONFLICT (id) DO UPDATE SET version_id = :version, content_hash = :hash, sha256 = :sha256,
                       size = :size
                   WHERE old.version_id IS NULL OR old.sha256 IS NULL""",
                id=archive_id,
                benchmark=version.benchmark,
                version=version_id,
                hash=content_hash,
                sha256=bundle and bundle.sha256,
                size=bundle and bundle.size,
            )

    async def keep_wheel(self, archive_id: UUID, version_id: UUID, wheel: Object, content: IO[bytes]) -> None:
        await self._blobs.put(_key(version_id, wheel), content)
        await self._database.all(
            """UPDATE gateway_archives SET wheel = CAST(:wheel AS json), has_wheel = true
               WHERE id = :id AND NOT has_wheel""",
            id=archive_id,
            wheel=as_json(wheel),
        )

    def read(self, version_id: UUID, kept: Object) -> AsyncIterator[bytes]:
        return self._blobs.read(_key(version_id, kept), 0, kept.size)

    async def forget_drafts(self, idle_hours: float) -> None:
        await self._database.all(
            "DELETE FROM gateway_archives WHERE version_id IS NULL AND asked_at < now() - make_interval(secs => :idle)",
            idle=max(idle_hours, 1) * 3600,
        )


def _key(version_id: UUID, kept: Object) -> str:
    return f"{version_prefix(version_id)}/{base64.b64decode(kept.sha256).hex()}"
