"""What an attempt may reach, and what it tried to."""

from typing import Literal

from pydantic import Field

from trialyard.domain.tasks.task import Network
from trialyard.domain.values import Value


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
