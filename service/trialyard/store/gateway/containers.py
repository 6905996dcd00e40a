"""A container is a benchmark, with what Gateway clients have said about it."""

from dataclasses import dataclass

from trialyard.domain.errors import NotFoundError
from trialyard.store.postgres.database import Database


@dataclass(frozen=True)
class GatewayContainer:
    slug: str
    name: str
    description: str | None
    tags: list[str]
    versions: int
    evaluations: int
    runnable: bool


class Containers:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def describe(
        self, slug: str, name: str | None, description: str | None, tags: list[str] | None, *, replace: bool
    ) -> None:
        """Makes it if need be. What is None stays as it is."""
        await self._database.all(
            """INSERT INTO gateway_containers AS old VALUES (:slug, :name, :description, :tags)
               ON CONFLICT (benchmark) DO UPDATE SET name = coalesce(:name, old.name),
                   description = coalesce(:description, old.description), tags = coalesce(:tags, old.tags)
               WHERE :replace""",
            slug=slug,
            name=name,
            description=description,
            tags=tags,
            replace=replace,
        )

    async def get(self, slug: str) -> GatewayContainer:
        if found := await self.find(slug, 1):
            return found[0]
        raise NotFoundError(f"There is no benchmark {slug!r}")

    async def find(self, slug: str | None, limit: int, *, only_runnable: bool = False) -> list[GatewayContainer]:
        """A push makes its container before its upload is checked, so one with no version is found only by name."""
        rows = await self._database.all(
            """SELECT slug, coalesce(name, slug) AS name, description, coalesce(tags, '{}') AS tags, held.*,
                   (SELECT count(*) FROM evaluations WHERE benchmark = slug) AS evaluations
               FROM (SELECT benchmark AS slug FROM gateway_containers UNION SELECT benchmark FROM versions) AS slugs
               LEFT JOIN gateway_containers ON benchmark = slug, LATERAL (
                   SELECT count(*) AS versions, bool_or(task_count > 0) IS TRUE AS runnable
                   FROM versions WHERE benchmark = slug) AS held
               WHERE coalesce(slug = :slug, held.versions > 0) AND (runnable OR NOT :only_runnable)
               ORDER BY slug LIMIT :limit""",
            slug=slug,
            only_runnable=only_runnable,
            limit=limit,
        )
        return [GatewayContainer(**dict(row)) for row in rows]
