"""The exceptions to the rule that a sandbox reaches neither its host nor the private network."""

from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Network, IPv6Network, ip_network
from urllib.parse import urlsplit

from trialyard.domain.values import Value
from trialyard.settings import Settings

Range = IPv4Network | IPv6Network

EVERY_PORT = 0
HOST_GATEWAY = "host-gateway"


class AllowedDestinations(Value):
    """Address ranges and host names that a sandbox may reach, each with a port or EVERY_PORT."""

    ranges: list[tuple[Range, int]]
    names: list[tuple[str, int]]

    @classmethod
    def of(cls, places: Iterable[tuple[str, int]]) -> "AllowedDestinations":
        """Sort hosts into ranges and names. A `*.suffix` is left out, because anyone may own such a host."""
        ranges, names = [], []
        for host, port in sorted(set(places)):
            with suppress(ValueError):
                ranges.append((ip_network(host), port))
                continue
            if not host.startswith("*"):
                names.append((host, port))
        return cls(ranges=ranges, names=names)


def operators_hosts(settings: Settings) -> list[str]:
    """Return the ranges of `open_ranges` and the addresses of `extra_hosts`, or the name for `host-gateway`."""
    entries = (entry.lower().partition(":") for entry in settings.extra_hosts)
    named = (name if address == HOST_GATEWAY else address for name, _, address in entries)
    return [*map(str, settings.open_ranges), *named]


def allowed_destinations(settings: Settings, hosts: Iterable[str] = ()) -> AllowedDestinations:
    """Return what a public sandbox may reach: the operator's hosts and proxies, and the `hosts` that its job names."""
    places = [(host, EVERY_PORT) for host in (*operators_hosts(settings), *hosts)]
    for secret in filter(None, (settings.http_proxy, settings.https_proxy)):
        url = urlsplit(text if "//" in (text := secret.get_secret_value()) else f"http://{text}")
        with suppress(ValueError):
            places.append((url.hostname or "", url.port or (443 if url.scheme == "https" else 80)))
    return AllowedDestinations.of(places)
