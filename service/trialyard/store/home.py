"""Private files in the home folder."""

import os
import tempfile
from pathlib import Path

from trialyard.domain.errors import SetupError

KEY_FILE = "secret.key"
RETIRED_KEYS_FILE = "retired.keys"
FIRST_KEY_FILE = "api-key"
# Outside the embedded cluster's folder, which is deleted after a move.
MOVED_FILE = "moved"


def make_home(home: Path) -> None:
    try:
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise SetupError(f"Cannot create the home folder {home}: {error.strerror}") from None


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_private(path: Path, content: str | bytes, *, replace: bool) -> None:
    """The file appears whole or not at all. Without `replace`, the first of several writers wins."""
    make_home(path.parent)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(descriptor)
        (os.replace if replace else os.link)(draft, path)
        sync(path.parent)
    except FileExistsError:
        return
    finally:
        Path(draft).unlink(missing_ok=True)
