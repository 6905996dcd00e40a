"""Reads evaluations and their samples."""

from uuid import UUID

from trialyard.domain.errors import NotFoundError
from trialyard.domain.evaluations.evaluation import Evaluation, Sample
from trialyard.domain.resources import Page
from trialyard.store.evaluations.metrics import measure
from trialyard.store.postgres.database import LONG, Database, Record, Session, page
from trialyard.store.postgres.paging import excess, fitted_page, fitting

SELECT_EVALUATIONS = """SELECT evaluations.id, evaluations.seq, evaluations.name, origin, evaluations.state, pin,
        metrics, error, evaluations.warnings, traceparent, evaluations.created_at, evaluations.finished_at,
        jobs.id AS job_id
    FROM evaluations LEFT JOIN jobs ON evaluation_id = evaluations.id"""


class Evaluations:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def get(self, evaluation_id: UUID) -> Evaluation:
        async with self._database.session(LONG) as session:
            row = await session.first(f"{SELECT_EVALUATIONS} WHERE evaluations.id = :id", id=evaluation_id)
            if row is None:
                raise NotFoundError(f"There is no evaluation {evaluation_id}")
            return await to_evaluation(session, row)

    async def page(self, before: int | None, limit: int, benchmark: str | None = None) -> Page[Evaluation]:
        """Newest first."""
        async with self._database.session(LONG) as session:
            rows = await session.all(
                f"""{SELECT_EVALUATIONS}
                    WHERE evaluations.seq < coalesce(CAST(:before AS bigint), 9223372036854775807)
                        AND benchmark = coalesce(:benchmark, benchmark)
                    ORDER BY evaluations.seq DESC LIMIT :limit""",
                before=before,
                benchmark=benchmark,
                limit=limit + 1,
            )
            return page([await to_evaluation(session, row) for row in rows], [row.seq for row in rows], limit)

    async def samples(self, evaluation_id: UUID, after: int | None, limit: int) -> Page[Sample]:
        rows = await self._database.all(
            fitting(
                f"""SELECT position, task, rollout, reward, rewards, info,
                        {excess("coalesce(pg_column_size(rewards), 0) + pg_column_size(info)")}
                    FROM samples WHERE evaluation_id = :id AND position > coalesce(CAST(:after AS bigint), -1)
                    ORDER BY position LIMIT :limit"""
            ),
            id=evaluation_id,
            after=after,
            limit=limit + 1,
        )
        if not rows:
            await self.get(evaluation_id)
        return fitted_page(rows, limit, lambda row: Sample(**dict(row)))


async def to_evaluation(session: Session, row: Record) -> Evaluation:
    return Evaluation(**dict(row) | {"metrics": row.metrics or await measure(session, row.id)})
