"""An attempt's log and files. The log is in Postgres while it grows, and then moves to the blob store."""

import tempfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from uuid import UUID

from trialyard.domain.attempts.policy import TrialState
from trialyard.domain.attempts.record import LOG_BLOB, AttemptRecord, StoredFile
from trialyard.domain.errors import GoneError, NotFoundError
from trialyard.settings import MIB
from trialyard.store.blobs import READ_BYTES, Blobs, attempt_key
from trialyard.store.postgres.database import Database
from trialyard.store.queue.leases import Lease


@dataclass(frozen=True)
class AttemptOutput:
    job_id: UUID
    attempt_id: UUID
    number: int
    log_size: int
    finished: bool

    @property
    def heading(self) -> bytes:
        """Between its log and that of the attempt before."""
        return f"\n======== attempt {self.number}\n".encode()


class Outputs:
    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    async def of_trial(self, trial_id: UUID) -> tuple[TrialState, list[AttemptOutput]]:
        rows = await self._database.all(
            """SELECT trials.state, attempts.job_id, attempts.id, number, log_size, files_expired,
                      attempts.finished_at IS NOT NULL AS over
               FROM trials LEFT JOIN attempts ON trial_id = coalesce(kept_from, trials.id)
                   LEFT JOIN jobs ON jobs.id = attempts.job_id
               WHERE trials.id = :id ORDER BY number""",
            id=trial_id,
        )
        if not rows:
            raise NotFoundError(f"There is no trial {trial_id}")
        if rows[0].files_expired:
            raise GoneError("The trial's log and files have expired under the retention_days setting")
        attempts = [AttemptOutput(r.job_id, r.id, r.number, r.log_size, r.over) for r in rows if r.id]
        return TrialState(rows[0].state), attempts

    async def files(self, attempt: AttemptOutput) -> list[StoredFile]:
        row = await self._database.first("SELECT record::text FROM attempts WHERE id = :id", id=attempt.attempt_id)
        return AttemptRecord.model_validate_json(row.record).all_files if row else []

    async def counterpart(self, trial_id: UUID, job_id: UUID) -> UUID:
        """The trial of that other job with the same task name and rollout. The position is where the index starts."""
        row = await self._database.first(
            """SELECT other.id FROM trials AS own JOIN tasks AS own_task ON own_task.id = own.task_id,
                   jobs JOIN evaluations ON evaluations.id = evaluation_id JOIN tasks USING (version_id),
                   trials AS other
               WHERE own.id = :trial AND jobs.id = :job AND tasks.name = own_task.name
                   AND other.job_id = :job AND other.task_id = tasks.id AND other.rollout = own.rollout
                   AND other.position >= own.rollout * (pin -> 'tasks' ->> 'count')::integer
               ORDER BY other.position LIMIT 1""",
            trial=trial_id,
            job=job_id,
        )
        if row is None:
            raise GoneError(f"The job {job_id} has been deleted")
        return UUID(str(row.id))

    def read_file(self, attempt: AttemptOutput, file: StoredFile) -> AsyncIterator[bytes]:
        if file.blob == LOG_BLOB:
            return self.read_log(attempt.job_id, attempt.attempt_id, file.offset, file.offset + file.size)
        return self._blobs.read(attempt_key(attempt.job_id, attempt.attempt_id, file.blob), file.offset, file.size)

    async def read_log(self, job_id: UUID, attempt_id: UUID, start: int, end: int) -> AsyncIterator[bytes]:
        while start < end:
            rows = await self._database.all(
                """SELECT substring(data FROM CAST(greatest(:start - start, 0) AS integer) + 1
                                         FOR CAST(:stop - greatest(:start, start) AS integer)) AS data
                   FROM log_chunks
                   WHERE attempt_id = :id AND start < :stop AND start >= (
                       SELECT max(start) FROM log_chunks WHERE attempt_id = :id AND start <= :start)
                   ORDER BY start""",
                id=attempt_id,
                start=start,
                stop=min(start + READ_BYTES, end),
            )
            data = b"".join(row.data for row in rows)
            if not data:
                # It has moved, perhaps while it was being read.
                row = await self._database.first("SELECT epoch FROM attempts WHERE id = :id", id=attempt_id)
                if row is None:
                    raise NotFoundError("The trial has been deleted")
                async for chunk in self._blobs.read(log_key(job_id, attempt_id, row.epoch), start, end - start):
                    yield chunk
                return
            start += len(data)
            yield data

    async def copy_log_to_blob(self, lease: Lease, size: int) -> None:
        with tempfile.SpooledTemporaryFile(MIB) as spool:
            async for chunk in self.read_log(lease.job_id, lease.attempt_id, 0, size):
                spool.write(chunk)
            await self._blobs.put(log_key(lease.job_id, lease.attempt_id, lease.epoch), spool)


def log_key(job_id: UUID, attempt_id: UUID, epoch: int) -> str:
    """With the epoch, so that a worker that wakes up late cannot overwrite its successor's."""
    return attempt_key(job_id, attempt_id, f"{LOG_BLOB}-{epoch}")
