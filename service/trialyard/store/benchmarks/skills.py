"""Skills, by digest. They are small, and pins refer to them, so they stay in Postgres for good."""

from collections.abc import Collection, Sequence

from trialyard.domain.jobs.pins import Skill
from trialyard.formats.skills import PackedSkill
from trialyard.store.postgres.database import Database


class Skills:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, skills: Sequence[PackedSkill]) -> None:
        async with self._database.transaction() as session:
            for packed in sorted(skills, key=lambda packed: packed.skill.digest):
                await session.all(
                    """INSERT INTO skills (digest, name, description, tar) VALUES (:digest, :name, :description, :tar)
                       ON CONFLICT DO NOTHING""",
                    tar=packed.tar,
                    **dict(packed.skill),
                )

    async def find(self, digests: Collection[str]) -> dict[str, Skill]:
        rows = await self._database.all(
            "SELECT digest, name, description FROM skills WHERE digest = ANY (CAST(:digests AS text[]))",
            digests=list(digests),
        )
        return {row.digest: Skill(**dict(row)) for row in rows}

    async def tar(self, digest: str) -> bytes:
        (row,) = await self._database.all("SELECT tar FROM skills WHERE digest = :digest", digest=digest)
        return bytes(row.tar)
