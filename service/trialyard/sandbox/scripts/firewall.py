"""Brings an installation's nftables tables in line with its bridges, in the network namespace of the engine's host.

    firewall.py PLAN PUBLIC_BRIDGE...

Each argument is JSON from `sandbox/docker/firewall.py`. A stock Python image has no `nft`, so this speaks netlink.
Each table is named after the start of an interface's name, and is deleted once no interface starts so. Every rule
matches on the incoming interface, which a sandbox cannot forge. It prints the host's bridges and addresses as JSON.
"""

import errno
import fcntl
import json
import os
import re
import socket
import struct
import sys
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import IPv4Network
from threading import Thread

Rule = list[bytes]
Destination = tuple[IPv4Network, int]

TABLE_PREFIX = "trialyard-"
BRIDGE_PREFIX = "br-t"
DNS_PORT = 53

# From linux/netlink.h, linux/netfilter.h, linux/netfilter/nfnetlink.h and linux/netfilter/nf_tables.h.
NETLINK_NETFILTER, NFTABLES, INET, IPV4 = 12, 10, 1, 2
REQUEST, DUMP, CREATE, APPEND, NESTED = 0x1, 0x300, 0x400, 0x800, 0x8000
ERROR, DONE, BATCH_BEGIN, BATCH_END = 2, 3, 16, 17
NEW_TABLE, GET_TABLE, DELETE_TABLE, NEW_CHAIN, NEW_RULE, GET_GENERATION = (
    NFTABLES << 8 | number for number in (0, 1, 2, 3, 6, 16)
)
HOOKS = {"input": 1, "forward": 2}
META_IIFNAME, META_OIFNAME, META_NFPROTO, META_L4PROTO = 6, 7, 15, 16
CT_DIRECTION, CT_PORT, CT_ADDRESS = 1, 12, 20
DROP, ACCEPT, JUMP, GOTO = 0, 1, -3, -4
TCP_RESET, ICMP_UNREACHABLE, ADMIN_PROHIBITED = 1, 2, 3
# From linux/sockios.h and linux/if.h.
GET_FLAGS, SET_FLAGS, UP = 0x8913, 0x8914, 0x1

HEADER = struct.Struct("=IHHII")
REGISTER = 1


def attributes(*values: int | str | bytes | list[bytes] | None) -> list[bytes]:
    """Encode netlink attributes whose types count up from 1. None leaves one out, and a list nests."""
    return [attribute(kind, value) for kind, value in enumerate(values, 1) if value is not None]


