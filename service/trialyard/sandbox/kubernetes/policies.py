"""Network rules as NetworkPolicies. They only ever add to what a pod may do, so an operator can add more."""

import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from ipaddress import ip_network
from uuid import UUID

import anyio

from trialyard.domain.tasks.hosts import METADATA_RANGES
from trialyard.egress import commands
from trialyard.sandbox.api_errors import ignoring
from trialyard.sandbox.destinations import EVERY_PORT, AllowedDestinations, Range, allowed_destinations
from trialyard.sandbox.kubernetes.client import ClusterClient, Object
from trialyard.sandbox.kubernetes.manifests import PUBLIC_LABEL, ROLE_LABEL
from trialyard.sandbox.labels import INSTALLATION_LABEL, SANDBOX_LABEL
from trialyard.settings import Settings

_KIND = "networkpolicies"
_LOOKUP_SECONDS = 10
_DNS = [{"protocol": protocol, "port": commands.DNS_PORT} for protocol in ("UDP", "TCP")]
_CANARY = [{"protocol": "TCP", "port": commands.CANARY_PORT}]
_PROXY = [*_DNS, *({"protocol": "TCP", "port": port} for port in (80, 443, commands.PORT))]


class NetworkPolicies:
    """Creates and removes the policies of one installation."""

    def __init__(self, client: ClusterClient, settings: Settings, installation: UUID) -> None:
        self._client = client
        self._settings = settings
        self._labels = {INSTALLATION_LABEL: str(installation)}
        self._shared = f"trialyard-{installation.hex[:12]}-public"
        self._for_proxies = f"trialyard-{installation.hex[:12]}-proxies-public"
        self._trusted_until = 0.0

    async def create_shared(self) -> None:
        """Let pods that are labelled public reach all but the blocked ranges. Nothing may reach those pods."""
        if anyio.current_time() < self._trusted_until:
            return
        settings, proxies = self._settings, self._labels | {ROLE_LABEL: "proxy"}
        blocked = settings.kubernetes_blocked_ranges
        egress = [_all_but(blocked), {"ports": _DNS}, {"to": [_pods(proxies)], "ports": _CANARY}]
        egress += await _egress_rules(allowed_destinations(settings))
        await self._put(_policy(self._shared, self._labels, self._labels | {PUBLIC_LABEL: "true"}, [], egress))
        # A proxy checks each address itself, and its model may be private. An operator's own list holds for it too.
        for_proxies = blocked if "kubernetes_blocked_ranges" in settings.model_fields_set else METADATA_RANGES
        await self._put(_policy(self._for_proxies, self._labels, proxies, [], [_all_but(for_proxies)]))
        self._trusted_until = anyio.current_time() + settings.sweep_sec

    async def allow_hosts(self, handle: str, labels: Mapping[str, str], hosts: Sequence[str]) -> None:
        """Let a sandbox reach its job's hosts while it is public, unless the operator's own list blocks them."""
        if "kubernetes_blocked_ranges" in self._settings.model_fields_set:
            return
        if egress := await _egress_rules(AllowedDestinations.of((host, EVERY_PORT) for host in hosts)):
            sandbox = {SANDBOX_LABEL: handle, ROLE_LABEL: "sandbox", PUBLIC_LABEL: "true"}
            await self._create(_policy(f"{handle}-hosts", labels, sandbox, [], egress))

    async def allow_proxy(self, handle: str, labels: Mapping[str, str]) -> None:
        """Let a sandbox reach its proxy. The canary port admits it, so only its own egress rules can block that."""
        pair = {SANDBOX_LABEL: handle}
        ingress = [{"from": [_pods(pair | {ROLE_LABEL: "sandbox"})], "ports": _PROXY + _CANARY}]
        egress = [{"to": [_pods(pair | {ROLE_LABEL: "proxy"})], "ports": _PROXY}]
        await self._create(_policy(handle, labels, pair, ingress, egress))

    async def remove(self, handle: str) -> None:
        await self._client.delete(_KIND, handle)

    async def remove_shared(self) -> None:
        self._trusted_until = 0
        await self.remove(self._for_proxies)
        await self.remove(self._shared)

    async def _put(self, policy: Object) -> None:
        if not await self._create(policy):
            await self._client.patch(_KIND, policy["metadata"]["name"], {"spec": policy["spec"]})

    async def _create(self, policy: Object) -> bool:
        with ignoring(409):
            return bool(await self._client.create(_KIND, policy))
        return False


def _all_but(blocked: Sequence[Range]) -> Object:
    everything = {4: "0.0.0.0/0", 6: "::/0"}
    exceptions = {version: [str(each) for each in blocked if each.version == version] for version in everything}
    return {"to": [{"ipBlock": {"cidr": cidr, "except": exceptions[version]}} for version, cidr in everything.items()]}


async def _egress_rules(destinations: AllowedDestinations) -> list[Object]:
    """Return an egress rule for each destination. A policy takes no names, so the worker looks them up."""
    places = list(destinations.ranges)

    async def look_up(name: str, port: int) -> None:
        with suppress(OSError, UnicodeError), anyio.move_on_after(_LOOKUP_SECONDS):
            found = (ip_network(each[4][0]) for each in await anyio.getaddrinfo(name, None, type=socket.SOCK_STREAM))
            # Whoever owns a name can point it at a metadata service.
            places.extend((each, port) for each in found if not any(map(each.overlaps, METADATA_RANGES)))

    async with anyio.create_task_group() as group:
        for name, port in destinations.names:
            group.start_soon(look_up, name, port)
    return [
        {"to": [{"ipBlock": {"cidr": str(network)}}]} | ({"ports": [{"protocol": "TCP", "port": port}]} if port else {})
        for network, port in places
    ]


def _pods(labels: Mapping[str, str]) -> Object:
    return {"podSelector": {"matchLabels": dict(labels)}}


def _policy(
    name: str, labels: Mapping[str, str], of: Mapping[str, str], ingress: list[Object], egress: list[Object]
) -> Object:
    return {
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": {"name": name, "labels": dict(labels)},
        "spec": _pods(of) | {"policyTypes": ["Ingress", "Egress"], "ingress": ingress, "egress": egress},
    }
