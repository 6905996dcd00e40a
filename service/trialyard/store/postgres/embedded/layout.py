"""Where the embedded cluster keeps its files, and how it is set up, whichever way it is run."""

import errno
import hashlib
import os
import socket
import stat
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

from trialyard.domain.errors import SetupError

USER = "trialyard"
# Whoever can open the socket is trusted, and the socket's folder is private.
INITDB_OPTIONS = (f"--username={USER}", "--auth-local=trust", "--auth-host=reject", "--encoding=UTF8", "--locale=C")
SERVER_SETTINGS = ("listen_addresses=", "port=5432", "max_connections=200")
START_SECONDS = 120
STOP_SECONDS = 60

# The limit on a socket's path is 104 bytes on macOS, and the socket's own name needs some.
_MAX_SOCKET_FOLDER = 80


@dataclass(frozen=True)
class ClusterLayout:
    """The paths of one embedded cluster."""

    root: Path

    @property
    def data(self) -> Path:
        return self.root / "data"

    @property
    def draft(self) -> Path:
        """Renamed to `data` when initdb has finished, so an interrupted first start leaves no half."""
        return self.root / "data.new"

    @property
    def log(self) -> Path:
        return self.root / "server.log"

    @property
    def key(self) -> str:
        return hashlib.sha256(os.fsencode(self.root)).hexdigest()[:16]

    @property
    def major_version(self) -> str | None:
        try:
            return (self.data / "PG_VERSION").read_text().strip()
        except FileNotFoundError:
            return None

    @cached_property
    def sockets(self) -> Path:
        folder = self.root / "run"
        plain = str(folder).isascii() and not set(str(folder)) & set(",:\"'\\$` ")
        if not plain or len(str(folder)) > _MAX_SOCKET_FOLDER:
            # Not TMPDIR: every command on this home must arrive at the same place.
            folder = Path(f"/tmp/trialyard-{os.getuid()}-{self.key}")
        folder.mkdir(mode=0o700, exist_ok=True)
        found = folder.lstat()
        owners = (os.getuid(), self.root.stat().st_uid)
        if not stat.S_ISDIR(found.st_mode) or found.st_uid not in owners or found.st_mode & 0o077:
            raise SetupError(f"{folder} must be a folder that only you can open; remove it and try again")
        return folder

    def is_listening(self) -> bool:
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            # EAGAIN: it listens, and is too busy to accept.
            return probe.connect_ex(str(self.sockets / ".s.PGSQL.5432")) in (0, errno.EAGAIN)

    def give_to(self, uid: int, gid: int) -> None:
        """Root cannot run Postgres, so the cluster belongs to whichever account does."""
        for top in (self.sockets, self.root):
            if top.stat().st_uid != uid:
                for path in (*top.rglob("*"), top):
                    os.chown(path, uid, gid, follow_symlinks=False)


class Server(Protocol):
    """A way to run the embedded cluster."""

    async def start(self) -> None:
        """Create the cluster if there is none. It need not take connections yet."""

    async def stop(self) -> None:
        """Stop the cluster if it is running."""
