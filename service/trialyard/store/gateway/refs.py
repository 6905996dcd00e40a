"""Branches, and the other names of a version. The tip of `main` is what the benchmark's bare name means."""

import re
from dataclasses import dataclass
from uuid import UUID

from trialyard.domain.errors import ConflictError, NotFoundError
from trialyard.store.benchmarks.versions import NEVER
from trialyard.store.gateway.archives import WireVersion, find_by_id, find_versions
from trialyard.store.postgres.database import Database, Session

MAIN = "main"
HASH_PREFIX = re.compile(r"[0-9a-f]{6,64}")

_READY = f"versions.benchmark = :benchmark AND (pushed_at > {NEVER} OR finalized_at IS NOT NULL)"
_LAST_PUSHED = "pushed_at DESC, finalized_at DESC NULLS LAST"
_TAGGED = "versions.id = (SELECT version_id FROM tags WHERE tags.benchmark = :benchmark AND name = :ref)"
_OTHER_NAMES = (
    "labels ->> 'semanticVersion' = :ref",
    "archives.id::text = :ref",
    ":ref IN (versions.id::text, number::text, 'v' || number, digest, substr(digest, 8))",
)


@dataclass(frozen=True)
class Ref:
    version: WireVersion
    branch: str | None = None
    tag: str | None = None


@dataclass(frozen=True)
class Move:
    branch: str
    base: UUID | None
    force: bool


class Refs:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def find(self, benchmark: str, ref: str | None) -> Ref | None:
        """By any name but a hash. With no `main`, the bare name is the last version that was pushed to a branch."""
        branch = MAIN if ref is None or ref == "latest" else ref
        async with self._database.session() as session:
            if tip := await _tip(session, benchmark, branch):
                return Ref(tip, branch=branch)
            for where in ("true",) if branch != ref else (_TAGGED, *_OTHER_NAMES):
                found = await find_versions(
                    session, f"{_READY} AND {where}", _LAST_PUSHED, 1, benchmark=benchmark, ref=ref
                )
                if found:
                    return Ref(found[0], tag=ref if where is _TAGGED else None)
        return None

    async def by_hash(self, benchmark: str, prefix: str) -> Ref | None:
        async with self._database.session() as session:
            where = f"{_READY} AND starts_with(content_hash, :prefix)"
            found = await find_versions(
                session, where, "finalized_at DESC NULLS LAST", benchmark=benchmark, prefix=prefix
            )
        if len({version.content_hash for version in found}) > 1:
            raise ConflictError(f"More than one hash of {benchmark!r} starts with {prefix}")
        return Ref(found[0]) if found else None

    async def all(self, benchmark: str) -> list[Ref]:
        rows = await self._database.all(
            """SELECT name FROM gateway_branches WHERE benchmark = :benchmark
               UNION SELECT name FROM tags WHERE benchmark = :benchmark ORDER BY name""",
            benchmark=benchmark,
        )
        names = dict.fromkeys([MAIN, *(row.name for row in rows)])
        return [ref for name in names if (ref := await self.find(benchmark, name)) and (ref.branch or ref.tag)]

    async def check(self, benchmark: str, move: Move, content_hash: str) -> None:
        """Before the upload, so that a push which is bound to fail leaves nothing."""
        async with self._database.session() as session:
            tip = await _tip(session, benchmark, move.branch)
            if tip is None or tip.content_hash != content_hash:
                await _require_base(session, benchmark, move, tip)

    async def move(self, version: WireVersion, move: Move) -> None:
        """Makes the version READY. Pushing what is the tip already needs no base, so a repeat is safe."""
        benchmark = version.benchmark
        async with self._database.transaction() as session:
            await session.all("SELECT FROM benchmarks WHERE name = :name FOR NO KEY UPDATE", name=benchmark)
            tip = await _tip(session, benchmark, move.branch)
            if tip is None or tip.version_id != version.version_id:
                await _require_base(session, benchmark, move, tip)
            # The version before its archive, in the order in which a deletion locks them.
            await session.all(
                """UPDATE versions SET pushed_at = CASE WHEN :main THEN clock_timestamp() ELSE pushed_at END
                   WHERE id = :id""",
                main=move.branch == MAIN,
                id=version.version_id,
            )
            if not await session.all(
                "UPDATE gateway_archives SET finalized_at = clock_timestamp() WHERE id = :id RETURNING id",
                id=version.id,
            ):
                raise ConflictError("The version has just been deleted")
            if move.branch != MAIN:
                await session.all(
                    """INSERT INTO gateway_branches VALUES (:benchmark, :name, :id)
                       ON CONFLICT (benchmark, name) DO UPDATE SET archive_id = :id""",
                    benchmark=benchmark,
                    name=move.branch,
                    id=version.id,
                )


def unknown_ref(benchmark: str, ref: str | None) -> NotFoundError:
    return NotFoundError(f"The benchmark {benchmark!r} has no version" + (f" {ref!r}" if ref else ""))


async def _tip(session: Session, benchmark: str, branch: str) -> WireVersion | None:
    where = (
        f"versions.benchmark = :benchmark AND pushed_at > {NEVER}"
        if branch == MAIN
        else """archives.id = (SELECT archive_id FROM gateway_branches AS branches
                               WHERE branches.benchmark = :benchmark AND name = :branch)"""
    )
    found = await find_versions(session, where, _LAST_PUSHED, 1, benchmark=benchmark, branch=branch)
    return found[0] if found else None


async def _require_base(session: Session, benchmark: str, move: Move, tip: WireVersion | None) -> None:
    if tip is None:
        if move.branch != MAIN and await find_versions(session, _TAGGED, benchmark=benchmark, ref=move.branch):
            raise ConflictError(f"{move.branch!r} is a tag of {benchmark!r}, so it cannot be a branch")
        return
    base = await find_by_id(session, move.base) if move.base else None
    if not move.force and (base is None or base.version_id != tip.version_id):
        raise ConflictError(
            f"The branch {move.branch!r} of {benchmark!r} is at {tip.id}, which this push is not based on. "
            "Pull first, or push with force"
        )
