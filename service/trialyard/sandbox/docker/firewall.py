"""Keeps sandboxes from the engine's host and from the private network, with nftables rules for Trialyard's bridges.

A short-lived container in the host's network namespace writes the rules (`scripts/firewall.py`), so a worker needs
only the Engine API. The rules know a bridge by the start of its name, and so also cover those that are created later.
"""

import base64
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from enum import StrEnum
from ipaddress import IPv4Network
from uuid import UUID, uuid4

from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.domain.tasks.hosts import METADATA_RANGES, PRIVATE_RANGES
from trialyard.domain.values import Value, now
from trialyard.sandbox.destinations import HOST_GATEWAY, AllowedDestinations, Range
from trialyard.sandbox.docker import calls
from trialyard.sandbox.docker.client import EngineClient, EngineError
from trialyard.sandbox.docker.images import DockerImages
from trialyard.sandbox.labels import FIREWALL_LABEL, INSTALLATION_LABEL
from trialyard.settings import Settings

INTERFACE_OPTION = "com.docker.network.bridge.name"
ENGINES_HOST = f"host.docker.internal:{HOST_GATEWAY}"
EVERYWHERE = IPv4Network("0.0.0.0/0")
"""In `open_ranges`, it turns the firewall off."""


class BridgeKind(StrEnum):
    """What a bridge is for. It is part of the name of the bridge's interface."""

    PUBLIC = "p"
    """For public sandboxes."""
    PROXIES = "x"
    """For egress proxies, which check each address themselves."""
    INTERNAL = "i"
    """For the containers of one sandbox."""
    CLOSED = "i-"
    """For sandboxes with no network. It is an internal one that is kept down."""


class FirewallError(InfrastructureError):
    """The rules cannot be written on this engine."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"cannot keep sandboxes from the engine's host and the private network: {cause}. That takes the "
            "proxy_image, a container with NET_ADMIN on the host's network, and a kernel with nftables. If you "
            f"cannot have those, and accept the risk, add {EVERYWHERE} to the open_ranges setting"
        )


class EngineHost(Value):
    """What the engine's host has: the installation's bridges, and its own addresses."""

    bridges: list[str]
    addresses: list[str]


class Firewall:
    """Writes the rules of one installation on one engine."""

    def __init__(self, client: EngineClient, images: DockerImages, settings: Settings, installation: UUID) -> None:
        self._client = client
        self._images = images
        self._settings = settings
        self._scope = uuid4()
        self._labels = {INSTALLATION_LABEL: str(installation), FIREWALL_LABEL: "true"}
        # An operator's own rules for `br-*` then apply as well. The engine's names have no `t`.
        self._prefix = f"br-t{_letters(hashlib.sha256(installation.bytes).digest())}"
        self.is_on = EVERYWHERE not in settings.open_ranges

    def new_interface(self, kind: BridgeKind) -> str:
        """Return a name for a bridge, within the 15 characters that Linux allows."""
        return f"{self._prefix}{kind}{_letters(os.urandom(5))}"[:15]

    async def write(self, public: Mapping[str, AllowedDestinations]) -> EngineHost:
        """Write the rules for the bridges that exist, and delete the others. `public` is keyed by interface."""
        plan = {
            "prefix": self._prefix,
            "internal": self._prefix + BridgeKind.INTERNAL,
            "down": self._prefix + BridgeKind.CLOSED,
            "closed": _ipv4(PRIVATE_RANGES),
            "metadata": _ipv4(METADATA_RANGES),
        }
        # Each is an argument of its own, because Linux limits one to 128 KiB.
        bridges = [{"name": name} | allowed.model_dump(mode="json") for name, allowed in public.items()]
        try:
            return EngineHost.model_validate_json(await self._run(map(json.dumps, [plan, *bridges])))
        except TaskError as error:
            raise FirewallError(str(error)) from None
        except EngineError as error:
            raise (error if error.status is None else FirewallError(str(error))) from None

    async def _run(self, args: Iterable[str]) -> str:
        # QEMU does not pass netfilter's messages on.
        image = await self._images.tools(self._settings, self._scope, self._client.budget / 2, prefers_native=True)
        host = {"NetworkMode": "host", "CapAdd": ["NET_ADMIN"], "LogConfig": {"Type": "json-file"}}
        extra_hosts = [*self._settings.extra_hosts, ENGINES_HOST]
        config = calls.host_script(image, "firewall", args, self._labels, **host, ExtraHosts=extra_hosts)
        client, name = self._client, f"trialyard-firewall-{uuid4().hex[:12]}"
        try:
            await client.post("create a container", "containers/create", config, name=name)
            await calls.start(client, name)
            exit_code = await calls.wait(client, name)
            output = (await calls.log_tail(client, name, 1)).strip()
        finally:
            await calls.clean_up(lambda: calls.remove_container(client, name))
        if exit_code or not output.startswith("{"):
            raise FirewallError(output or f"its container ended with code {exit_code}")
        return output

    async def remove_abandoned(self) -> None:
        """Remove the containers of workers that were killed while they wrote the rules."""
        for found in await self._client.labelled("containers", *map("=".join, self._labels.items())):
            if now().timestamp() > found["Created"] + self._client.budget:
                await calls.remove_container(self._client, found["Id"])


def _letters(data: bytes) -> str:
    return base64.b32encode(data).decode().lower()[:5]


def _ipv4(ranges: Iterable[Range]) -> list[str]:
    return [str(each) for each in ranges if each.version == 4]
