"""Benchmarks, their versions and their tasks."""

import io
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from uuid import UUID, uuid4

from trialyard.domain.errors import ConflictError, NotFoundError, suggest
from trialyard.domain.resources import Page
from trialyard.domain.tasks.task import Task
from trialyard.domain.tasks.versions import (
    Benchmark,
    Instruction,
    TaskDetail,
    TaskSummary,
    Version,
    VersionDiff,
    VersionSummary,
)
from trialyard.domain.text import decode_loosely
from trialyard.domain.values import shorten
from trialyard.formats.harbor.bundle import Bundle, BundleFiles
from trialyard.store.blobs import Blobs, bundle_key
from trialyard.store.postgres.database import LONG, Database, Session, as_json, page

_INSTRUCTION_BYTES = 256 * 1024
# Of tasks' settings in one statement.
_BATCH_BYTES = 1024 * 1024
_PAGE_BYTES = 8 * 1024 * 1024
_SUMMARY = """id, benchmark, number, digest, kind, task_count, size, mcp_servers, created_at,
    ARRAY(SELECT name FROM tags WHERE version_id = versions.id ORDER BY name) AS tags"""
# The `pushed_at` of a version that came as a draft, and that the bare name has never meant.
NEVER = "'-infinity'"
_LATEST_FIRST = "pushed_at DESC, number DESC"


@dataclass(frozen=True, slots=True)
class StoredTask:
    id: int
    name: str
    digest: str
    spec_bytes: int


