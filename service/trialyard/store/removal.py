"""Deletes jobs, evaluations and versions, and lets old files expire.

Rows go at once. Their blobs go through the outbox, so a blob store that is away leaves no orphan.
"""

from uuid import UUID

import structlog

from trialyard.domain.errors import ConflictError, NotFoundError, UnavailableError
from trialyard.domain.evaluations.evaluation import Origin
from trialyard.store.blobs import Blobs, bundle_key, import_key, job_prefix, version_prefix
from trialyard.store.outbox.pending import Outbox
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import LONG, Database, Session
from trialyard.store.postgres.locks import is_under_maintenance

_JOB_BLOBS = "delete_job_blobs"
_BUNDLE = "delete_bundle"
_IMPORT = "delete_import"
_HOLD_SECONDS = 300
_RETRY_SECONDS = 5

logger = structlog.get_logger()


class Removal:
    def __init__(self, database: Database, blobs: Blobs, outbox: Outbox) -> None:
        self._database = database
        self._blobs = blobs
        self._outbox = outbox

    async def delete_job(self, job_id: UUID, *, keep_evaluation: bool) -> None:
        async with self._database.transaction(LONG) as session:
            job = await session.first(
                "SELECT finished_at, evaluation_id FROM jobs WHERE id = :id FOR UPDATE", id=job_id
            )
            if job is None:
                raise NotFoundError(f"There is no job {job_id}")
            if job.finished_at is None:
                raise ConflictError("The job has not ended; cancel it first")
            if keep_evaluation:
                await session.all("UPDATE outbox SET job_id = NULL WHERE job_id = :id", id=job_id)
            else:
                await session.all("DELETE FROM outbox WHERE subject = :id", id=job.evaluation_id)
            await session.all("DELETE FROM trials WHERE job_id = :id", id=job_id)
            await session.all("DELETE FROM jobs WHERE id = :id", id=job_id)
            if not keep_evaluation:
                await session.all("DELETE FROM evaluations WHERE id = :id", id=job.evaluation_id)
            await _queue(session, _JOB_BLOBS, job_id)

    async def delete_evaluation(self, evaluation_id: UUID) -> None:
        async with self._database.transaction(LONG) as session:
            if job := await session.first("SELECT id FROM jobs WHERE evaluation_id = :id", id=evaluation_id):
                raise ConflictError(f"The evaluation belongs to job {job.id}; delete the job")
            deleted = await session.first("DELETE FROM evaluations WHERE id = :id RETURNING origin", id=evaluation_id)
            if deleted is None:
                raise NotFoundError(f"There is no evaluation {evaluation_id}")
            await session.all("DELETE FROM outbox WHERE subject = :id", id=evaluation_id)
            if deleted.origin == Origin.IMPORT:
                await _queue(session, _IMPORT, evaluation_id)

    async def delete_version(self, version_id: UUID) -> None:
        async with self._database.transaction(LONG) as session:
            await session.all("SELECT FROM versions WHERE id = :id FOR UPDATE", id=version_id)
            if pinning := await session.first(
                "SELECT id FROM evaluations WHERE version_id = :id LIMIT 1", id=version_id
            ):
                raise ConflictError(f"The evaluation {pinning.id} pins this version")
            await session.all("DELETE FROM versions WHERE id = :id", id=version_id)
            await _queue(session, _BUNDLE, version_id)

    async def expire_one(self, days: float) -> bool:
        async with self._database.transaction(LONG) as session:
            job = await session.first(
                """UPDATE jobs SET files_expired = true WHERE id = (
                       SELECT id FROM jobs
                       WHERE NOT files_expired AND finished_at < now() - make_interval(secs => :seconds)
                       LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED)
                   RETURNING id""",
                seconds=days * 24 * 3600,
            )
            if job is not None:
                await session.all(
                    """DELETE FROM log_chunks USING attempts, trials
                       WHERE attempt_id = attempts.id AND trial_id = trials.id AND trials.job_id = :id""",
                    id=job.id,
                )
                await _queue(session, _JOB_BLOBS, job.id)
            return job is not None

    async def delete_blobs(self) -> bool:
        found = False
        for kind in (_JOB_BLOBS, _BUNDLE, _IMPORT):
            for delivery in await self._outbox.take(kind, 1, _HOLD_SECONDS, None):
                # A backup that starts after this look sees no row that needs these blobs.
                if await is_under_maintenance(self._database):
                    await self._outbox.release([delivery])
                    logger.info("remove.postponed", reason="a backup or a migration is running")
                    return False
                found = True
                try:
                    if kind == _BUNDLE:
                        await self._blobs.delete(bundle_key(delivery.subject))
                        await self._blobs.delete_all(version_prefix(delivery.subject))
                    elif kind == _IMPORT:
                        await self._blobs.delete(import_key(delivery.subject))
                    else:
                        await self._blobs.delete_all(job_prefix(delivery.subject))
                except UnavailableError as error:
                    await self._outbox.postpone([delivery], _RETRY_SECONDS, str(error))
                    raise
                await self._outbox.acknowledge([delivery])
        return found


async def _queue(session: Session, kind: str, subject: UUID) -> None:
    await session.all("INSERT INTO outbox (kind, subject) VALUES (:kind, :subject)", kind=kind, subject=subject)
    await session.notify(notifier.REMOVE)
