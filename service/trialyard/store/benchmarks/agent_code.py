"""Python agents' code, by digest. It is small, and pins refer to it, so it stays in Postgres for good."""

from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert

from trialyard.domain.jobs.agent_code import CodeOutline
from trialyard.formats.agent_code.pack import PackedCode
from trialyard.store.postgres.database import Database, as_json
from trialyard.store.tables import AgentCodeRow

_ADD = insert(AgentCodeRow).on_conflict_do_nothing()


class AgentCodeStore:
    """Stores uploads of agents' code and reads them back."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, packed: PackedCode) -> None:
        outline = {name: as_json(value) for name, value in packed.outline}
        await self._database.fetch(_ADD, digest=packed.code.digest, tar=packed.tar, **outline)

    async def outline(self, digest: str) -> CodeOutline | None:
        query = select(AgentCodeRow.modules, AgentCodeRow.requirements).where(AgentCodeRow.digest == digest)
        return next(iter(await self._database.models(CodeOutline, query)), None)

    async def tar(self, digest: str) -> bytes:
        return (await self._database.one(select(AgentCodeRow.tar).where(AgentCodeRow.digest == digest)))[0]
