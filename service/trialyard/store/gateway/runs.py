"""Jobs and evaluations, read as the Gateway's runs and rollouts."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from pydantic import JsonValue

from trialyard.domain.errors import NotFoundError
from trialyard.store.postgres.database import LONG, Database

_SAID_CHARACTERS = 1000
_STATUS = """CASE WHEN evaluations.state = 'running' THEN
                      CASE WHEN jobs.id IS NOT NULL AND jobs.started_at IS NULL THEN 'PENDING' ELSE 'RUNNING' END
                  WHEN evaluations.state = 'cancelled' AND cancel_reason = 'deadline' THEN 'TIMEOUT'
                  ELSE upper(evaluations.state) END"""


@dataclass(frozen=True)
class GatewayRun:
    """An evaluation, with its job or what its filer said."""

    evaluation_id: UUID
    job_id: UUID | None
    version_id: UUID | None
    status: str
    cancel_requested: bool
    planned: int | None
    score: float | None
    model: str | None
    config_id: UUID | None
    config_name: str | None
    run_id: str | None
    details: dict[str, JsonValue] | None
    created_at: datetime
    started_at: datetime | None
    completed_at: datetime | None

    @property
    def settled(self) -> bool:
        return self.status not in ("PENDING", "RUNNING")


@dataclass(frozen=True)
class RolloutOutcome:
    task: str
    reward: float | None
    rewards: dict[str, float] | None
    said: str | None


class Runs:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def note(self, job_id: UUID, config_id: UUID, config_name: str, model: str | None) -> None:
        await self._database.all(
            """INSERT INTO gateway_runs SELECT id, :config, :name, :model FROM jobs WHERE id = :job FOR KEY SHARE
               ON CONFLICT DO NOTHING""",
            job=job_id,
            config=config_id,
            name=config_name,
            model=model,
        )

    async def get(self, run_id: str, as_uuid: UUID | None) -> GatewayRun:
        """A job, or else the last evaluation that was filed under this `runId`."""
        found = await self._find("jobs.id = :id", 1, id=as_uuid) or await self._find("run_id = :id", 1, id=run_id)
        if not found:
            raise NotFoundError(f"There is no run {run_id!r}")
        return found[0]

    async def jobs(self, benchmark: str | None, status: str | None, limit: int) -> list[GatewayRun]:
        where = f"""jobs.id IS NOT NULL AND benchmark = coalesce(:benchmark, benchmark)
                    AND (CAST(:status AS text) IS NULL OR {_STATUS} = :status)"""
        return await self._find(where, limit, benchmark=benchmark, status=status)

    async def of_evaluations(self, ids: Sequence[UUID]) -> dict[UUID, GatewayRun]:
        found = await self._find("evaluations.id = ANY (CAST(:ids AS uuid[]))", len(ids), ids=list(ids))
        return {run.evaluation_id: run for run in found}

    async def outcomes(self, evaluation_id: UUID, limit: int) -> list[RolloutOutcome]:
        async with self._database.session(LONG) as session:
            rows = await session.all(
                f"""SELECT task, reward, rewards, left(info -> 'filed' ->> 'completion', {_SAID_CHARACTERS}) AS said
                    FROM samples WHERE evaluation_id = :id ORDER BY position LIMIT :limit""",
                id=evaluation_id,
                limit=limit,
            )
        return [RolloutOutcome(**dict(row)) for row in rows]

    async def _find(self, where: str, limit: int, **parameters: object) -> list[GatewayRun]:
        """Newest first."""
        rows = await self._database.all(
            f"""SELECT evaluations.id AS evaluation_id, jobs.id AS job_id, version_id, {_STATUS} AS status,
                    cancel_reason IS NOT DISTINCT FROM 'requested' AS cancel_requested, total AS planned,
                    (metrics ->> 'avg_reward')::float8 AS score, config_id, config_name, run_id, details,
                    coalesce(model, coalesce((pin -> 'model' ->> 'provider') || '/', '') || (pin -> 'model' ->> 'name'))
                        AS model,
                    evaluations.created_at,
                    CASE WHEN jobs.id IS NULL THEN coalesce(filings.started_at, evaluations.created_at)
                        ELSE jobs.started_at END AS started_at,
                    CASE WHEN evaluations.state <> 'running' THEN coalesce(completed_at, evaluations.finished_at) END
                        AS completed_at
                FROM evaluations LEFT JOIN jobs ON jobs.evaluation_id = evaluations.id
                LEFT JOIN gateway_runs ON job_id = jobs.id
                LEFT JOIN gateway_filings AS filings ON filings.evaluation_id = evaluations.id
                WHERE {where} ORDER BY evaluations.seq DESC LIMIT :limit""",
            limit=limit,
            **parameters,
        )
        return [GatewayRun(**dict(row)) for row in rows]
