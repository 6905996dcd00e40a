"""Finds the blobs that a database points to and its blob store lacks.

It reads only what the first schema has, since a backup does not migrate.
"""

from collections.abc import AsyncIterator, Container

from trialyard.domain.attempts.record import LOG_BLOB, AttemptRecord
from trialyard.domain.errors import SetupError
from trialyard.domain.evaluations.evaluation import Origin
from trialyard.domain.values import plural
from trialyard.store.blobs import attempt_key, bundle_key, import_key
from trialyard.store.postgres.database import Session
from trialyard.store.queue.outputs import log_key

_ATTEMPTS = """SELECT job_id, attempts.id, epoch, record::text,
        log_size > 0 AND NOT EXISTS (SELECT FROM log_chunks WHERE attempt_id = attempts.id) AS log_has_moved
    FROM attempts JOIN jobs ON jobs.id = job_id WHERE NOT files_expired"""


async def missing_blobs(session: Session, held: Container[str], location: str) -> list[str]:
    """Says what is missing, of each kind. The session must be in a transaction."""
    bundles = [bundle_key(row.id) for row in await session.all("SELECT id FROM versions")]
    if bundles and not any(key in held for key in bundles):
        raise SetupError(f"{location} has none of this database's bundles; is blob_url right?")
    imports = await session.all("SELECT id FROM evaluations WHERE origin = :origin", origin=Origin.IMPORT)
    missing = {
        "bundle": [key for key in bundles if key not in held],
        "import": [key for row in imports if (key := import_key(row.id)) not in held],
        "trial output": [key async for key in _outputs(session) if key not in held],
    }
    return [f"{plural(len(keys), kind)}, such as {min(keys)}" for kind, keys in missing.items() if keys]


async def _outputs(session: Session) -> AsyncIterator[str]:
    async for row in session.connection.cursor(_ATTEMPTS):
        if row.log_has_moved:
            yield log_key(row.job_id, row.id, row.epoch)
        for blob in {file.blob for file in AttemptRecord.model_validate_json(row.record).files} - {LOG_BLOB}:
            yield attempt_key(row.job_id, row.id, blob)