class Versions:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    async def add(
        self, benchmark: str, bundle: Bundle, files: BundleFiles, tags: Sequence[str] = (), draft: UUID | None = None
    ) -> tuple[Version, bool]:
        """The version, and whether it is new. Either way it becomes what the bare name and the tags mean.

        A `draft` leaves the bare name as it is, and is the id that a new version gets.
        """
        async with self._database.transaction() as session:
            if known := await _push_again(session, benchmark, bundle, latest=draft is None):
                await _tag(session, known, tags)
        if known is None:
            version_id = draft or uuid4()
            await self._blobs.put(bundle_key(version_id), files.tar)
            async with self._database.transaction(LONG) as session:
                # The lock on the benchmark orders two uploads of the same content.
                await session.all(
                    """INSERT INTO benchmarks (name) VALUES (:name)
                       ON CONFLICT (name) DO UPDATE SET last_number = benchmarks.last_number""",
                    name=benchmark,
                )
                if (known := await _push_again(session, benchmark, bundle, latest=draft is None)) is None:
                    await _insert(session, version_id, benchmark, bundle, files, latest=draft is None)
                await _tag(session, known or version_id, tags)
            if known not in (None, version_id):
                await self._blobs.delete(bundle_key(version_id))
        return await self.get(benchmark, bundle.digest), known is None

    async def resolve(self, benchmark: str, ref: str) -> VersionSummary:
        """`ref` is `latest`, a tag, a number, an id, or a digest with or without `sha256:`."""
        row = await self._database.first(
            f"""SELECT {_SUMMARY} FROM versions
                WHERE benchmark = :benchmark AND (
                    :ref IN ('latest', number::text, 'v' || number, id::text, digest, substr(digest, 8))
                    OR id = (SELECT version_id FROM tags WHERE tags.benchmark = :benchmark AND name = :ref))
                ORDER BY {_LATEST_FIRST} LIMIT 1""",
            benchmark=benchmark,
            ref=ref,
        )
        if row is not None:
            return VersionSummary(**dict(row))
        names = [row.name for row in await self._database.all("SELECT name FROM benchmarks LIMIT 2000")]
        if ref != "latest" and benchmark in names:
            raise NotFoundError(f"The benchmark {benchmark!r} has no version {ref!r}")
        raise NotFoundError(f"There is no benchmark {benchmark!r}{suggest(benchmark, names)}")

    async def get(self, benchmark: str, ref: str) -> Version:
        summary = await self.resolve(benchmark, ref)
        (row,) = await self._database.all(
            """SELECT warnings, skipped, ARRAY(SELECT name FROM tasks WHERE version_id = :id ORDER BY name) AS tasks
               FROM versions WHERE id = :id""",
            id=summary.id,
        )
        return Version(**dict(summary), **dict(row))

    async def tag(self, benchmark: str, tag: str, ref: str) -> VersionSummary:
        version = await self.resolve(benchmark, ref)
        async with self._database.transaction() as session:
            await _tag(session, version.id, [tag])
        return await self.resolve(benchmark, str(version.id))

    async def untag(self, benchmark: str, tag: str) -> None:
        if not await self._database.all(
            "DELETE FROM tags WHERE benchmark = :benchmark AND name = :tag RETURNING name", benchmark=benchmark, tag=tag
        ):
            raise NotFoundError(f"The benchmark {benchmark!r} has no tag {tag!r}")

    def download(self, version: VersionSummary) -> AsyncIterator[bytes]:
        return self._blobs.read(bundle_key(version.id), 0, version.size)

    async def diff(self, base: VersionSummary, head: VersionSummary) -> VersionDiff:
        (row,) = await self._database.all(
            """SELECT coalesce(array_agg(name ORDER BY name) FILTER (WHERE base.digest IS NULL), '{}') AS added,
                   coalesce(array_agg(name ORDER BY name) FILTER (WHERE head.digest IS NULL), '{}') AS removed,
                   coalesce(array_agg(name ORDER BY name) FILTER (WHERE base.digest <> head.digest), '{}') AS changed,
                   count(*) FILTER (WHERE base.digest = head.digest) AS unchanged
               FROM (SELECT name, digest FROM tasks WHERE version_id = :base) base
               FULL JOIN (SELECT name, digest FROM tasks WHERE version_id = :head) head USING (name)""",
            base=base.id,
            head=head.id,
        )
        return VersionDiff(base=base, head=head, **dict(row))

    async def benchmarks(self, after: str, limit: int) -> Page[Benchmark]:
        rows = await self._database.all(
            f"""SELECT name, created_at, held.* FROM benchmarks, LATERAL (
                   SELECT count(*) AS versions, (array_agg(id ORDER BY {_LATEST_FIRST}))[1] AS latest_version_id
                   FROM versions WHERE benchmark = name) held
               WHERE name > :after AND held.versions > 0 ORDER BY name LIMIT :limit""",
            after=after,
            limit=limit + 1,
        )
        return page([Benchmark(**dict(row)) for row in rows], [row.name for row in rows], limit)

    async def of_benchmark(self, benchmark: str, before: int | None, limit: int) -> Page[VersionSummary]:
        await self.resolve(benchmark, "latest")
        rows = await self._database.all(
            f"""SELECT {_SUMMARY} FROM versions
                WHERE benchmark = :benchmark AND number < coalesce(CAST(:before AS bigint), number + 1)
                ORDER BY number DESC LIMIT :limit""",
            benchmark=benchmark,
            before=before,
            limit=limit + 1,
        )
        return page([VersionSummary(**dict(row)) for row in rows], [row.number for row in rows], limit)

    async def task_page(self, version_id: UUID, after: int | None, limit: int, search: str = "") -> Page[TaskSummary]:
        """A page of tasks with very large settings has fewer than `limit`."""
        rows = await self._database.all(
            """SELECT id, name, digest,
                   CASE WHEN sum(octet_length(spec::text)) OVER (ORDER BY id) - octet_length(spec::text) < :bytes
                        THEN spec END AS spec
               FROM (SELECT id, name, digest, spec FROM tasks
                     WHERE version_id = :version AND id > coalesce(CAST(:after AS bigint), 0)
                         AND strpos(lower(name), lower(:search)) > 0 ORDER BY id LIMIT :limit) AS found
               ORDER BY id""",
            bytes=_PAGE_BYTES,
            search=search,
            version=version_id,
            after=after,
            limit=limit + 1,
        )
        items = [TaskSummary(name=row.name, digest=row.digest, **row.spec) for row in rows[:limit] if row.spec]
        return Page(items=items, next=str(rows[len(items) - 1].id) if len(rows) > len(items) else None)

    async def task(self, version_id: UUID, name: str) -> TaskDetail:
        row = await self._database.first(
            "SELECT digest, spec, instructions FROM tasks WHERE version_id = :version AND name = :name",
            version=version_id,
            name=name,
        )
        if row is None:
            raise NotFoundError(f"The version has no task {shorten(name, 200)!r}")
        task, instructions = Task.model_validate(row.spec), []
        stages: list[str | None] = [stage.name for stage in task.stages] or [None]
        for stage, (offset, size) in zip(stages, row.instructions, strict=True):
            chunks = self._blobs.read(bundle_key(version_id), offset, min(size, _INSTRUCTION_BYTES))
            text = decode_loosely(b"".join([chunk async for chunk in chunks]))
            instructions.append(Instruction(stage=stage, text=text, cut=size > _INSTRUCTION_BYTES))
        return TaskDetail(
            **dict(task),
            name=name,
            digest=row.digest,
            instructions=instructions,
            image=task.environment.image,
            agent_budget_sec=sum(work.agent.budget for work in task.stage_specs),
            verifier_budget_sec=sum(work.verifier.budget for work in task.stage_specs),
            has_solution=task.has_solution,
        )

    async def tasks(self, version_id: UUID) -> dict[str, StoredTask]:
        """By name, in order."""
        rows = await self._database.all(
            "SELECT id, name, digest, octet_length(spec::text) FROM tasks WHERE version_id = :version ORDER BY name",
            version=version_id,
        )
        return {row.name: StoredTask(*row) for row in rows}

    async def specs(self, tasks: Iterable[StoredTask]) -> AsyncIterator[tuple[str, Task]]:
        """The name and the settings of each, in the order given. Only a batch of them is in memory at a time."""
        for batch in _batches(tasks):
            rows = await self._database.all(
                """SELECT name, spec::text FROM unnest(CAST(:ids AS bigint[])) WITH ORDINALITY AS given (id, place)
                   JOIN tasks USING (id) ORDER BY place""",
                ids=batch,
            )
            if len(rows) < len(batch):
                raise ConflictError("The version has just been deleted")
            for row in rows:
                yield row.name, Task.model_validate_json(row.spec)


