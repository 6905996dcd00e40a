"""Bounds the life of a Compose task's containers while no worker is there.

Nothing can be added to a service: its image may have no shell, and it must not notice. So a container of its own keeps
the time (`scripts/watchdog.py`). It runs the proxy_image, never a task's, because it may signal the host's processes.
"""

import json
from collections.abc import Iterable, Mapping
from uuid import uuid4

from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.sandbox.docker import calls
from trialyard.sandbox.docker.client import EngineClient, EngineError, ignoring
from trialyard.sandbox.docker.images import DockerImages
from trialyard.sandbox.exec.housekeeping import Captured
from trialyard.sandbox.protocol import ROOT, ImageSpec, SandboxSpec
from trialyard.sandbox.script_texts import script_text
from trialyard.settings import Settings


class Watchdog:
    """The container that ends one sandbox's services at the end of its lifetime."""

    def __init__(self, client: EngineClient, images: DockerImages, settings: Settings, spec: SandboxSpec) -> None:
        self._client = client
        self._images = images
        self._settings = settings
        self._spec = spec

    async def start(self, container_ids: Iterable[str], labels: Mapping[str, str]) -> None:
        """Call it once those containers exist, and before any of them starts."""
        client, name = self._client, f"{self._spec.handle}-watchdog"
        try:
            wanted = ImageSpec(self._settings.proxy_image, "", uuid4(), client.budget / 2)
            image = await self._images.get(wanted, Captured().write, lambda **_: None)
            config = _config(image.id, [str(self._spec.lifetime), *container_ids], labels)
            with ignoring(409):
                await client.json(
                    "create the watchdog", "containers/create", {"name": name}, "POST", json.dumps(config)
                )
            await self._spec.confirm_lease()
            await calls.start(client, name)
        except (TaskError, EngineError) as error:
            if isinstance(error, EngineError) and error.status is None:
                raise
            needs = "the proxy_image, and a container in the host's process namespace"
            raise InfrastructureError(f"the services' watchdog cannot start. It needs {needs}: {error}") from None


def _config(image: str, args: list[str], labels: Mapping[str, str]) -> dict[str, object]:
    return {
        "Image": image,
        "Entrypoint": ["python3", "-ISc", script_text("watchdog", "py"), *args],
        "User": ROOT,
        "Healthcheck": {"Test": ["NONE"]},
        "Labels": dict(labels),
        "NetworkDisabled": True,
        "HostConfig": {
            "NetworkMode": "none",
            "PidMode": "host",
            "UsernsMode": "host",
            # The engine's default may be one with a kernel of its own.
            "Runtime": "runc",
            "CapDrop": ["ALL"],
            "CapAdd": ["KILL"],
            # Under the default profile it could not signal a privileged service.
            "SecurityOpt": ["no-new-privileges", "apparmor=unconfined"],
            "RestartPolicy": {"Name": "on-failure"},
        },
    }
