"""Entries of an allow-list (a host name, `*.suffix`, an address or a CIDR range), and the private ranges."""

import ipaddress
import re
from typing import Annotated

from pydantic import AfterValidator

# A phase's list reaches the proxy in one variable, which Linux limits to 128 KiB.
MAX_HOSTS = 300

# Where clouds serve a machine its credentials: the link-local ranges, and those of Alibaba, Oracle, Azure, AWS and GCP.
METADATA_RANGES = [
    ipaddress.ip_network(each)
    for each in (
        *("169.254.0.0/16", "fe80::/10", "100.100.100.200", "192.0.0.192", "168.63.129.16"),
        *("fd00:ec2::254", "fd20:ce::254"),
    )
]
PRIVATE_RANGES = [
    ipaddress.ip_network(each)
    for each in (
        *("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "169.254.0.0/16", "192.0.0.0/24"),
        *("168.63.129.16", "fc00::/7", "fe80::/10"),
    )
]

_NAME = re.compile(r"(\*\.)?[a-z0-9_]([a-z0-9_-]{0,62})(\.[a-z0-9_][a-z0-9_-]{0,62})*")


def host_rule(spelled: str) -> str:
    rule = spelled.strip().lower().removesuffix(".")
    try:
        network = ipaddress.ip_network(rule, strict=False)
    except ValueError:
        if len(rule) > 255 or not _NAME.fullmatch(rule):
            raise ValueError("must be a host name, *.suffix, address or CIDR range, with no scheme or port") from None
        return rule
    if ipaddress.ip_interface(rule).ip != network.network_address:
        raise ValueError(f"has host bits set; the range is {network}")
    return str(network) if "/" in rule else str(network.network_address)


HostRule = Annotated[str, AfterValidator(host_rule)]
