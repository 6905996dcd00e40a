"""Matches a destination against a list of names, `*.suffix` patterns, addresses and CIDR ranges."""

import ipaddress
import re
from collections.abc import Iterable

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


def normalize_host(host: str) -> str:
    return host.lower().removesuffix(".").removeprefix("[").removesuffix("]")


def as_address(host: str) -> Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def matches(host: str, rules: Iterable[str]) -> bool:
    """Return whether a rule covers the host. A range covers only a literal address: a lookup would leak the name."""
    if address := as_address(host):
        return any(_covers(rule, address) for rule in rules)
    if not _NAME.fullmatch(host):
        return False
    return any(host == rule or (rule.startswith("*.") and host.endswith(rule[1:])) for rule in rules)


def bypasses(host: str, no_proxy: str) -> bool:
    """Return whether `no_proxy` covers the host. As in curl, a name also covers its subdomains."""
    entries = [
        normalize_host(entry).removeprefix("*.").removeprefix(".") for entry in no_proxy.replace(",", " ").split()
    ]
    return "*" in entries or matches(host, [*entries, *(f"*.{entry}" for entry in entries)])


def _covers(rule: str, address: Address) -> bool:
    try:
        return address in ipaddress.ip_network(rule, strict=False)
    except ValueError:
        return False
