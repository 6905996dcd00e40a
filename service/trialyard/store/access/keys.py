"""API keys. Only a hash is stored; the keys are random enough that a fast one will do."""

import hashlib
import secrets
from uuid import UUID

from trialyard.domain.errors import ConflictError, NotFoundError
from trialyard.domain.resources import ApiKey, Scope
from trialyard.store.postgres.database import Database

_COLUMNS = "id, name, scope, created_at, revoked_at"
_INSERT = f"INSERT INTO api_keys (name, scope, hash) VALUES (:name, :scope, :hash) RETURNING {_COLUMNS}"
NOT_REVOKED = "(revoked_at IS NULL OR revoked_at > now())"


def new_token() -> str:
    return "ty_" + secrets.token_urlsafe(32)


def hash_token(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def create(self, name: str, scope: Scope) -> tuple[ApiKey, str]:
        token = new_token()
        (row,) = await self._database.all(_INSERT, name=name, scope=scope, hash=hash_token(token))
        return ApiKey(**dict(row)), token

    async def create_first(self) -> str | None:
        """An admin key, if the installation has never had a key."""
        token = new_token()
        async with self._database.transaction() as session:
            await session.all("SELECT FROM installation FOR UPDATE")
            created = await session.first(
                """INSERT INTO api_keys (name, scope, hash)
                   SELECT 'first', 'admin', :hash WHERE NOT EXISTS (SELECT FROM api_keys) RETURNING id""",
                hash=hash_token(token),
            )
        return token if created else None

    async def scope_of(self, token: str) -> Scope | None:
        row = await self._database.first(
            f"SELECT scope FROM api_keys WHERE hash = :hash AND {NOT_REVOKED}", hash=hash_token(token)
        )
        return Scope(row.scope) if row else None

    async def all(self) -> list[ApiKey]:
        rows = await self._database.all(f"SELECT {_COLUMNS} FROM api_keys ORDER BY seq")
        return [ApiKey(**dict(row)) for row in rows]

    async def rotate(self, key_id: UUID, overlap_sec: float) -> tuple[ApiKey, ApiKey, str]:
        """The old key, and a new one of its name and scope with its token."""
        token = new_token()
        async with self._database.transaction() as session:
            old = await session.first(
                f"""UPDATE api_keys SET revoked_at = least(revoked_at, now() + make_interval(secs => :overlap))
                    WHERE id = :id AND {NOT_REVOKED} RETURNING {_COLUMNS}""",
                id=key_id,
                overlap=overlap_sec,
            )
            if old is None:
                if await session.all("SELECT FROM api_keys WHERE id = :id", id=key_id):
                    raise ConflictError(f"The key {key_id} is revoked; make a new one with `trialyard keys create`")
                raise NotFoundError(f"There is no key {key_id}")
            new = await session.one(_INSERT, name=old.name, scope=old.scope, hash=hash_token(token))
        return ApiKey(**dict(old)), ApiKey(**dict(new)), token

    async def id_of(self, token: str) -> UUID | None:
        row = await self._database.first("SELECT id FROM api_keys WHERE hash = :hash", hash=hash_token(token))
        return row.id if row else None

    async def revoke(self, key_id: UUID) -> ApiKey:
        row = await self._database.first(
            f"UPDATE api_keys SET revoked_at = least(revoked_at, now()) WHERE id = :id RETURNING {_COLUMNS}",
            id=key_id,
        )
        if row is None:
            raise NotFoundError(f"There is no key {key_id}")
        return ApiKey(**dict(row))
