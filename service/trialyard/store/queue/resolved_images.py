"""What registries have said about images: the digest of each name in a job, and what each digest holds.

While Postgres cannot be reached nothing is known, so that a trial asks the registry and goes on.
"""

from contextlib import suppress
from typing import Any
from uuid import UUID

from trialyard.domain.errors import UnavailableError
from trialyard.store.postgres.database import Database, Record, as_json


class ResolvedImageStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def pinned(self, job_id: UUID, name: str) -> str | None:
        row = await self._first(
            "SELECT digest FROM job_images WHERE job_id = :job AND name = :name", job=job_id, name=name
        )
        return row.digest if row else None

    async def pin(self, job_id: UUID, name: str, digest: str) -> str:
        row = await self._first(
            """INSERT INTO job_images (job_id, name, digest) SELECT id, :name, :digest FROM jobs WHERE id = :job
               ON CONFLICT (job_id, name) DO UPDATE SET digest = job_images.digest RETURNING digest""",
            job=job_id,
            name=name,
            digest=digest,
        )
        return row.digest if row else digest

    async def get(self, reference: str, architecture: str) -> dict[str, Any] | None:
        row = await self._first(
            "SELECT image FROM resolved_images WHERE reference = :reference AND architecture = :architecture",
            reference=reference,
            architecture=architecture,
        )
        return row.image if row else None

    async def put(self, reference: str, architecture: str, image: dict[str, Any]) -> None:
        await self._first(
            """INSERT INTO resolved_images (reference, architecture, image)
               VALUES (:reference, :architecture, CAST(:image AS json)) ON CONFLICT DO NOTHING""",
            reference=reference,
            architecture=architecture,
            image=as_json(image),
        )

    async def _first(self, sql: str, **parameters: object) -> Record | None:
        with suppress(UnavailableError):
            return await self._database.first(sql, **parameters)
        return None
