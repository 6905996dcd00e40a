"""Runs the embedded cluster from the machine's own PostgreSQL programs."""

import os
import pwd
import re
import shlex
import shutil
from contextlib import suppress
from glob import glob
from pathlib import Path

from trialyard.domain.errors import SetupError
from trialyard.store.postgres.embedded.layout import INITDB_OPTIONS, SERVER_SETTINGS, START_SECONDS, ClusterLayout
from trialyard.system import host

OLDEST_VERSION = 13
_USUAL_PLACES = (
    "/usr/lib/postgresql/*/bin",
    "/usr/pgsql-*/bin",
    "/usr/libexec/postgresql*",
    "/opt/homebrew/opt/postgresql*/bin",
    "/usr/local/opt/postgresql*/bin",
    "/Applications/Postgres.app/Contents/Versions/*/bin",
)
_PROBE_SECONDS = 20
# In this namespace Postgres sees an ordinary user, while root's files, its home too, stay open to it.
_UNSHARE = ("--user", "--map-user=65534", "--map-group=65534")
_ENV = {"PATH": "/usr/bin:/bin", "LC_ALL": "C"}


async def find_programs(given: Path | None, major_version: str | None) -> Path | None:
    """Find the programs of the version that wrote the data or, for a new cluster, of the newest version."""
    usual = [folder for pattern in _USUAL_PLACES for folder in glob(pattern)]  # noqa: PTH207
    found: dict[int, Path] = {}
    for folder in [given] if given else map(Path, [*os.get_exec_path(), *usual]):
        if all(os.access(folder / name, os.X_OK) for name in ("postgres", "initdb", "pg_ctl")):
            answer = await host.run([folder.absolute() / "pg_ctl", "--version"], budget=_PROBE_SECONDS, env=_ENV)
            if (version := re.search(r"\) (\d+)", answer.stdout)) and int(version[1]) >= OLDEST_VERSION:
                found.setdefault(int(version[1]), folder.absolute())
    return found.get(int(major_version) if major_version else max(found, default=0))


class ProgramServer:
    """Starts and stops the cluster with `initdb` and `pg_ctl`."""

    def __init__(self, layout: ClusterLayout, programs: Path) -> None:
        self._layout = layout
        self._programs = programs
        self._prefix: list[str] = []
        self._user: tuple[int, int] | None = None

    async def can_run(self) -> bool:
        """Return whether Postgres can run here. It refuses root, so under root this picks another user."""
        if os.getuid() != 0:
            return True
        unshare = shutil.which("unshare")
        if unshare and (await host.run([unshare, *_UNSHARE, "true"], budget=_PROBE_SECONDS, env=_ENV)).ok:
            self._prefix = [unshare, *_UNSHARE]
            self._layout.give_to(0, 0)
            return True
        nobody = pwd.getpwnam("nobody")
        self._user = nobody.pw_uid, nobody.pw_gid
        home, *above = self._layout.root.parents
        if not all(folder.stat().st_mode & 0o001 for folder in above):
            return False
        # Everything private in the home has its own mode; others can pass through but not list it.
        home.chmod(home.stat().st_mode | 0o001)
        self._layout.give_to(*self._user)
        return True

    async def start(self) -> None:
        layout = self._layout
        if layout.major_version is None:
            shutil.rmtree(layout.draft, ignore_errors=True)
            await self._run("initdb", "--pgdata", layout.draft.name, *INITDB_OPTIONS)
            layout.draft.rename(layout.data)
        settings = (*SERVER_SETTINGS, f"unix_socket_directories={layout.sockets}")
        options = shlex.join(part for setting in settings for part in ("-c", setting))
        layout.log.unlink(missing_ok=True)
        await self._run("pg_ctl", "start", "-D", layout.data.name, "-l", layout.log.name, "-o", options)

    async def stop(self) -> None:
        if self._is_running():
            await self._run("pg_ctl", "stop", "-D", self._layout.data.name, "--mode=fast")

    def _is_running(self) -> bool:
        """After a power cut the pid on file may be another program's, which pg_ctl would signal."""
        pid_file = self._layout.data / "postmaster.pid"
        if not pid_file.exists():
            return False
        if not Path("/proc/self").exists():
            return self._layout.is_listening()
        with suppress(OSError, ValueError):
            pid = int(pid_file.read_text().partition("\n")[0])
            name = Path(f"/proc/{pid}/comm").read_text().strip()
            # Root in a container may not look into another user's process; its name must then do.
            with suppress(PermissionError):
                if not Path(f"/proc/{pid}/cwd").samefile(self._layout.data):
                    name = ""
            if name == "postgres" and (self._user or os.access(f"/proc/{pid}/cwd", os.R_OK)):
                return True
        for stale in (pid_file, self._layout.sockets / ".s.PGSQL.5432.lock"):
            stale.unlink(missing_ok=True)
        return False

    async def _run(self, program: str, *args: str) -> None:
        """Paths are relative, because pg_ctl pastes them into a shell command."""
        command = [*self._prefix, str(self._programs / program), *args]
        env = _ENV | {"PGCTLTIMEOUT": str(START_SECONDS)}
        result = await host.run(command, budget=START_SECONDS + 10, env=env, user=self._user, cwd=self._layout.root)
        if not result.ok:
            log = self._layout.log.read_text(errors="replace")[-2000:] if self._layout.log.exists() else ""
            raise SetupError(f"The embedded Postgres failed in {program}: {result.error_text}\n{log}".strip())
