"""The files of a home that a backup holds: keys, settings and agent profiles."""

import os
import re
import tomllib
from collections.abc import Callable, Sequence
from pathlib import Path

from trialyard.domain.errors import ConflictError, SetupError
from trialyard.domain.text import decode
from trialyard.formats.backup import HOME, BackupReader, is_safe
from trialyard.settings import MIB, SETTINGS_FILE, Settings, settings_file
from trialyard.store.access.vault import Key, Vault, key_file, read_keys
from trialyard.store.home import FIRST_KEY_FILE, KEY_FILE

_AGENTS = "agents/"
_MAX_BYTES = 16 * MIB
# These would lead a restored copy to the original. The backup itself has the keys and profiles that were in force.
_OF_THE_ORIGINAL = ("home", "database_url", "blob_url", "url", "secret_key", "other_secret_keys", "agents_dir")
# Only an installation that takes over is reached where the original was.
_NOT_OF_A_COPY = (*_OF_THE_ORIGINAL, "public_url")


def gather(settings: Settings, keys: Sequence[Key], warn: Callable[[str], None]) -> dict[str, bytes]:
    agents = settings.agents_dir or settings.home / _AGENTS
    paths = {SETTINGS_FILE: settings_file(), FIRST_KEY_FILE: settings.home / FIRST_KEY_FILE}
    paths |= {_AGENTS + path.name: path for path in sorted(agents.glob("*.toml"))}
    files = {KEY_FILE: key_file(keys).encode()} if keys else {}
    for name, path in paths.items():
        try:
            if not path.is_file():
                continue
            if is_safe(name) and path.stat().st_size <= _MAX_BYTES:
                files[name] = path.read_bytes()
            else:
                warn(f"{path} is left out, for its name or its size")
        except OSError as error:
            raise SetupError(f"Cannot read {path}: {error.strerror}") from None
    return files


def unpack(backup: BackupReader) -> dict[str, bytes]:
    files = {}
    for name, entry in backup.manifest.under(HOME).items():
        known = name in (KEY_FILE, FIRST_KEY_FILE, SETTINGS_FILE) or re.fullmatch(rf"{_AGENTS}[^/]+\.toml", name)
        if not known or entry.size > _MAX_BYTES:
            raise backup.refusal(f"{HOME}{name} is no file that a backup holds")
        files[name] = b"".join(backup.chunks(HOME + name))
    try:
        if KEY_FILE in files:
            read_keys(files[KEY_FILE], KEY_FILE)
    except SetupError:
        raise backup.refusal(f"it has no usable {KEY_FILE}") from None
    return files


def place(
    files: dict[str, bytes], settings: Settings, warn: Callable[[str], None], *, take_over: bool
) -> dict[Path, bytes]:
    """Return the files to write, by path. Raises if that would overwrite anything, or leave secrets unreadable."""
    files, home = dict(files), settings.home
    if KEY_FILE in files and (settings.secret_key or os.path.lexists(home / KEY_FILE)):
        held = Vault(settings).key_ids
        if lacking := [key.id for key in read_keys(files.pop(KEY_FILE), KEY_FILE) if key.id not in held]:
            where = "the secret_key setting" if settings.secret_key else home / KEY_FILE
            raise ConflictError(
                f"The backup needs the secret key {lacking[0]}, and {where} has another. Remove that, or put the "
                f"keys from the backup's {HOME}{KEY_FILE} in other_secret_keys."
            )
    if (given := files.pop(SETTINGS_FILE, None)) is not None:
        usable, target = _without(given, _OF_THE_ORIGINAL if take_over else _NOT_OF_A_COPY), settings_file()
        if usable is not None and target.resolve() == home / SETTINGS_FILE and not _differs(target, usable):
            files[SETTINGS_FILE] = usable
        elif not _has_all(target, given if usable is None else usable):
            files[f"{SETTINGS_FILE}.restored"] = given
            warn(f"the backup's settings are not in force; they go to {home / SETTINGS_FILE}.restored")
    agents = settings.agents_dir or home / _AGENTS
    placed = {
        agents / name.removeprefix(_AGENTS) if name.startswith(_AGENTS) else home / name: content
        for name, content in files.items()
    }
    for path, content in placed.items():
        if _differs(path, content):
            raise ConflictError(f"{path} exists, and a restore overwrites nothing")
    return {path: content for path, content in placed.items() if not path.exists()}


def _differs(path: Path, content: bytes) -> bool:
    return os.path.lexists(path) and not (path.is_file() and path.read_bytes() == content)


def _has_all(path: Path, settings: bytes) -> bool:
    try:
        return tomllib.loads(decode(settings)).items() <= tomllib.loads(decode(path.read_bytes())).items()
    except (OSError, ValueError):
        return False


def _without(content: bytes, names: Sequence[str]) -> bytes | None:
    """Replace these settings by comments that keep no value. None if the file's layout does not allow it."""
    try:
        text = decode(content)
        wanted = {name: value for name, value in tomllib.loads(text).items() if name not in names}
        edited = re.sub(rf"(?m)^[ \t]*({'|'.join(names)})[ \t]*=.*", r"# The original's \1 was not restored.", text)
        return edited.encode() if tomllib.loads(edited) == wanted else None
    except ValueError:
        return None
