"""Named secrets, and how all secrets are encrypted. The keys are never in the database."""

import base64
import hmac
import json
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from uuid import UUID

from cryptography.fernet import Fernet, InvalidToken
from sqlalchemy import delete, func, select
from sqlalchemy.dialects.postgresql import insert

from trialyard.domain.errors import NotFoundError, SetupError
from trialyard.domain.resources import Page, Secret
from trialyard.domain.text import decode_loosely
from trialyard.settings import Settings
from trialyard.store.home import KEY_FILE, write_private
from trialyard.store.postgres.database import Database, page
from trialyard.store.postgres.sql import among, upsert
from trialyard.store.tables import SecretRow

_MIN_KEY_LENGTH = 32
# What is encrypted starts with its key's id, so that SQL can tell which key it needs.
KEY_ID_LENGTH = 16
_SHOWN = (SecretRow.name, SecretRow.exposable, SecretRow.updated_at)


class Key:
    """A secret key, from which an id, an encryption key and signing keys are derived."""

    def __init__(self, text: str, origin: str) -> None:
        # So that it is the same key in a variable, in a mounted file and on a line of its own.
        self.text = "".join(text.split())
        if len(self.text) < _MIN_KEY_LENGTH:
            raise SetupError(f"{origin} must have at least {_MIN_KEY_LENGTH} random characters")
        self.id = self._derive("id").hex()[:KEY_ID_LENGTH]

    @cached_property
    def fernet(self) -> Fernet:
        return Fernet(base64.urlsafe_b64encode(self._derive("encryption")))

    def mac(self, purpose: str, message: bytes) -> str:
        return hmac.new(self._derive(purpose), message, "sha256").hexdigest()

    def _derive(self, purpose: str) -> bytes:
        return hmac.digest(self.text.encode(errors="surrogateescape"), purpose.encode(), "sha256")


def new_key() -> Key:
    return Key(secrets.token_urlsafe(32), "A new key")


def read_keys(content: bytes, origin: str) -> list[Key]:
    """Parse a key file, which has a key on each line and the current one first."""
    return [Key(line, f"Each key in {origin}") for line in decode_loosely(content).split() or [""]]


def key_file(keys: Sequence[Key]) -> str:
    return "".join(f"{key.text}\n" for key in keys)


class Vault:
    """Encrypts and signs with the current secret key, and decrypts and verifies with any known one."""

    def __init__(self, settings: Settings) -> None:
        self.path = None if settings.secret_key else settings.home / KEY_FILE
        self._own = [Key(settings.secret_key.get_secret_value(), "secret_key")] if settings.secret_key else []
        self._others = [Key(key.get_secret_value(), "Each of other_secret_keys") for key in settings.other_secret_keys]
        self._read_at: tuple[int, ...] | None = None

    @property
    def keys(self) -> list[Key]:
        """All known keys, the current one first."""
        return list({key.id: key for key in (*self.own_keys, *self._others)}.values())

    @property
    def existing_keys(self) -> list[Key]:
        """Like `keys`, but it creates no key in a home that has none."""
        return self._others if self.path and not (self._own or self.path.exists()) else self.keys

    @property
    def own_keys(self) -> list[Key]:
        """The keys other than `other_secret_keys`. A changed file is read again, so a rotation needs no restart."""
        if self.path:
            try:
                if not self._own and not self.path.exists():
                    write_private(self.path, key_file([new_key()]), replace=False)
                found = self.path.stat()
                if (stamp := (found.st_ino, found.st_mtime_ns, found.st_size)) != self._read_at:
                    self._own, self._read_at = read_keys(self.path.read_bytes(), str(self.path)), stamp
            except (OSError, SetupError) as error:
                # A running process keeps the keys that it has.
                if not self._own:
                    raise SetupError(f"Cannot read the secret key: {error}") from None
        return self._own

    @property
    def key_ids(self) -> list[str]:
        """The ids of `keys`, by which a worker leaves alone the jobs whose secrets it could not read."""
        return [key.id for key in self.keys]

    def encrypt(self, values: Mapping[str, str]) -> bytes | None:
        if not values:
            return None
        key = self.keys[0]
        return key.id.encode() + key.fernet.encrypt(json.dumps(values).encode())

    def decrypt(self, sealed: bytes | None) -> dict[str, str]:
        if not sealed:
            return {}
        key_id = sealed[:KEY_ID_LENGTH].decode(errors="replace")
        if (key := self._find(key_id)) is None:
            raise SetupError(f"cannot decrypt secrets: they need the secret_key {key_id}, which this process lacks")
        try:
            return dict(json.loads(key.fernet.decrypt(sealed[KEY_ID_LENGTH:])))
        except InvalidToken:
            raise SetupError("cannot decrypt secrets: they are damaged") from None

    def fingerprints(self, values: Mapping[str, str]) -> list[str]:
        """Return a keyed hash of the values for each key. It tells secrets apart, and cannot be guessed against."""
        return [key.mac("fingerprint", json.dumps(values, sort_keys=True).encode()) for key in self.keys]

    def token(self, attempt_id: UUID, key_id: str) -> str:
        """Derive the token that an attempt's agent has in place of an API key. Every worker derives the same."""
        return "sk-trialyard-" + (self._find(key_id) or self.keys[0]).mac("token", attempt_id.bytes)[:40]

    def sign(self, link: str) -> str:
        """Sign a URL that is used without an API key."""
        return self._signatures(link)[0]

    def has_signed(self, link: str, signature: str) -> bool:
        given = signature.encode(errors="replace")
        return any(hmac.compare_digest(given, each.encode()) for each in self._signatures(link))

    def _signatures(self, link: str) -> list[str]:
        return [key.mac("link", link.encode(errors="replace")) for key in self.keys]

    def _find(self, key_id: str) -> Key | None:
        return next((key for key in self.keys if key.id == key_id), None)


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
