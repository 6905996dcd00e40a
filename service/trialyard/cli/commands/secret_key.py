"""`trialyard secret-key`."""

import fcntl
import os
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import typer

from trialyard.cli.process import with_settings
from trialyard.cli.terminal import eprint, print_table
from trialyard.domain.errors import ConflictError, SetupError
from trialyard.domain.values import plural
from trialyard.settings import Settings
from trialyard.store.access import rekeying
from trialyard.store.access.vault import Key, Vault, key_file, new_key
from trialyard.store.home import RETIRED_KEYS_FILE, write_private
from trialyard.store.store import Store, open_store, require_installation

app = typer.Typer()

_REPORT_SECONDS = 3
_POLL_SECONDS = 0.1


@app.command()
@with_settings
async def status(settings: Settings) -> None:
    """List the secret keys by id, with what still needs each."""
    require_installation(settings)
    async with open_store(settings) as store:
        ids, use = store.vault.key_ids, await rekeying.key_use(store.database)
    states = dict.fromkeys(ids, "other") | {ids[0]: "current"}
    rows = [
        (key, states.get(key, "missing"), use.values[key], use.attempts[key], use.workers[key])
        for key in dict.fromkeys([*ids, *use.values, *use.attempts, *use.workers])
    ]
    counted = ("Values", "Attempts", "Workers")
    print_table(("Key", "State", *counted), rows, numbers=counted)


@app.command()
@with_settings
async def rotate(settings: Settings) -> None:
    """Put a new key in the home's secret.key, and encrypt everything with it."""
    if settings.secret_key:
        raise SetupError(
            "The key is in the secret_key setting, which only you can change. Put a new key there and the old one in "
            "other_secret_keys, for every process, and run `trialyard secret-key reencrypt`."
        )
    async with _locked_store(settings) as store:
        assert store.vault.path
        _write_keys(store.vault.path, [key := new_key(), *store.vault.own_keys])
        eprint(f"The current key is now {key.id}. {store.vault.path} keeps the old one too.")
        await _reencrypt(store)


@app.command()
@with_settings
async def reencrypt(settings: Settings) -> None:
    """Encrypt everything with the current key."""
    async with _locked_store(settings) as store:
        await _reencrypt(store)


async def _reencrypt(store: Store) -> None:
    await rekeying.ask_workers_to_report(store.database)
    deadline = anyio.current_time() + _REPORT_SECONDS
    while lacking := await rekeying.workers_lacking(store.database, store.vault):
        if anyio.current_time() > deadline:
            raise ConflictError(
                f"Nothing was encrypted again, because these workers lack the current key: {', '.join(lacking)}. "
                "Give it to them, and run `trialyard secret-key reencrypt`."
            )
        await anyio.sleep(_POLL_SECONDS)
    changed = await rekeying.reencrypt(store.database, store.vault)
    eprint(f"Encrypted {plural(changed, 'value')} again, under the key {store.vault.key_ids[0]}")
    _require_readable((await rekeying.key_use(store.database)).values, store.vault)
    eprint("`trialyard secret-key retire` ends the rotation")


def _require_readable(values: Counter[str], vault: Vault) -> None:
    if missing := sorted(values.keys() - vault.key_ids):
        raise SetupError(
            f"No key of this process can read {plural(sum(values[key] for key in missing), 'value')}. "
            f"Add the key {' and the key '.join(missing)} to other_secret_keys."
        )


@app.command()
@with_settings
async def retire(settings: Settings) -> None:
    """Check that nothing needs an older key, and remove those from the home's secret.key."""
    async with _locked_store(settings) as store:
        vault, use = store.vault, await rekeying.key_use(store.database)
        reasons = (
            (use.workers, "worker", "the current key of {}; give them the new secret_key"),
            (use.values, "value", "needed to read {}; run `trialyard secret-key reencrypt`"),
            (use.attempts, "running attempt", "needed to adopt {}; try again later"),
        )
        for counts, noun, why in reasons:
            # A key that has been lost for good must not keep the others from being retired.
            needed = counts.keys() & vault.key_ids if counts is use.values else counts.keys()
            if key := min(needed - {vault.key_ids[0]}, default=None):
                raise ConflictError(f"The key {key} is still {why.format(plural(counts[key], noun))}")
        if vault.path and len(vault.own_keys) > 1:
            # This database has no use for them, but it may not be the only one that the home has served.
            _write_keys(retired := settings.home / RETIRED_KEYS_FILE, vault.own_keys[1:], append=True)
            _write_keys(vault.path, vault.own_keys[:1])
            eprint(f"Older keys have moved to {retired}, which nothing reads. Delete it once all is well.")
        _require_readable(use.values, vault)
        left = "; you can empty other_secret_keys" if settings.other_secret_keys else ""
        eprint(f"Only the key {vault.key_ids[0]} is in use{left}")


def _write_keys(path: Path, keys: Sequence[Key], *, append: bool = False) -> None:
    """Write a key file. A symbolic link is followed, since other processes may read its target."""
    try:
        earlier = path.read_bytes() if append and path.exists() else b""
        write_private(path.resolve(), earlier + key_file(keys).encode(), replace=True)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}") from None


@asynccontextmanager
async def _locked_store(settings: Settings) -> AsyncIterator[Store]:
    """Open the store under a lock, because two commands that rewrote the key file at once could drop a key."""
    require_installation(settings)
    async with open_store(settings) as store:
        descriptor = os.open(settings.home, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise ConflictError("Another `trialyard secret-key` command is running on this home") from None
            yield store
        finally:
            os.close(descriptor)
