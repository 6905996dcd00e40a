"""Skills, by digest. They are small, and pins refer to them, so they stay in Postgres for good."""

from collections.abc import Collection, Sequence

from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert

from trialyard.domain.jobs.pins import Skill
from trialyard.formats.skills import PackedSkill
from trialyard.store.postgres.database import Database
from trialyard.store.postgres.sql import among
from trialyard.store.tables import SkillRow


class Skills:
    """Stores skills and reads them back."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def add(self, skills: Sequence[PackedSkill]) -> None:
        async with self._database.transaction() as session:
            for packed in sorted(skills, key=lambda packed: packed.skill.digest):
                adding = insert(SkillRow).values(tar=packed.tar, **dict(packed.skill))
                await session.execute(adding.on_conflict_do_nothing())

    async def find(self, digests: Collection[str]) -> dict[str, Skill]:
        query = select(SkillRow.digest, SkillRow.name, SkillRow.description).where(among(SkillRow.digest, digests))
        return {skill.digest: skill for skill in await self._database.models(Skill, query)}

    async def tar(self, digest: str) -> bytes:
        return (await self._database.one(select(SkillRow.tar).where(SkillRow.digest == digest)))[0]
