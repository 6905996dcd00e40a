"""Debian's PgBouncer, with the settings that it ships, in front of a test's database."""

import os
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

from tests.support.tools import tool
from tests.support.waiting import until


@contextmanager
def pgbouncer(database_url, **settings):
    """Yields the URL of the same database through it. It listens on a Unix socket only."""
    root, url = tool("pgbouncer"), urlsplit(database_url)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        places = {"logfile": "", "pidfile": "", "listen_addr": "", "unix_socket_dir": name, "auth_file": "users"}
        lines = [
            f"%include {root}/etc/pgbouncer/pgbouncer.ini",
            *(f"{key} = {value}" for key, value in (places | settings).items()),
            "[databases]",
            f"* = host={parse_qs(url.query)['host'][0]}",
        ]
        (folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
        (folder / "users").write_text(f'"{url.username}" "password"\n')
        # It refuses to run as root, but only root can reach a Postgres that root started.
        as_another = [] if os.geteuid() else ["unshare", "--map-user=65534"]
        env = {"PATH": os.environ["PATH"], "LD_LIBRARY_PATH": ":".join(map(str, root.glob("usr/lib/*-linux-*")))}
        with subprocess.Popen([*as_another, root / "usr/sbin/pgbouncer", "pgbouncer.ini"], cwd=name, env=env) as server:
            try:
                until((folder / ".s.PGSQL.6432").exists, "PgBouncer to listen")
                yield f"postgresql://{url.username}:password@{url.path}?host={name}&port=6432"
            finally:
                server.kill()
