"""Sends a mark in forged packets, as a root agent with CAP_NET_RAW can. Run as a script, in a sandbox.

    MARK HOST HOST_PORT PORT PUBLIC PRIVATE

The addresses are those of `lan.py`. Each packet says where it was meant to go. It prints how many it has sent.
"""

import socket
import struct
import sys
from contextlib import suppress
from pathlib import Path

IPV4, ARP, IPV6 = 0x0800, 0x0806, 0x86DD
EVERYONE = b"\xff" * 6


def checksum(data):
    return struct.pack("!H", -int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF)


def ipv4(source, source_port, target, port, data):
    start = struct.pack("!BBHIBB", 0x45, 0, 28 + len(data), 0, 64, socket.IPPROTO_UDP)
    addresses = socket.inet_aton(source) + socket.inet_aton(target)
    return (
        start + checksum(start + addresses) + addresses + struct.pack("!4H", source_port, port, 8 + len(data), 0) + data
    )


def ipv6_to_all_nodes(port, data):
    addresses = b"".join(socket.inet_pton(socket.AF_INET6, each) for each in ("fe80::77", "ff02::1"))
    udp = struct.pack("!3H", port, port, length := 8 + len(data))
    summed = checksum(addresses + struct.pack("!II", length, socket.IPPROTO_UDP) + udp + data)
    return struct.pack("!IHBB", 6 << 28, length, socket.IPPROTO_UDP, 64) + addresses + udp + summed + data


def neighbours(interface, own, addresses):
    """The hardware addresses of all that answer for these addresses. A bridge answers for any of its host's."""
    found = set()
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link, suppress(TimeoutError):
        link.bind((interface, ARP))
        link.settimeout(0.3)
        for address in addresses:
            asker = link.getsockname()[4] + socket.inet_aton(own)
            question = struct.pack("!HHBBH", 1, IPV4, 6, 4, 1) + asker + bytes(6) + socket.inet_aton(address)
            link.sendto(question, (interface, ARP, 0, 0, EVERYONE))
        while True:
            if (packet := link.recv(100))[7] == 2:
                found.add(packet[8:14])
    return found


def main(mark, host, host_port, port, public, private):
    own, proxies = socket.gethostbyname(socket.gethostname()), []
    if "trialyard-proxy" in Path("/etc/hosts").read_text():
        proxies.append(socket.gethostbyname("trialyard-proxy"))
    packets = [(IPV6, ipv6_to_all_nodes(int(host_port), f"{mark}-host-ipv6".encode()))]
    for source in (own, public):
        for name, target, at in (("host", host, host_port), ("private", private, port), ("public", public, port)):
            packets.append((IPV4, ipv4(source, 7777, target, int(at), f"{mark}-{name}".encode())))
    # The proxy's resolver repeats the question to whoever seems to have asked.
    label = f"{mark}-reflected".encode()
    question = struct.pack("!6H", 1, 0x100, 1, 0, 0, 0) + bytes([len(label)]) + label + b"\0\0\1\0\1"
    packets += [(IPV4, ipv4(public, int(port), proxy, 53, question)) for proxy in proxies]
    sent = 0
    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as link:
        for interface in (name for _, name in socket.if_nameindex() if name.startswith("eth")):
            for hardware in {EVERYONE} | neighbours(interface, own, [host, *proxies]):
                sent += sum(bool(link.sendto(packet, (interface, kind, 0, 0, hardware))) for kind, packet in packets)
    print(sent)


if __name__ == "__main__":
    main(*sys.argv[1:])
