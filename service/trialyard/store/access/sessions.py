"""The dashboard's sessions, and the one-time links that open one. Only hashes are stored."""

import secrets
from dataclasses import dataclass, field
from datetime import timedelta

from trialyard.domain.resources import Scope
from trialyard.store.access.keys import NOT_REVOKED, hash_token
from trialyard.store.postgres.database import Database

SESSION_LIFE = timedelta(days=14)
LINK_LIFE = timedelta(minutes=30)


@dataclass(frozen=True)
class NewSession:
    token: str = field(repr=False)
    csrf_token: str = field(repr=False)


@dataclass(frozen=True)
class Signed:
    """What a session may do, for as long as the key that opened it holds."""

    scope: Scope
    key_hash: bytes | None = None
    key_fingerprint: str | None = None
    """Of the key in the settings, which has no row."""


class Sessions:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def open(self, signed: Signed) -> NewSession:
        new = NewSession(secrets.token_urlsafe(32), secrets.token_urlsafe(32))
        await self._add(new.token, hash_token(new.csrf_token), signed, SESSION_LIFE)
        return new

    async def make_link(self, scope: Scope) -> str:
        token = secrets.token_urlsafe(32)
        await self._add(token, None, Signed(scope), LINK_LIFE)
        return token

    async def _add(self, token: str, csrf_hash: bytes | None, signed: Signed, life: timedelta) -> None:
        await self._database.all(
            """WITH expired AS (DELETE FROM sessions WHERE expires_at < now())
               INSERT INTO sessions (hash, csrf_hash, scope, key_hash, key_fingerprint, expires_at)
               VALUES (:hash, :csrf_hash, :scope, :key_hash, :key_fingerprint, now() + CAST(:life AS interval))""",
            hash=hash_token(token),
            csrf_hash=csrf_hash,
            life=life,
            **vars(signed),
        )

    async def use_link(self, token: str) -> Scope | None:
        row = await self._database.first(
            "DELETE FROM sessions WHERE hash = :hash AND csrf_hash IS NULL AND expires_at > now() RETURNING scope",
            hash=hash_token(token),
        )
        return Scope(row.scope) if row else None

    async def find(self, token: str, csrf_token: str, fingerprints: list[str]) -> tuple[Scope, bool] | None:
        """Its scope, and whether that is its CSRF token."""
        row = await self._database.first(
            f"""SELECT sessions.scope, csrf_hash = :csrf_hash AS proven
               FROM sessions LEFT JOIN api_keys ON api_keys.hash = key_hash
               WHERE sessions.hash = :hash AND csrf_hash IS NOT NULL AND expires_at > now() AND {NOT_REVOKED}
                   AND (key_fingerprint IS NULL OR key_fingerprint = ANY (CAST(:fingerprints AS text[])))""",
            hash=hash_token(token),
            csrf_hash=hash_token(csrf_token),
            fingerprints=fingerprints,
        )
        return (Scope(row.scope), row.proven) if row else None

    async def close(self, token: str) -> None:
        await self._database.all("DELETE FROM sessions WHERE hash = :hash", hash=hash_token(token))
