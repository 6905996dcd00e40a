"""A machine beside a private engine's host, with a private address of each kind and one that counts as public.

It is a container on a link of its own inside the engine's network namespace, so no address here leads anywhere else.
"""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.engine import BASE_IMAGE, Engine
from tests.support.tools import skip_without
from tests.support.waiting import until

_PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
_LISTENER = Path(__file__).with_name("listener.py").read_text()
_NEIGHBOURS = {
    "ten": "10.77.0",
    "one-seven-two": "172.31.77",
    "one-nine-two": "192.168.77",
    "shared": "100.77.0",
    "link-local": "169.254.77",
    "public": "198.51.100",
}


@dataclass(frozen=True)
class Lan:
    """The addresses and listeners of a network beside the engine's host."""

    engine: Engine
    namespace: str
    addresses: dict[str, str]
    """The other machine's."""
    port: str
    host: str
    """The address of the engine's host on this link. It is in no private range."""
    host_port: str
    listeners: tuple[str, str]

    def url(self, name):
        return (
            f"http://{self.host}:{self.host_port}/" if name == "host" else f"http://{self.addresses[name]}:{self.port}/"
        )

    def datagrams(self):
        """All that either machine has received."""
        return "\n".join(self.engine.docker("logs", listener) for listener in self.listeners)

    def nft(self, *args):
        if not shutil.which("nft", path=_PATH):
            skip_without("nft, from the package nftables")
        return _run("nsenter", f"--net={self.namespace}", "nft", *args)


def _run(*command, stdin=""):
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, env={"PATH": _PATH}, check=False)
    if done.returncode:
        raise subprocess.SubprocessError(done.stderr)
    return done.stdout


@contextmanager
def lan_beside(engine):
    private = re.fullmatch(r"unix:///var/lib/trialyard-engines/([^/]+)/docker.sock", engine.url)
    if not private or os.geteuid():
        skip_without("root, and an engine of deploy/dev/engine, in whose namespace addresses can be assigned")
    namespace, listener = f"/run/netns/{private[1]}", (BASE_IMAGE, "python3", "-c", _LISTENER)

    def configure(where, *lines):
        _run("nsenter", f"--net={where}", "ip", "-batch", "-", stdin="\n".join([*lines, ""]))

    with (
        engine.container("--network=none", *listener, "53") as other,
        engine.container("--network=host", *listener) as own,
    ):
        pid = engine.docker("inspect", "--format={{.State.Pid}}", other)
        # Tests that run at once each take a number. The link goes with the container.
        taken = re.findall(r"lan(\d+)@", _run("nsenter", f"--net={namespace}", "ip", "link"))
        free = [number for number in range(1, 250) if str(number) not in taken]
        number = free[int(pid) % len(free)]
        link, host = f"lan{number}", f"203.0.113.{number}"
        addresses = {name: f"{start}.{number}" for name, start in _NEIGHBOURS.items()}
        configure(
            namespace,
            f"link add {link} up type veth peer name eth0 netns {pid}",
            f"address add {host} dev {link}",
            *(f"route add {address} dev {link}" for address in addresses.values()),
        )
        configure(
            f"/proc/{pid}/ns/net",
            "link set eth0 up",
            *(f"address add {address} dev eth0" for address in addresses.values()),
            f"route add default via {host} dev eth0 onlink",
        )
        port, host_port = (until(lambda each=each: engine.docker("logs", each), "a listener") for each in (other, own))
        yield Lan(engine, namespace, addresses, port, host, host_port, (other, own))
