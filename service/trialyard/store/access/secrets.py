"""Named secrets, which jobs refer to."""

from collections.abc import Collection
from dataclasses import dataclass, field

from trialyard.domain.errors import NotFoundError
from trialyard.domain.resources import Page, Secret
from trialyard.store.access.vault import Vault
from trialyard.store.postgres.database import Database, page

_COLUMNS = "name, exposable, updated_at"


@dataclass(frozen=True)
class Revealed:
    value: str = field(repr=False)
    exposable: bool


class Secrets:
    def __init__(self, database: Database, vault: Vault) -> None:
        self._database = database
        self._vault = vault

    async def put(self, name: str, value: str, *, exposable: bool) -> Secret:
        (row,) = await self._database.all(
            f"""INSERT INTO secrets (name, value, exposable) VALUES (:name, :value, :exposable)
                ON CONFLICT (name) DO UPDATE SET value = :value, exposable = :exposable, updated_at = now()
                RETURNING {_COLUMNS}""",
            name=name,
            value=self._vault.encrypt({name: value}),
            exposable=exposable,
        )
        return Secret(**dict(row))

    async def page(self, after: str, limit: int) -> Page[Secret]:
        rows = await self._database.all(
            f"SELECT {_COLUMNS} FROM secrets WHERE name > :after ORDER BY name LIMIT :limit",
            after=after,
            limit=limit + 1,
        )
        return page([Secret(**dict(row)) for row in rows], [row.name for row in rows], limit)

    async def delete(self, name: str) -> None:
        if not await self._database.all("DELETE FROM secrets WHERE name = :name RETURNING name", name=name):
            raise NotFoundError(f"There is no secret {name!r}")

    async def reveal(self, names: Collection[str]) -> dict[str, Revealed]:
        """Those of them that exist."""
        rows = await self._database.all(
            "SELECT name, value, exposable FROM secrets WHERE name = ANY (CAST(:names AS text[]))", names=list(names)
        )
        return {row.name: Revealed(self._vault.decrypt(row.value)[row.name], row.exposable) for row in rows}
