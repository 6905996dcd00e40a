"""The networks of sandboxes: bridges that an installation shares, and internal networks of one sandbox.

The engine's default address pools run out at about 30 networks, and a network costs a trial half a second. So most
sandboxes share a bridge on which traffic between containers is off, and an internal network gets a small subnet.
"""

import hashlib
import math
import random
import re
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Network
from typing import Any
from uuid import UUID, uuid4

import anyio
from packaging.version import Version
from tenacity import RetryError, retry, retry_if_exception, stop_after_attempt

from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.api_errors import ignoring
from trialyard.sandbox.destinations import AllowedDestinations, allowed_destinations
from trialyard.sandbox.docker.client import EngineClient, EngineError
from trialyard.sandbox.docker.firewall import INTERFACE_OPTION, BridgeKind, Firewall, FirewallError
from trialyard.sandbox.labels import INSTALLATION_LABEL
from trialyard.sandbox.protocol import API_WITH_CLOSED_NETWORKS
from trialyard.settings import Settings

_MTU = "com.docker.network.driver.mtu"
_DESTINATIONS_LABEL = "trialyard.openings"
_SWEEPS_FOR_A_REWRITE = 2

Network = dict[str, Any]
# With an address on the bridge, the engine's machine and all its services would be in reach.
NO_HOST_ADDRESS = {"com.docker.network.bridge.inhibit_ipv4": "true"}

_MASK_BITS = 27
_TRIES = 50
_TAKEN = re.compile("overlap|same bridge name")


@dataclass(frozen=True)
class Bridge:
    """Identifies a shared network. Public sandboxes share one only if they may reach the same destinations."""

    kind: BridgeKind
    destinations: str = ""

    @property
    def key(self) -> str:
        digest = f".{hashlib.sha256(self.destinations.encode()).hexdigest()[:12]}" if self.destinations else ""
        return f"{self.kind.name.lower()}{digest}-"


PROXIES = Bridge(BridgeKind.PROXIES)
CLOSED = Bridge(BridgeKind.CLOSED)


