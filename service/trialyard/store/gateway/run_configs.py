"""Run configs: saved requests for a job on each of some models."""

from uuid import UUID

from pydantic import JsonValue

from trialyard.domain.errors import NotFoundError
from trialyard.store.postgres.database import Database, as_json

Config = dict[str, JsonValue]


class RunConfigs:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def put(self, config_id: UUID, config: Config, *, listed: bool = True) -> None:
        await self._database.all(
            """INSERT INTO gateway_run_configs AS old (id, listed, config)
               VALUES (:id, :listed, CAST(:config AS json))
               ON CONFLICT (id) DO UPDATE SET listed = old.listed OR :listed, config = excluded.config""",
            id=config_id,
            listed=listed,
            config=as_json(config),
        )

    async def get(self, config_id: UUID) -> Config:
        return await self._one("SELECT config FROM gateway_run_configs WHERE id = :id", config_id)

    async def delete(self, config_id: UUID) -> None:
        await self._one("DELETE FROM gateway_run_configs WHERE id = :id RETURNING config", config_id)

    async def all(self) -> dict[UUID, Config]:
        rows = await self._database.all("SELECT id, config FROM gateway_run_configs WHERE listed ORDER BY seq DESC")
        return {row.id: row.config for row in rows}

    async def _one(self, sql: str, config_id: UUID) -> Config:
        row = await self._database.first(sql, id=config_id)
        if row is None:
            raise NotFoundError(f"There is no run config {config_id}")
        return dict(row.config)