def attribute(kind: int, value: int | str | bytes | list[bytes]) -> bytes:
    if isinstance(value, list):
        kind, value = kind | NESTED, b"".join(value)
    elif isinstance(value, int):
        value = value.to_bytes(4, signed=True)
    elif isinstance(value, str):
        value = value.encode() + b"\0"
    return struct.pack("=HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)


def message(kind: int, flags: int, body: list[bytes]) -> bytes:
    family, subsystem = (0, NFTABLES) if kind in (BATCH_BEGIN, BATCH_END) else (INET, 0)
    payload = struct.pack("!BBH", family, 0, subsystem) + b"".join(body)
    return HEADER.pack(HEADER.size + len(payload), kind, REQUEST | flags, 0, 0) + payload


def expression(name: str, *values: int | bytes | list[bytes] | None) -> bytes:
    return attribute(1, attributes(name, attributes(*values)))


def equals(value: bytes, *, negated: bool = False) -> bytes:
    return expression("cmp", REGISTER, int(negated), attributes(value))


def meta(key: int, value: bytes, *, negated: bool = False) -> Rule:
    # A name with no zero byte at its end matches every name that starts with it.
    return [expression("meta", REGISTER, key), equals(value, negated=negated)]


def within(network: IPv4Network) -> Rule:
    masked = expression("bitwise", REGISTER, REGISTER, 4, attributes(network.netmask.packed), attributes(bytes(4)))
    return [masked, equals(network.network_address.packed)]


def verdict(code: int, chain: str | None = None) -> bytes:
    return expression("immediate", 0, attributes(None, attributes(code, chain)))


def allow_rule(network: IPv4Network, port: int) -> Rule:
    """Match on where a connection was first sent, since the engine rewrites that for a published port."""
    original = b"\0"
    rule = [expression("ct", REGISTER, CT_DIRECTION), equals(original)]
    rule += [expression("ct", REGISTER, CT_ADDRESS, original), *within(network)]
    if port:
        rule += [expression("ct", REGISTER, CT_PORT, original), equals(port.to_bytes(2))]
    return [*rule, verdict(ACCEPT)]


def public_chains(bridge: str, closed: list[IPv4Network], allowed: list[Destination]) -> dict[str, list[Rule]]:
    """Return the rules that keep a bridge from its host and from the closed ranges."""
    incoming = meta(META_IIFNAME, bridge.encode())
    # The bridge has no IPv6, so such a packet is a forged one.
    first = [[*incoming, *meta(META_NFPROTO, bytes([IPV4]), negated=True), verdict(DROP)]]
    first += [[*incoming, verdict(JUMP, "opened")]]
    destination = expression("payload", REGISTER, 1, 16, 4)
    return {
        "opened": [allow_rule(*each) for each in allowed],
        "refused": [
            [*meta(META_L4PROTO, bytes([socket.IPPROTO_TCP])), expression("reject", TCP_RESET)],
            [expression("reject", ICMP_UNREACHABLE, bytes([ADMIN_PROHIBITED]))],
        ],
        "input": [*first, [*incoming, verdict(GOTO, "refused")]],
        "forward": [
            # The engine's own rules drop what goes from one sandbox to another.
            [*meta(META_OIFNAME, bridge.encode()), verdict(ACCEPT)],
            *first,
            *([*incoming, destination, *within(network), verdict(GOTO, "refused")] for network in closed),
        ],
    }


def internal_chains(prefix: str) -> dict[str, list[Rule]]:
    """Return the rules that let nothing leave an internal bridge. The host has no address there, but takes packets."""
    incoming = meta(META_IIFNAME, prefix.encode())
    return {
        "input": [[*incoming, verdict(DROP)]],
        "forward": [[*incoming, *meta(META_OIFNAME, prefix.encode(), negated=True), verdict(DROP)]],
    }


def replacing(name: str, chains: dict[str, list[Rule]]) -> Iterator[bytes]:
    """Yield the messages that replace a table, or delete it if there are no chains."""
    table = TABLE_PREFIX + name
    create = message(NEW_TABLE, CREATE, attributes(table))
    yield create + message(DELETE_TABLE, 0, attributes(table)) + create * bool(chains)
    for chain in chains:
        hook = [attributes(HOOKS[chain], 0), None, None, "filter"] if chain in HOOKS else []
        yield message(NEW_CHAIN, CREATE, attributes(table, None, chain, *hook))
    for chain, rules in chains.items():
        for rule in rules:
            yield message(NEW_RULE, CREATE | APPEND, attributes(table, chain, None, rule))


class Netfilter:
    """A netlink connection to the kernel's nftables."""

    def __init__(self) -> None:
        self._socket = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_NETFILTER)

    def generation(self) -> bytes:
        return self._ask(message(GET_GENERATION, 0, []))[0]

    def tables(self) -> list[str]:
        names = (name.rstrip(b"\0").decode(errors="replace") for name in self._ask(message(GET_TABLE, DUMP, [])))
        return [name.removeprefix(TABLE_PREFIX) for name in names if name.startswith(TABLE_PREFIX)]

    def replace(self, name: str, chains: dict[str, list[Rule]], generation: bytes | None = None) -> None:
        """Replace a table atomically. With a generation, fail with ERESTART if any rule has changed since."""
        begin, end = message(BATCH_BEGIN, 0, attributes(generation)), message(BATCH_END, 0, [])
        self._ask(b"".join([begin, *replacing(name, chains), end]))

    def _ask(self, request: bytes) -> list[bytes]:
        """Return the first attribute of each answer. The kernel has answered by the time that `send` returns."""
        self._socket.send(request)
        answers, code, data = [], 0, b""
        while data := data or self._receive():
            length, kind, *_ = HEADER.unpack_from(data)
            body, data = data[HEADER.size : length], data[length + -length % 4 :]
            if kind in (ERROR, DONE):
                code = code or -struct.unpack_from("=i", body)[0]
            else:
                answers.append(body[8 : 4 + struct.unpack_from("=H", body, 4)[0]])
        if code:
            raise OSError(code, os.strerror(code))
        return answers

    def _receive(self) -> bytes:
        try:
            return self._socket.recv(1 << 20, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return b""


def interfaces(prefix: str) -> list[str]:
    return [name for _, name in socket.if_nameindex() if name.startswith(prefix)]


def own_ranges() -> list[IPv4Network]:
    """Return the host's own IPv4 addresses."""
    with open("/proc/net/fib_trie") as file:  # noqa: PTH123
        found = re.findall(r"\|-- (\S+)\n(?: +/.*\n)*? +(/\d+) host LOCAL", file.read())
    return sorted({IPv4Network(address + length) for address, length in found})


def resolvers() -> list[Destination]:
    # The engine gives this container the resolvers that it gives sandboxes, and may ask them from inside a sandbox.
    with open("/etc/resolv.conf", errors="replace") as file:  # noqa: PTH123
        found = re.findall(r"^\s*nameserver\s+([^\s#;]+)", file.read(), re.MULTILINE)
    allowed = []
    for address in found:
        with suppress(ValueError):
            allowed.append((IPv4Network(address), DNS_PORT))
    return allowed


def take_down(bridge: str) -> None:
    # A bridge that is down passes no frame, and the containers on it keep their addresses.
    request = struct.Struct("=16sH22x")
    with socket.socket() as any_socket:
        _, flags = request.unpack(fcntl.ioctl(any_socket, GET_FLAGS, request.pack(bridge.encode(), 0)))
        fcntl.ioctl(any_socket, SET_FLAGS, request.pack(bridge.encode(), flags & ~UP))


def look_up(hosts: set[str]) -> dict[str, list[IPv4Network] | None]:
    """Return the addresses of each name, or None for a name that the resolver gave no answer about."""
    answers: dict[str, list[IPv4Network] | None] = {}

    def ask(host: str) -> None:
        try:
            found = socket.getaddrinfo(host.encode(), None, socket.AF_INET, socket.SOCK_STREAM)
            answers[host] = [IPv4Network(each[4][0]) for each in found]
        except OSError as error:
            answers[host] = None if error.errno == socket.EAI_AGAIN else []

    threads = [Thread(target=ask, args=(host,)) for host in hosts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return answers


def delete_unused(netfilter: Netfilter) -> None:
    """Delete the tables whose bridges are gone. Those of other installations go too, since they may never run again.

    Another worker may create a bridge and write its table meanwhile, which changes the generation.
    """
    while True:
        generation = netfilter.generation()
        unused = [name for name in netfilter.tables() if name.startswith(BRIDGE_PREFIX) and not interfaces(name)]
        if not unused:
            return
        try:
            netfilter.replace(unused[0], {}, generation)
        except OSError as error:
            if error.errno != errno.ERESTART:
                raise


def main(args: list[str]) -> None:
    (plan, *bridges), netfilter, own = map(json.loads, args), Netfilter(), own_ranges()
    closed, metadata = ([IPv4Network(each) for each in plan[key]] for key in ("closed", "metadata"))
    present = interfaces(plan["prefix"])
    public = {bridge["name"]: bridge for bridge in bridges if bridge["name"] in present}
    addresses = look_up({name for allowed in public.values() for name, _ in allowed["names"]})
    if present:
        netfilter.replace(plan["prefix"], internal_chains(plan["internal"]))
    for bridge, given in public.items():
        # A resolver that fails for a moment must not close what was open.
        if any(addresses[name] is None for name, _ in given["names"]) and bridge in netfilter.tables():
            continue
        allowed = [(IPv4Network(network), port) for network, port in given["ranges"] if ":" not in network]
        allowed += resolvers()
        for name, port in given["names"]:
            # Whoever owns a name can point it at a metadata service.
            allowed += [(each, port) for each in addresses[name] or () if not any(map(each.overlaps, metadata))]
        needed = [(network, port) for network, port in allowed if any(map(network.overlaps, closed + own))]
        netfilter.replace(bridge, public_chains(bridge, closed, needed))
    for bridge in interfaces(plan["down"]):
        take_down(bridge)
    delete_unused(netfilter)
    print(json.dumps({"bridges": present, "addresses": [str(each) for each in own]}))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except OSError as failure:
        sys.exit(f"the kernel answered: {failure}")