class Bridges:
    """Creates each shared network when it is needed, and gives it out only once its firewall rules are written."""

    def __init__(self, client: EngineClient, firewall: Firewall, settings: Settings, installation: UUID) -> None:
        self._client = client
        self._settings = settings
        self._installation = installation
        self._prefix = f"trialyard-{installation.hex[:12]}-shared-"
        self._period = _SWEEPS_FOR_A_REWRITE * settings.sweep_sec
        self._found: dict[str, Network] = {}
        self._asked_at: dict[str, float] = {}
        self._written_at: dict[str, float] = {}
        self._maintained_at = anyio.current_time()
        self._has_rules = False
        self._lock = anyio.Lock()
        self.firewall = firewall
        self.host_addresses: list[str] = []
        """The addresses of the engine's host. They are known once a bridge has been given out."""

    def public(self, hosts: Sequence[str] = ()) -> Bridge:
        """Return the bridge for public sandboxes that may also reach these hosts."""
        if not self.firewall.is_on:
            return Bridge(BridgeKind.PUBLIC)
        return Bridge(BridgeKind.PUBLIC, allowed_destinations(self._settings, hosts).model_dump_json())

    @property
    def closed(self) -> Bridge | None:
        """The bridge that gives a sandbox an address and no way out, if this engine can have one."""
        is_supported = Version(self._client.api_version or "0") >= API_WITH_CLOSED_NETWORKS
        return CLOSED if self.firewall.is_on and is_supported else None

    def is_public(self, network_name: str) -> bool:
        """Whether a network that is not a sandbox's own leads out."""
        return network_name != "none" and not network_name.startswith(self._prefix + CLOSED.key)

    async def with_id(
        self,
        bridge: Bridge,
        action: Callable[[str], Awaitable[None]],
        *,
        undo: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Call `action` with the network's id, and once more if another worker turns out to have removed it."""
        try:
            await action(await self._id(bridge))
        except EngineError as error:
            if error.status is None or "network" not in str(error):
                raise
            self._found.pop(bridge.key, None)
            if undo:
                await undo()
            await action(await self._id(bridge))

    async def write_internal_rules(self) -> None:
        """Write the rules for a sandbox that has networks of its own, and is on none of the shared ones."""
        async with self._lock:
            await self._write([])

    def invalidate_rules(self) -> None:
        """Have the rules written again before the next use, because the engine's host may have restarted."""
        self._written_at.clear()

    async def maintain(self) -> None:
        """From time to time, write the rules again, and remove the bridges of jobs that are over."""
        since, permanent = self._maintained_at, (self.public().key, PROXIES.key, CLOSED.key)
        if anyio.current_time() < since + self._period:
            return
        async with self._lock:
            self._maintained_at = anyio.current_time()
            wanted = (*permanent, *(key for key, at in self._asked_at.items() if at > since))
            kept = [each for each in await self._list() if self._is_of(each, wanted) or not await self._remove(each)]
        # Without the lock, so that no trial waits for it.
        if kept or self._has_rules:
            await self._write(kept)
        await self.firewall.remove_abandoned()

    async def remove_if_unused(self, unasked_for: float) -> None:
        async with self._lock:
            if anyio.current_time() < max(self._asked_at.values(), default=-math.inf) + unasked_for:
                return
            self._asked_at.clear()
            if any([await self._remove(network) for network in await self._list()]) or self._has_rules:
                await self._write([])

    async def _id(self, bridge: Bridge) -> str:
        """Return the id of the network. Raises FirewallError if its rules cannot be written."""
        async with self._lock:
            self._asked_at[bridge.key] = anyio.current_time()
            if (network := self._found.get(bridge.key)) is None:
                listed = [each for each in await self._list() if self._is_of(each, [bridge.key])]
                network = min(listed or [await self._create(bridge)], key=lambda each: each["Id"])
                self._found[bridge.key] = network
            # By the wall clock, which also runs while this machine sleeps and a remote engine restarts.
            if time.time() > self._written_at.get(network["Id"], 0) + 2 * self._period:
                await self._write([network])
            if self.firewall.is_on and network["Id"] not in self._written_at:
                await self._client.json("inspect the shared network", f"networks/{network['Id']}", {})
                raise FirewallError("the engine's bridges are not in the network that it calls `host`")
            return str(network["Id"])

    async def _write(self, networks: list[Network]) -> None:
        if not self.firewall.is_on:
            return
        by_interface = {(each.get("Options") or {}).get(INTERFACE_OPTION): each for each in networks}
        public = {
            interface: AllowedDestinations.model_validate_json(network["Labels"][_DESTINATIONS_LABEL])
            for interface, network in by_interface.items()
            if interface and _DESTINATIONS_LABEL in network["Labels"]
        }
        host = await self.firewall.write(public)
        self.host_addresses, self._has_rules = host.addresses, bool(host.bridges)
        for interface, network in by_interface.items():
            self._written_at.pop(network["Id"], None)
            if interface in host.bridges:
                self._written_at[network["Id"]] = time.time()

    async def _remove(self, network: Network) -> bool:
        """Return whether it is gone. The engine refuses while a container is on it."""
        with ignoring(403, 404, 409, 500):
            await self._client.json("remove the shared network", f"networks/{network['Id']}", {}, "DELETE")
            self._found = {key: each for key, each in self._found.items() if each["Id"] != network["Id"]}
            self._written_at.pop(network["Id"], None)
            return True
        return False

    def _is_of(self, network: Network, keys: Iterable[str]) -> bool:
        return bool(network["Name"].startswith(tuple(self._prefix + key for key in keys)))

    async def _list(self) -> list[Network]:
        labelled = await self._client.labelled("networks", f"{INSTALLATION_LABEL}={self._installation}")
        return [network for network in labelled if network["Name"].startswith(self._prefix)]

    async def _create(self, bridge: Bridge) -> Network:
        options = {
            "com.docker.network.bridge.enable_icc": "false",
            INTERFACE_OPTION: self.firewall.new_interface(bridge.kind),
            **(NO_HOST_ADDRESS if bridge == CLOSED else {}),
        }
        async with self._client.call("list networks") as docker:
            builtin = await docker.networks.list(filters={"type": "builtin"})
        # The engine's own MTU setting reaches only its default bridge.
        for network in builtin:
            if mtu := (network.get("Options") or {}).get(_MTU):
                options[_MTU] = mtu
        labels = {INSTALLATION_LABEL: str(self._installation)}
        config = {
            # Older engines let two workers create one name at once, and then refuse to use it as ambiguous.
            "Name": self._prefix + bridge.key + uuid4().hex[:6],
            "Internal": bridge == CLOSED,
            "EnableIPv6": False,
            "Options": options,
            "Labels": labels | ({_DESTINATIONS_LABEL: bridge.destinations} if bridge.destinations else {}),
        }
        async with self._client.call("create the shared network") as docker:
            return config | {"Id": (await docker.networks.create(config)).id}


async def create_internal(
    client: EngineClient, firewall: Firewall, name: str, labels: Mapping[str, str], within: IPv4Network
) -> IPv4Network:
    """Create a network with no way out, unless it exists, and return its subnet."""

    @retry(retry=retry_if_exception(_is_taken), stop=stop_after_attempt(_TRIES))
    async def create_on_random_subnet() -> IPv4Network:
        subnet = IPv4Network((within[random.randrange(within.num_addresses)], _MASK_BITS), strict=False)
        config = {
            "Name": name,
            "CheckDuplicate": True,
            "Internal": True,
            "EnableIPv6": False,
            "IPAM": {"Config": [{"Subnet": str(subnet)}]},
            "Options": NO_HOST_ADDRESS | {INTERFACE_OPTION: firewall.new_interface(BridgeKind.INTERNAL)},
            "Labels": dict(labels),
        }
        with ignoring(409):
            await client.post("create the sandbox's network", "networks/create", config)
            return subnet
        return await subnet_of(client, name)

    with suppress(RetryError):
        return await create_on_random_subnet()
    raise InfrastructureError(f"the engine has no free /{_MASK_BITS} in {within}; change the sandbox_subnets setting")


async def subnet_of(client: EngineClient, name: str) -> IPv4Network:
    found = await client.json("inspect the network", f"networks/{name}", {})
    return IPv4Network(found["IPAM"]["Config"][0]["Subnet"])


def _is_taken(error: BaseException) -> bool:
    return isinstance(error, EngineError) and error.status is not None and bool(_TAKEN.search(str(error)))


async def connect(client: EngineClient, network: str, container: str, endpoint: object = None) -> None:
    body = {"Container": container, "EndpointConfig": endpoint}
    try:
        await client.post("connect the network", f"networks/{network}/connect", body)
    except EngineError as error:
        if "already" not in str(error):
            raise


async def disconnect(client: EngineClient, network: str, container: str) -> None:
    await client.post("disconnect the network", f"networks/{network}/disconnect", {"Container": container})


async def remove(client: EngineClient, name: str) -> None:
    with ignoring(404):
        await client.json("remove the sandbox's network", f"networks/{name}", {}, "DELETE")
