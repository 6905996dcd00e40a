"""The webhooks and Gateway hosts that an admin has registered."""

from uuid import UUID

from trialyard.domain.destinations import Access, Destination, DestinationChange, NewDestination, address_of
from trialyard.domain.errors import ConflictError, NotFoundError
from trialyard.domain.resources import Page
from trialyard.store.access.vault import Vault
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import Database, Record, Session, page

_PLAIN = {"enabled", "benchmarks", "states", "spans", "push_versions"}
_COLUMNS = """id, name, kind, address, spans_address, access, benchmarks, states, spans, push_versions, enabled,
    disabled_reason, created_at, updated_at"""
_ENCRYPTED = {"url", "public_key", "secret_key", "spans_url"}


class Destinations:
    def __init__(self, database: Database, vault: Vault) -> None:
        self._database = database
        self._vault = vault

    async def add(self, new: NewDestination, secret: str) -> Destination:
        new.check(new.kind)
        row = await self._database.first(
            f"""INSERT INTO destinations
                   (name, kind, address, spans_address, access, benchmarks, states, spans, push_versions, enabled)
               VALUES (:name, :kind, :address, :spans_address, :access, :benchmarks, :states,
                       :spans AND :kind = 'gateway', :push_versions AND :kind = 'gateway', :enabled)
               ON CONFLICT (name) DO NOTHING RETURNING {_COLUMNS}""",
            **new.model_dump(include={"name", "kind", *_PLAIN}),
            **self._columns(Access(**new.model_dump(include=_ENCRYPTED), secret=secret)),
        )
        if row is None:
            raise ConflictError(f"There is a destination {new.name!r} already")
        return Destination(**dict(row))

    async def get(self, name: str) -> Destination:
        async with self._database.session() as session:
            return Destination(**dict(await find_destination(session, name)))

    async def page(self, after: str, limit: int) -> Page[Destination]:
        rows = await self._database.all(
            f"SELECT {_COLUMNS} FROM destinations WHERE name > :after ORDER BY name LIMIT :limit",
            after=after,
            limit=limit + 1,
        )
        return page([Destination(**dict(row)) for row in rows], [row.name for row in rows], limit)

    async def change(self, name: str, change: DestinationChange) -> Destination:
        """What waits is tried at once, since the change may be what it was waiting for."""
        async with self._database.transaction() as session:
            row = await find_destination(session, name, "FOR NO KEY UPDATE")
            change.check(row.kind)
            columns = dict(row) | change.model_dump(include=_PLAIN, exclude_unset=True)
            if hidden := change.model_dump(include=_ENCRYPTED, exclude_unset=True):
                columns |= self._columns(self._decrypt(row).model_copy(update=hidden))
            changed = await _update(session, columns)
            await session.all(
                "UPDATE outbox SET due_at = now() WHERE destination_id = :id AND outcome IS NULL AND holder IS NULL",
                id=row.id,
            )
            await session.notify(notifier.DELIVER)
            return changed

    async def rotate(self, name: str, secret: str, overlap_sec: float) -> Destination:
        async with self._database.transaction() as session:
            row = await find_destination(session, name, "FOR NO KEY UPDATE")
            if row.kind != "webhook":
                raise ConflictError("A Gateway host issues its own keys; change public_key and secret_key instead")
            access = self._decrypt(row).rotated(secret, overlap_sec)
            return await _update(session, dict(row) | self._columns(access))

    async def delete(self, name: str) -> None:
        """With its deliveries."""
        async with self._database.transaction() as session:
            row = await find_destination(session, name, "FOR UPDATE")
            await session.all("DELETE FROM destinations WHERE id = :id", id=row.id)

    async def reveal(self, destination_id: UUID) -> tuple[Destination, Access]:
        row = await self._database.first(f"SELECT {_COLUMNS} FROM destinations WHERE id = :id", id=destination_id)
        if row is None:
            raise NotFoundError("The destination has been deleted")
        return Destination(**dict(row)), self._decrypt(row)

    async def disable(self, destination: Destination, reason: str) -> None:
        """Unless it has been changed since, and is perhaps no longer the one that gave the reason."""
        await self._database.all(
            """UPDATE destinations SET enabled = false, disabled_reason = :reason, updated_at = now()
               WHERE id = :id AND updated_at = :updated_at""",
            id=destination.id,
            updated_at=destination.updated_at,
            reason=reason,
        )

    async def rest(self, destination_id: UUID, seconds: float) -> None:
        await self._database.all(
            "UPDATE destinations SET rests_until = now() + make_interval(secs => :seconds) WHERE id = :id",
            id=destination_id,
            seconds=seconds,
        )

    def _columns(self, access: Access) -> dict[str, object]:
        return {
            "access": self._vault.encrypt({"access": access.model_dump_json()}),
            "address": address_of(access.url),
            "spans_address": address_of(access.spans_url) if access.spans_url else None,
        }

    def _decrypt(self, row: Record) -> Access:
        return Access.model_validate_json(self._vault.decrypt(row.access)["access"])


async def find_destination(session: Session, name: str, lock: str = "") -> Record:
    row = await session.first(f"SELECT {_COLUMNS} FROM destinations WHERE name = :name {lock}", name=name)
    if row is None:
        raise NotFoundError(f"There is no destination {name!r}")
    return row


async def _update(session: Session, columns: dict[str, object]) -> Destination:
    row = await session.one(
        f"""UPDATE destinations SET address = :address, spans_address = :spans_address, access = :access,
               benchmarks = :benchmarks, states = :states, spans = :spans, push_versions = :push_versions,
               enabled = :enabled, disabled_reason = CASE WHEN NOT :enabled THEN disabled_reason END,
               rests_until = now(), updated_at = now()
           WHERE id = :id RETURNING {_COLUMNS}""",
        **columns,
    )
    return Destination(**dict(row))
