"""What the `probe` agent finds: for each way out of a sandbox, whether it is open."""

from collections.abc import Collection
from enum import StrEnum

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
