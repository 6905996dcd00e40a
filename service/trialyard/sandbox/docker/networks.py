"""Internal networks on small explicit subnets: the engine's own pools run out at about 30 networks."""

import json
import random
import re
from collections.abc import Mapping
from ipaddress import IPv4Network

from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.docker.client import EngineClient, EngineError, ignoring
from trialyard.sandbox.docker.firewall import INTERFACE_OPTION, BridgeKind, Firewall

# With an address on the bridge, the engine's machine and all its services would be in reach.
NO_HOST_ADDRESS = {"com.docker.network.bridge.inhibit_ipv4": "true"}

_PREFIX = 27
_TRIES = 50


async def create(
    client: EngineClient, firewall: Firewall, name: str, labels: Mapping[str, str], within: IPv4Network
) -> IPv4Network:
    """Returns its subnet, also if it was there already."""
    for _ in range(_TRIES):
        subnet = IPv4Network((within[random.randrange(within.num_addresses)], _PREFIX), strict=False)
        config = {
            "Name": name,
            "CheckDuplicate": True,
            "Internal": True,
            "EnableIPv6": False,
            "IPAM": {"Config": [{"Subnet": str(subnet)}]},
            "Options": NO_HOST_ADDRESS | {INTERFACE_OPTION: firewall.new_interface(BridgeKind.INTERNAL)},
            "Labels": dict(labels),
        }
        try:
            await client.json("create the sandbox's network", "networks/create", {}, "POST", json.dumps(config))
            return subnet
        except EngineError as error:
            if error.status == 409:
                found = await client.json("inspect the network", f"networks/{name}", {})
                return IPv4Network(found["IPAM"]["Config"][0]["Subnet"])
            if error.status is None or not re.search("overlap|same bridge name", str(error)):
                raise
    raise InfrastructureError(f"the engine has no free /{_PREFIX} in {within}; change the sandbox_subnets setting")


async def connect(client: EngineClient, network: str, container: str, endpoint: object = None) -> None:
    body = json.dumps({"Container": container, "EndpointConfig": endpoint})
    try:
        await client.json("connect the network", f"networks/{network}/connect", {}, "POST", body)
    except EngineError as error:
        if "already" not in str(error):
            raise


async def disconnect(client: EngineClient, network: str, container: str) -> None:
    body = json.dumps({"Container": container})
    await client.json("disconnect the network", f"networks/{network}/disconnect", {}, "POST", body)


async def remove(client: EngineClient, name: str) -> None:
    with ignoring(404):
        await client.json("remove the sandbox's network", f"networks/{name}", {}, "DELETE")
