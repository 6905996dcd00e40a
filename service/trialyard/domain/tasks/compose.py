"""A Compose task's services, as `docker compose config` has resolved them."""

from enum import StrEnum
from typing import Literal

from pydantic import Field, JsonValue

from trialyard.domain.values import Value

MAIN = "main"
MAX_LIMIT = 200
"""The longest limit that is read, such as `${DB_MEMORY:-2g}`."""


class Privilege(StrEnum):
    """A Compose feature that reaches beyond the sandbox. An operator can allow each one."""

    PRIVILEGED = "privileged"
    HOST_MOUNTS = "host-mounts"
    HOST_NAMESPACES = "host-namespaces"
    DEVICES = "devices"
    CAPABILITIES = "capabilities"
    OUTSIDE_FILES = "outside-files"


RequiredPrivileges = dict[Privilege, str]
"""For each privilege, the key of the Compose file that asks for it."""


def describe_refused(needs: RequiredPrivileges, allowed: list[Privilege]) -> str | None:
    refused = [f"{privilege} ({place})" for privilege, place in needs.items() if privilege not in allowed]
    return f"needs {' and '.join(refused)}, which the compose_allow setting does not allow" if refused else None


class Limits(Value):
    """A service's limits as they are written, so perhaps with variables. Empty for none."""

    cpus: str = ""
    memory: str = ""


class Compose(Value):
    """What can be read from a Compose file before its variables are filled in."""

    needs: RequiredPrivileges = Field(default_factory=dict)
    task_digest: str
    limits: dict[str, Limits] = Field(default_factory=dict)  # By service, for those that state any.
    limit_variables: dict[str, str] = Field(default_factory=dict)
    """What the task's `.env` says of the variables in those limits."""


class Build(Value):
    """How a service's image is built."""

    context: str
    dockerfile: str = "Dockerfile"
    dockerfile_inline: str | None = None
    args: dict[str, str] = Field(default_factory=dict, repr=False)
    target: str | None = None


class Mount(Value):
    """A volume, tmpfs or host path that is mounted in a service."""

    kind: Literal["volume", "tmpfs", "host"]
    source: str = ""
    target: str
    read_only: bool = False
    size: int = 0


class ServiceFile(Value):
    """A file that is copied into a service before it starts: one of the task's, or literal text."""

    target: str
    source: str | None = None
    content: str = Field(default="", repr=False)
    executable: bool = False


class Dependency(Value):
    """The state that a service waits for another to reach."""

    condition: Literal["service_started", "service_healthy", "service_completed_successfully"] = "service_started"


class Service(Value):
    """One container of a Compose project."""

    image: str | None = None
    build: Build | None = None
    platform: str = ""
    command: list[str] | None = Field(default=None, repr=False)
    entrypoint: list[str] | None = Field(default=None, repr=False)
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    user: str = ""
    working_dir: str = ""
    depends_on: dict[str, Dependency] = Field(default_factory=dict)
    networks: dict[str, list[str]] = Field(default_factory=dict)  # Its host names on each network.
    network_mode: str | None = None
    mounts: list[Mount] = Field(default_factory=list)
    files: list[ServiceFile] = Field(default_factory=list)
    cpus: float | None = None
    memory_bytes: int | None = None
    gpus: int = 0  # -1 for all.
    healthcheck: dict[str, JsonValue] | None = None
    options: dict[str, JsonValue] = Field(default_factory=dict)
    """The other keys that a back end passes on, under their Compose names."""


class Project(Value):
    """The services, networks and volumes of a resolved Compose file."""

    services: dict[str, Service]
    internal_networks: set[str]
    volumes: dict[str, str | None]  # The task's folder that each volume is filled from, if any.

    @property
    def hosts(self) -> list[str]:
        aliases = (names for service in self.services.values() for names in service.networks.values())
        return sorted(set().union(*aliases))

    def network_owner(self, name: str) -> str:
        """Return the service whose network namespace `name` runs in, which is usually `name` itself."""
        kind, _, other = (self.services[name].network_mode or "").partition(":")
        return self.network_owner(other) if kind == "service" else name

    def reaches_out(self, service: Service) -> bool:
        return bool(service.networks.keys() - self.internal_networks)
