"""Runs the embedded cluster from the official image, on a machine with no PostgreSQL programs.

The data and the socket stay in the home folder, so the engine must be on this machine.
"""

import os
import shlex
import shutil
from collections.abc import Mapping
from typing import Any

import anyio

from trialyard.domain.errors import SetupError
from trialyard.domain.faults import FaultError
from trialyard.sandbox.api_errors import ignoring
from trialyard.sandbox.docker.backend import connect
from trialyard.sandbox.docker.calls import remove_container
from trialyard.sandbox.docker.client import EngineClient
from trialyard.sandbox.docker.images import pull
from trialyard.settings import Settings
from trialyard.store.postgres.embedded.layout import INITDB_OPTIONS, SERVER_SETTINGS, STOP_SECONDS, ClusterLayout

_LABEL = "trialyard.postgres"
_UNPRIVILEGED = (65534, 65534)
# The image's own entrypoint would start a second server on the socket while it sets up.
_BOOT = f"""cd /cluster && exec >server.log 2>&1
if [ ! -e data ]; then initdb --pgdata data.new {shlex.join(INITDB_OPTIONS)} && mv data.new data || exit; fi
exec postgres -D data "$@"
"""


class ImageServer:
    """Starts and stops the cluster as a Docker container."""

    def __init__(self, layout: ClusterLayout, settings: Settings) -> None:
        self._layout = layout
        self._settings = settings
        self._name = f"trialyard-postgres-{layout.key}"
        given, version = settings.postgres_image, layout.major_version
        self._image = given or f"postgres:{version or 17}"

    async def start(self) -> None:
        try:
            async with connect(self._settings) as client:
                if not client.address.url.startswith("unix://"):
                    raise SetupError(_advice("the Docker engine is not on this machine"))
                await self._fetch_image(client)
                await remove_container(client, self._name)
                async with client.call("start Postgres") as docker:
                    container = await docker.containers.create(
                        self._config(await docker.system.info()), name=self._name
                    )
                    await container.start()
        except FaultError as error:
            raise SetupError(_advice(str(error))) from None

    async def stop(self) -> None:
        try:
            async with connect(self._settings) as client:
                with ignoring(404):
                    async with client.call("stop Postgres") as docker:
                        await docker.containers.container(self._name).stop(t=STOP_SECONDS)
                await remove_container(client, self._name)
        except FaultError as error:
            raise SetupError(f"Could not stop the embedded Postgres: {error}") from None

    async def _fetch_image(self, client: EngineClient) -> None:
        with ignoring(404):
            async with client.call("inspect an image") as docker:
                await docker.images.inspect(self._image)
            return
        with anyio.move_on_after(client.budget):
            await pull(client, self._image, lambda _: anyio.lowlevel.checkpoint())

    def _config(self, engine: Mapping[str, Any]) -> dict[str, Any]:
        layout = self._layout
        if engine.get("OperatingSystem") == "Docker Desktop" or "name=rootless" in (
            engine.get("SecurityOptions") or ()
        ):
            raise SetupError(_advice("Docker Desktop and rootless engines cannot share a socket with this user"))
        uid, gid = (os.getuid(), os.getgid()) if os.getuid() else _UNPRIVILEGED
        shutil.rmtree(layout.draft, ignore_errors=True)
        layout.log.unlink(missing_ok=True)
        # initdb needs its user to have a name.
        passwd = layout.root / "passwd"
        passwd.write_text(f"postgres:x:{uid}:{gid}::/cluster:/bin/sh\n")
        layout.give_to(uid, gid)
        settings = (*SERVER_SETTINGS, "unix_socket_directories=/sockets")
        mounts = {layout.root: "/cluster", layout.sockets: "/sockets", passwd: "/etc/passwd"}
        return {
            "Image": self._image,
            "User": f"{uid}:{gid}",
            "Entrypoint": ["sh", "-c", _BOOT, "boot"],
            "Cmd": [part for setting in settings for part in ("-c", setting)],
            "StopSignal": "SIGINT",
            "Labels": {_LABEL: layout.key},
            "HostConfig": {
                "NetworkMode": "none",
                "ShmSize": 256 * 1024 * 1024,
                "Mounts": [{"Type": "bind", "Source": str(path), "Target": at} for path, at in mounts.items()],
            },
        }


def _advice(why: str) -> str:
    return (
        f"No PostgreSQL programs can be used here, and Postgres cannot run in a container: {why}. "
        "Install PostgreSQL (apt install postgresql, brew install postgresql@17), or set TRIALYARD_DATABASE_URL."
    )
