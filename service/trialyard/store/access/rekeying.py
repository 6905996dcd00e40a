"""Moves what is encrypted to the current secret key, and finds what still needs another."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trialyard.domain.errors import SetupError
from trialyard.domain.values import plural
from trialyard.store.access.vault import KEY_ID_LENGTH, Key, Vault
from trialyard.store.postgres import notifier, schema
from trialyard.store.postgres.database import LONG, Database, Session


@dataclass(frozen=True)
class _Sealed:
    table: str
    row: str
    column: str

    @property
    def key_id(self) -> str:
        return f"encode(substr({self.column}, 1, {KEY_ID_LENGTH}), 'escape')"


_SEALED = (
    _Sealed("secrets", "name", "value"),
    _Sealed("destinations", "id", "access"),
    _Sealed("jobs", "id", "secrets"),
    _Sealed("jobs", "id", "request_secrets"),
)
_BATCH = 200


@dataclass(frozen=True)
class KeyUse:
    """Each by the key's id."""

    values: Counter[str]
    attempts: Counter[str]
    """That run, with a token that was derived from it."""
    workers: Counter[str]
    """That have it as their current key."""


async def key_use(database: Database) -> KeyUse:
    attempts = """SELECT token_key_id FROM attempts JOIN jobs ON jobs.id = job_id
                  WHERE attempts.finished_at IS NULL AND secrets IS NOT NULL"""
    workers = "SELECT secret_key_ids[1] FROM workers WHERE lost_at >= now()"
    async with database.session(LONG) as session:
        return KeyUse(await _values(session), await _count(session, attempts), await _count(session, workers))


async def unreadable(session: Session, keys: Sequence[Key]) -> list[str]:
    """Says what needs each key that is not among these."""
    values = await _values(session)
    lacking = sorted(values.keys() - {key.id for key in keys})
    return [f"the secret key {key_id}, for {plural(values[key_id], 'value')}" for key_id in lacking]


async def _values(session: Session) -> Counter[str]:
    """A backup asks this of older schemas too, which may lack a column."""
    columns = await schema.columns_by_table(session)
    sealed = [each for each in _SEALED if each.column in columns.get(each.table, ())]
    return await _count(session, " UNION ALL ".join(f"SELECT {each.key_id} FROM {each.table}" for each in sealed))


async def _count(session: Session, key_ids: str) -> Counter[str]:
    rows = await session.all(f"SELECT id, count(*) AS n FROM ({key_ids}) AS uses (id) GROUP BY id")
    return Counter({row.id: row.n for row in rows if row.id})


async def ask_workers_to_report(database: Database) -> None:
    async with database.session() as session:
        await session.notify(notifier.CANCEL)


async def workers_lacking(database: Database, vault: Vault) -> list[str]:
    """Those that can read something now, and could not once it is under the current key."""
    current, *others = vault.key_ids
    rows = await database.all(
        """SELECT name FROM workers
           WHERE lost_at >= now() AND secret_key_ids && CAST(:others AS text[]) AND :current <> ALL (secret_key_ids)
           ORDER BY name""",
        current=current,
        others=others,
    )
    return [row.name for row in rows]


async def reencrypt(database: Database, vault: Vault) -> int:
    """How many values it changed. A row at a time, so it can be cut short, and keeps no worker waiting."""
    changed, others = 0, vault.key_ids[1:]
    for sealed in _SEALED:
        table, key, column = sealed.table, sealed.row, sealed.column
        after: Any = None
        while True:
            async with database.session(LONG) as session:
                rows = await session.all(
                    f"""SELECT {key} AS key, {column} AS old FROM {table}
                        WHERE {sealed.key_id} = ANY (CAST(:others AS text[])) {f"AND {key} > :after" if after else ""}
                        ORDER BY {key} LIMIT {_BATCH}""",
                    others=others,
                    after=after,
                )
            if not rows:
                break
            for row in rows:
                try:
                    new = vault.encrypt(vault.decrypt(row.old))
                except SetupError as error:
                    raise SetupError(f"{row.key} in {table}: {error}. Replace or delete it, and try again.") from None
                # One that has been changed meanwhile must not get its old content back.
                update = f"UPDATE {table} SET {column} = :new WHERE {key} = :key AND {column} = :old RETURNING true"
                changed += len(await database.all(update, new=new, key=row.key, old=row.old))
            after = rows[-1].key
    return changed
