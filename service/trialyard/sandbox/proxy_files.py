"""What a back end needs to run the egress proxy in a stock Python image."""

import io
import json
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import certifi
import h11

from trialyard import egress
from trialyard.domain.tasks.hosts import METADATA_RANGES
from trialyard.egress.commands import COMMAND_VARIABLE, CONTROL_SOCKET, AddressRanges, ProxyCommand
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.sandbox.destinations import Range, operators_hosts
from trialyard.settings import Settings

FOLDER = "/opt/trialyard"
MEMORY_MB = 2048
# A command is in a variable of this one process, so that a key is in no file and in no container's configuration.
SEND = ("python3", "-ISB", f"{FOLDER}/egress/send.py", CONTROL_SOCKET, COMMAND_VARIABLE)


@cache
def packed(ca_bundle: bytes | None) -> bytes:
    """Return a tar with the proxy's source, h11 and the certificates to trust."""
    packed = io.BytesIO()
    tar = TarWriter(packed)
    for name, module in (("egress", egress), ("h11", h11)):
        root = Path(module.__file__ or "").parent
        sources = {Path(FOLDER[1:], name, path.relative_to(root)): path for path in sorted(root.rglob("*.py"))}
        for folder in sorted({target.parent for target in sources}):
            tar.folder(str(folder))
        for target, path in sources.items():
            tar.data(str(target), path.read_bytes())
    tar.data(f"{FOLDER[1:]}/egress/ca.pem", ca_bundle or certifi.contents().encode())
    tar.end()
    return packed.getvalue()


def limits(settings: Settings, private: Iterable[Range | str]) -> str:
    """Return the argument that tells a proxy which addresses are not public."""
    metadata, opened = list(map(str, METADATA_RANGES)), operators_hosts(settings)
    return json.dumps(AddressRanges(private=list(map(str, private)), metadata=metadata, opened=opened))


def is_harmless(command: ProxyCommand) -> bool:
    """Return whether a command can be sent without the lease: it does no harm even from a replaced worker."""
    return command.keys() <= {"revoke", "stage", "allowance"}
