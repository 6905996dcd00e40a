"""Reads trials with their attempts, logs and files. A log is in Postgres while it grows, and then in a blob."""

import tempfile
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from uuid import UUID

from sqlalchemy import BigInteger, Integer, Uuid, any_, bindparam, cast, func, literal_column, select, true
from sqlalchemy.dialects.postgresql import ARRAY
from sqlalchemy.orm import aliased

from trialyard.domain.attempts.policy import TrialState
from trialyard.domain.attempts.record import LOG_BLOB, AttemptRecord, StoredFile
from trialyard.domain.errors import GoneError, NotFoundError
from trialyard.domain.resources import Attempt, Page, Trial
from trialyard.settings import MIB
from trialyard.store.blobs import READ_BYTES, Blobs, attempt_key
from trialyard.store.postgres.database import AnyRow, Database, Executor
from trialyard.store.postgres.sql import bounded_page, json_text, within_page_bytes
from trialyard.store.queue.leases import Lease
from trialyard.store.tables import AttemptRow, EvaluationRow, JobRow, TaskRow, TrialRow

_OF_TRIAL = AttemptRow.trial_id == func.coalesce(TrialRow.kept_from, TrialRow.id)
_ATTEMPT = (
    select(AttemptRow.id, AttemptRow.number, AttemptRow.worker, (AttemptRow.epoch - 1).label("adoptions"))
    .add_columns(AttemptRow.started_at, AttemptRow.finished_at, AttemptRow.record)
    .where(_OF_TRIAL)
    .correlate(TrialRow)
    .subquery()
)
# One statement, so that a trial and its attempts are from the same moment.
_SELECT = select(
    *(each for each in TrialRow.__table__.c if each.key != "attempts"),
    TaskRow.name.label("task"),
    TaskRow.digest.label("task_digest"),
    select(func.json_agg(_ATTEMPT.table_valued()).aggregate_order_by(_ATTEMPT.c.number)).label("attempts"),
).join_from(TrialRow, TaskRow, TaskRow.id == TrialRow.task_id)
_BY_IDS = _SELECT.where(TrialRow.id == any_(bindparam("ids", type_=ARRAY(Uuid))))
_RECORDS_SIZE = select(func.sum(func.pg_column_size(AttemptRow.record))).where(_OF_TRIAL).scalar_subquery()
_CHOSEN = within_page_bytes(
    select(TrialRow.id, TrialRow.position)
    .where(TrialRow.job_id == bindparam("job"), TrialRow.position > bindparam("after", type_=BigInteger))
    .where(TrialRow.state == func.coalesce(bindparam("state"), TrialRow.state))
    .order_by(TrialRow.position)
    .limit(bindparam("limit")),
    _RECORDS_SIZE,
).subquery()
_FOUND = _SELECT.where(TrialRow.id == _CHOSEN.c.id).limit(literal_column("1")).lateral()
_PAGE = select(_FOUND, _CHOSEN.c.excess).join_from(_CHOSEN, _FOUND, true()).order_by(_CHOSEN.c.position)
_LOG_RANGE = """SELECT substring(data FROM CAST(greatest(:start - start, 0) AS integer) + 1
                                  FOR CAST(:stop - greatest(:start, start) AS integer)) AS data
    FROM log_chunks WHERE attempt_id = :id AND start < :stop
        AND start >= (SELECT max(start) FROM log_chunks WHERE attempt_id = :id AND start <= :start)
    ORDER BY start"""


class Trials:
    """Reads one trial, or a page of a job's trials."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, trial_id: UUID) -> Trial:
        if found := await read_trials(self._database, [trial_id]):
            return found[0][1]
        raise NotFoundError(f"There is no trial {trial_id}")

    async def of_job(self, job_id: UUID, state: TrialState | None, after: int | None, limit: int) -> Page[Trial]:
        after = -1 if after is None else after
        rows = await self._database.fetch(_PAGE, job=job_id, state=state, after=after, limit=limit + 1)
        return bounded_page(rows, limit, _trial)


async def read_trials(executor: Executor, trial_ids: Sequence[UUID]) -> list[tuple[int, Trial]]:
    """Read trials by their ids, each with its position in its job."""
    return [(row.position, _trial(row)) for row in await executor.fetch(_BY_IDS, ids=list(trial_ids))]


def _trial(row: AnyRow) -> Trial:
    attempts = []
    for stored in row.attempts or ():
        record = AttemptRecord.model_validate({**stored["record"], "files": []})
        derived = {
            "fault": record.outcome.fault if record.outcome else None,
            "timed_out": record.timed_out or any(stage.timed_out for stage in record.stages),
            "output_cut": any(step.output_cut for step in record.steps),
        }
        attempts.append(Attempt(**stored, **dict(record) | derived))
    return Trial(**row._asdict() | {"attempts": attempts})


@dataclass(frozen=True)
class AttemptOutput:
    """Identifies an attempt's log and files, and says how long the log is so far."""

    job_id: UUID
    attempt_id: UUID
    number: int
    log_size: int
    finished: bool

    @property
    def heading(self) -> bytes:
        """The line that separates this attempt's log from that of the attempt before."""
        return f"\n======== attempt {self.number}\n".encode()


