"""What registries have said about images: the digest of each name in a job, and what each digest holds.

While Postgres cannot be reached nothing is known, so that a trial asks the registry and goes on.
"""

from contextlib import suppress
from typing import Any
from uuid import UUID

from sqlalchemy import select
from sqlalchemy.dialects.postgresql import insert

from trialyard.domain.errors import UnavailableError
from trialyard.store.postgres.database import Database
from trialyard.store.postgres.sql import insert_from, upsert
from trialyard.store.tables import JobImageRow, JobRow, ResolvedImageRow


class ResolvedImageStore:
    """Shares registry look-ups between workers, and keeps an image's name at one digest throughout a job."""

    def __init__(self, database: Database) -> None:
        self._database = database

    async def pinned(self, job_id: UUID, name: str) -> str | None:
        with suppress(UnavailableError):
            pinned = select(JobImageRow.digest).where(JobImageRow.job_id == job_id, JobImageRow.name == name)
            return await self._database.scalar(pinned)
        return None

    async def pin(self, job_id: UUID, name: str, digest: str) -> str:
        """Pin the name to the digest unless it is pinned already, and return the digest that holds."""
        job = select(JobRow.id.label("job_id")).where(JobRow.id == job_id)
        pinning = upsert(insert_from(JobImageRow, job, name=name, digest=digest), digest=JobImageRow.digest)
        with suppress(UnavailableError):
            return await self._database.scalar(pinning.returning(JobImageRow.digest)) or digest
        return digest

    async def get(self, reference: str, architecture: str) -> dict[str, Any] | None:
        image = select(ResolvedImageRow.image).filter_by(reference=reference, architecture=architecture)
        with suppress(UnavailableError):
            return await self._database.scalar(image)
        return None

    async def put(self, reference: str, architecture: str, image: dict[str, Any]) -> None:
        adding = insert(ResolvedImageRow).values(reference=reference, architecture=architecture, image=image)
        with suppress(UnavailableError):
            await self._database.execute(adding.on_conflict_do_nothing())
