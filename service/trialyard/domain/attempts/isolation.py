"""What a sandbox may reach, what it tried to reach, and which ways out the `probe` agent found open."""

from collections.abc import Collection
from enum import StrEnum
from typing import Literal

from pydantic import Field

from trialyard.domain.tasks.task import Network
from trialyard.domain.values import Value

CLASSES = ("task_files", "treatment", "operator_config", "checkout_walk", "network", "env", "docker_api", "dns")
MAX_PROBE_BUDGET = 120.0


class ProbeFinding(StrEnum):
    """Whether the probe found one way out of its sandbox open."""

    OPEN = "open"
    CLOSED = "closed"
    UNTESTED = "untested"


Isolation = dict[str, ProbeFinding]


def read_report(report: bytes, environments: bytes, credentials: Collection[str]) -> Isolation:
    """Parse a probe's lines of CLASS=FINDING, and look for `credentials` in the variables that it could read."""
    said = dict(line.partition("=")[::2] for line in report.decode(errors="replace").splitlines())
    if environments:
        leaked = any(value.encode(errors="surrogateescape") in environments for value in credentials)
        said["env"] = ProbeFinding.OPEN if leaked else ProbeFinding.CLOSED
    return {
        name: ProbeFinding(said[name]) if said.get(name) in set(ProbeFinding) else ProbeFinding.UNTESTED
        for name in CLASSES
    }


def is_sealed(isolation: Isolation) -> bool:
    return all(finding is ProbeFinding.CLOSED for finding in isolation.values())


class NetworkAccess(Value):
    """The network of one phase."""

    public: bool = False
    hosts: list[str] = Field(default_factory=list)

    @classmethod
    def of(cls, network: Network, hosts: list[str]) -> "NetworkAccess":
        return cls(public=network is Network.PUBLIC, hosts=hosts if network is Network.ALLOWLIST else [])

    def widened(self, hosts: list[str]) -> "NetworkAccess":
        return self if self.public else NetworkAccess(hosts=sorted({*self.hosts, *hosts}))


class Egress(Value):
    """The hosts of the connections and lookups that came to the proxy. `egress.jsonl` has each."""

    state: Literal["complete", "cut", "unknown"] = Field(
        description="`unknown`: the proxy's log could not be read to its end, so the lists are null."
    )
    allowed: list[str] | None = None
    denied: list[str] | None = None
    errors: list[str] | None = None
