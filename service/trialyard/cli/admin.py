"""Commands that work on the database itself, and so need no key."""

import re
from uuid import UUID

from trialyard.cli.terminal import print_table, tell
from trialyard.domain.errors import InvalidError
from trialyard.domain.resources import ApiKey, Page, Scope
from trialyard.domain.values import now
from trialyard.settings import Settings
from trialyard.shipped import known_revisions
from trialyard.store.home import FIRST_KEY_FILE, write_private
from trialyard.store.postgres import schema
from trialyard.store.store import Store, open_database, open_store

_MAX_NAME = 200


async def migrate(settings: Settings, patience: float) -> None:
    async with open_database(settings) as database:
        before = await schema.migrate(database, patience)
    latest = known_revisions()[-1]
    if before and before > latest:
        print(f"The database has the newer schema {before}, which this Trialyard ({latest}) can use")
    else:
        print(f"The database {'is already at' if before == latest else 'is now at'} schema {latest}")


async def create_key(settings: Settings, name: str, scope: str) -> None:
    if not name.isprintable() or not 0 < len(name) <= _MAX_NAME:
        raise InvalidError(f"A key's name must be 1 to {_MAX_NAME} printable characters")
    async with open_store(settings) as store:
        key, token = await store.keys.create(name, Scope(scope))
    tell(f"Key {key.id} has the scope {key.scope}. It is shown only this once:")
    print(token)


async def sign_in_link(store: Store, url: str, scope: Scope) -> str:
    """The token is in the fragment, which no log, proxy or link preview gets."""
    url = re.sub(r"//(0\.0\.0\.0|\[::\]):", "//localhost:", url if "://" in url else f"http://{url}")
    return f"{url.rstrip('/')}/#/sign-in/{await store.sessions.make_link(scope)}"


async def print_link(settings: Settings, scope: str) -> None:
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    async with open_store(settings) as store:
        print(
            await sign_in_link(
                store, settings.public_url or settings.url or f"http://{host}:{settings.port}", Scope(scope)
            )
        )


async def list_keys(settings: Settings, *, as_json: bool) -> None:
    async with open_store(settings) as store:
        keys = await store.keys.all()
    if as_json:
        print(Page[ApiKey](items=keys, next=None).model_dump_json(indent=2))
        return
    rows = [(k.id, k.name, k.scope, f"{k.created_at:%Y-%m-%d}", _state(k)) for k in keys]
    print_table(("Key", "Name", "Scope", "Created", "State"), rows)


def _state(key: ApiKey) -> str:
    if key.revoked_at is None:
        return "active"
    return "revoked" if key.revoked_at <= now() else f"active until {key.revoked_at.astimezone():%Y-%m-%d %H:%M}"


async def rotate_key(settings: Settings, key_id: UUID, overlap_sec: int) -> None:
    kept = settings.home / FIRST_KEY_FILE
    async with open_store(settings) as store:
        is_kept = kept.is_file() and await store.keys.id_of(kept.read_text().strip()) == key_id
        old, new, token = await store.keys.rotate(key_id, overlap_sec)
    tell(f"Key {old.id} ({old.name}) is {_state(old)}. Key {new.id} replaces it, and is shown only this once:")
    print(token, flush=True)
    if is_kept:
        write_private(kept, token + "\n", replace=True)


async def revoke_key(settings: Settings, key_id: UUID) -> None:
    async with open_store(settings) as store:
        key = await store.keys.revoke(key_id)
    tell(f"Key {key.id} ({key.name}) is revoked")