class Outputs:
    """Reads the logs and files of attempts, wherever they are stored."""

    def __init__(self, database: Database, blobs: Blobs) -> None:
        self._database = database
        self._blobs = blobs

    async def of_trial(self, trial_id: UUID) -> tuple[TrialState, list[AttemptOutput]]:
        output = (JobRow.id, AttemptRow.id, AttemptRow.number, AttemptRow.log_size, AttemptRow.finished_at.is_not(None))
        rows = await self._database.all(
            select(TrialRow.state, JobRow.files_expired, *output)
            .outerjoin_from(TrialRow, AttemptRow, _OF_TRIAL)
            .outerjoin(JobRow, JobRow.id == AttemptRow.job_id)
            .where(TrialRow.id == trial_id)
            .order_by(AttemptRow.number)
        )
        if not rows:
            raise NotFoundError(f"There is no trial {trial_id}")
        state, files_expired = rows[0][:2]
        if files_expired:
            raise GoneError("The trial's log and files have expired under the retention_days setting")
        return TrialState(state), [AttemptOutput(*row[2:]) for row in rows if row[3]]

    async def files(self, attempt: AttemptOutput) -> list[StoredFile]:
        record = await self._database.scalar(select(AttemptRow.record).where(AttemptRow.id == attempt.attempt_id))
        return AttemptRecord.model_validate(record).all_files if record else []

    async def counterpart(self, trial_id: UUID, job_id: UUID) -> UUID:
        """Find the trial of another job that has the same task name and rollout as this trial."""
        own, own_task = aliased(TrialRow), aliased(TaskRow)
        task_count = cast(json_text(EvaluationRow.pin, "tasks", "count"), Integer)
        found = await self._database.scalar(
            select(TrialRow.id)
            .where(own.id == trial_id, own_task.id == own.task_id, TaskRow.name == own_task.name)
            .where(JobRow.id == job_id, EvaluationRow.id == JobRow.evaluation_id)
            .where(TaskRow.version_id == EvaluationRow.version_id, TrialRow.task_id == TaskRow.id)
            # The position tells Postgres where to start in the index.
            .where(TrialRow.job_id == job_id, TrialRow.position >= own.rollout * task_count)
            .where(TrialRow.rollout == own.rollout)
            .order_by(TrialRow.position)
            .limit(1)
        )
        if found is None:
            raise GoneError(f"The job {job_id} has been deleted")
        return found

    def read_file(self, attempt: AttemptOutput, file: StoredFile) -> AsyncIterator[bytes]:
        if file.blob == LOG_BLOB:
            return self.read_log(attempt.job_id, attempt.attempt_id, file.offset, file.offset + file.size)
        return self._blobs.read(attempt_key(attempt.job_id, attempt.attempt_id, file.blob), file.offset, file.size)

    async def read_log(self, job_id: UUID, attempt_id: UUID, start: int, end: int) -> AsyncIterator[bytes]:
        while start < end:
            rows = await self._database.fetch(_LOG_RANGE, id=attempt_id, start=start, stop=min(start + READ_BYTES, end))
            if not (data := b"".join(row.data for row in rows)):
                # It has moved, perhaps while it was being read.
                epoch = await self._database.scalar(select(AttemptRow.epoch).where(AttemptRow.id == attempt_id))
                if epoch is None:
                    raise NotFoundError("The trial has been deleted")
                async for chunk in self._blobs.read(log_key(job_id, attempt_id, epoch), start, end - start):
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
    """Return a log's blob key. It has the epoch, so that a worker that wakes up late overwrites nothing."""
    return attempt_key(job_id, attempt_id, f"{LOG_BLOB}-{epoch}")
