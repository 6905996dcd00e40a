"""Reads trials and their attempts."""

from collections.abc import Sequence
from uuid import UUID

from trialyard.domain.attempts.policy import TrialState
from trialyard.domain.attempts.record import AttemptRecord
from trialyard.domain.errors import NotFoundError
from trialyard.domain.resources import Attempt, Page, Trial
from trialyard.store.postgres.database import Database, Record, Session
from trialyard.store.postgres.paging import excess, fitted_page, fitting

# One statement, so that a trial and its attempts are from the same moment.
_SELECT = """SELECT trials.id, job_id, position, tasks.name AS task, tasks.digest AS task_digest, rollout, state,
        reward, rewards, fault, finished_at, kept_from,
        (SELECT json_agg(attempt ORDER BY number) FROM (
            SELECT id, number, worker, epoch - 1 AS adoptions, started_at, finished_at, record
            FROM attempts WHERE trial_id = coalesce(kept_from, trials.id)
         ) AS attempt) AS attempts
    FROM trials JOIN tasks ON tasks.id = task_id"""
_RECORDS_SIZE = "(SELECT sum(pg_column_size(record)) FROM attempts WHERE trial_id = coalesce(kept_from, trials.id))"


class Trials:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, trial_id: UUID) -> Trial:
        async with self._database.session() as session:
            if found := await read_trials(session, [trial_id]):
                return found[0][1]
        raise NotFoundError(f"There is no trial {trial_id}")

    async def of_job(self, job_id: UUID, state: TrialState | None, after: int | None, limit: int) -> Page[Trial]:
        chosen = fitting(
            f"""SELECT id, position, {excess(_RECORDS_SIZE)} FROM trials
                WHERE job_id = :job AND position > coalesce(CAST(:after AS bigint), -1)
                    AND state = coalesce(:state, state)
                ORDER BY position LIMIT :limit"""
        )
        rows = await self._database.all(
            f"""SELECT found.*, excess FROM ({chosen}) AS chosen,
                    LATERAL ({_SELECT} WHERE trials.id = chosen.id LIMIT 1) AS found
                ORDER BY chosen.position""",
            job=job_id,
            state=state,
            after=after,
            limit=limit + 1,
        )
        return fitted_page(rows, limit, _trial)


async def read_trials(session: Session, trial_ids: Sequence[UUID]) -> list[tuple[int, Trial]]:
    """Each with its position in its job."""
    rows = await session.all(f"{_SELECT} WHERE trials.id = ANY (CAST(:ids AS uuid[]))", ids=list(trial_ids))
    return [(row.position, _trial(row)) for row in rows]


def _trial(row: Record) -> Trial:
    attempts = []
    for stored in row.attempts or ():
        record = AttemptRecord.model_validate({**stored["record"], "files": []})
        derived = {
            "fault": record.outcome.fault if record.outcome else None,
            "timed_out": record.timed_out or any(stage.timed_out for stage in record.stages),
            "output_cut": any(step.output_cut for step in record.steps),
        }
        attempts.append(Attempt(**stored, **dict(record) | derived))
    return Trial(**dict(row) | {"attempts": attempts})