def _batches(tasks: Iterable[StoredTask]) -> Iterator[list[int]]:
    ids, size = [], 0
    for task in tasks:
        ids.append(task.id)
        if (size := size + task.spec_bytes) >= _BATCH_BYTES:
            yield ids
            ids, size = [], 0
    if ids:
        yield ids


async def _push_again(session: Session, benchmark: str, bundle: Bundle, *, latest: bool) -> UUID | None:
    row = await session.first(
        """UPDATE versions SET pushed_at = CASE WHEN :latest THEN clock_timestamp() ELSE pushed_at END
           WHERE benchmark = :benchmark AND digest = :digest RETURNING id""",
        benchmark=benchmark,
        digest=bundle.digest,
        latest=latest,
    )
    return row.id if row else None


async def _tag(session: Session, version_id: UUID, tags: Sequence[str]) -> None:
    """In order, so that two pushes cannot deadlock. The lock lets a deletion of the version end first."""
    for tag in sorted(set(tags)):
        await session.all(
            """INSERT INTO tags (benchmark, name, version_id)
               SELECT benchmark, :tag, id FROM versions WHERE id = :id FOR KEY SHARE
               ON CONFLICT (benchmark, name) DO UPDATE SET version_id = excluded.version_id""",
            tag=tag,
            id=version_id,
        )


async def _insert(
    session: Session, version_id: UUID, benchmark: str, bundle: Bundle, files: BundleFiles, *, latest: bool
) -> None:
    await session.all(
        f"""WITH numbered AS (
               UPDATE benchmarks SET last_number = last_number + 1 WHERE name = :benchmark RETURNING *)
           INSERT INTO versions (id, benchmark, number, digest, kind, task_count, size, warnings, skipped, mcp_servers,
                                 pushed_at)
           SELECT :id, name, last_number, :digest, :kind, :count, :size, CAST(:warnings AS json),
                  CAST(:skipped AS json), CAST(:mcp_servers AS json),
                  CASE WHEN :latest THEN clock_timestamp() ELSE {NEVER} END
           FROM numbered""",
        id=version_id,
        benchmark=benchmark,
        digest=bundle.digest,
        kind=bundle.kind,
        count=bundle.task_count,
        size=files.tar.seek(0, io.SEEK_END),
        latest=latest,
        warnings=as_json(bundle.warnings),
        skipped=as_json(bundle.skipped),
        mcp_servers=as_json(bundle.mcp_servers),
    )
    files.tasks.seek(0)
    while lines := files.tasks.readlines(_BATCH_BYTES):
        await session.all(
            """INSERT INTO tasks (version_id, name, path, digest, harbor_checksum, spec, bundle_offset, bundle_size,
                                  instructions)
               SELECT :version, given.* FROM json_to_recordset(CAST(:tasks AS json)) AS given (
                   name text, path text, digest text, harbor_checksum text, task json, "offset" bigint, size bigint,
                   instructions json)""",
            version=version_id,
            tasks=f"[{b','.join(lines).decode()}]",
        )
