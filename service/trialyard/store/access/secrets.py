"""Named secrets, which jobs refer to."""

from collections.abc import Collection
from dataclasses import dataclass, field

from sqlalchemy import delete, func, select
from sqlalchemy.dialects.postgresql import insert

from trialyard.domain.errors import NotFoundError
from trialyard.domain.resources import Page, Secret
from trialyard.store.access.vault import Vault
from trialyard.store.postgres.database import Database, page
from trialyard.store.postgres.sql import among, upsert
from trialyard.store.tables import SecretRow

_SHOWN = (SecretRow.name, SecretRow.exposable, SecretRow.updated_at)


@dataclass(frozen=True)
class RevealedSecret:
    """A secret's decrypted value, and whether a task may see it."""

    value: str = field(repr=False)
    exposable: bool


class Secrets:
    """Stores secrets encrypted, and decrypts them for the jobs that name them."""

    def __init__(self, database: Database, vault: Vault) -> None:
        self._database = database
        self._vault = vault

    async def put(self, name: str, value: str, *, exposable: bool) -> Secret:
        given = {"value": self._vault.encrypt({name: value}), "exposable": exposable, "updated_at": func.now()}
        putting = upsert(insert(SecretRow).values(name=name, **given), **given)
        return (await self._database.models(Secret, putting.returning(*_SHOWN)))[0]

    async def page(self, after: str, limit: int) -> Page[Secret]:
        query = select(*_SHOWN).where(SecretRow.name > after).order_by(SecretRow.name).limit(limit + 1)
        found = await self._database.models(Secret, query)
        return page(found, [each.name for each in found], limit)

    async def delete(self, name: str) -> None:
        if not await self._database.count_changed(delete(SecretRow).where(SecretRow.name == name)):
            raise NotFoundError(f"There is no secret {name!r}")

    async def reveal(self, names: Collection[str]) -> dict[str, RevealedSecret]:
        """Decrypt those of the named secrets that exist."""
        rows = await self._database.scalars(select(SecretRow).where(among(SecretRow.name, names)))
        return {row.name: RevealedSecret(self._vault.decrypt(row.value)[row.name], row.exposable) for row in rows}
