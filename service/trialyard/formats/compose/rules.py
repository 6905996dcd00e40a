"""Which keys of a Compose file reach beyond a sandbox. The rules fit a file as written and as resolved."""

from collections.abc import Callable, Iterator
from typing import Any

from trialyard.domain.tasks.compose import Privilege
from trialyard.formats.parsers.loose_json import table

# Older tasks mount the log folders from the host. In `main` they are plain folders, so those mounts are dropped.
LOGS_ON_HOST = "/trialyard-logs-on-host"
_NAMESPACES = ("network_mode", "pid", "ipc", "uts", "userns_mode", "cgroup")
_OWN_NAMESPACES = ("", "none", "private", "shareable", "bridge", "default")

_Found = Iterator[tuple[Privilege, str]]


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def privileges(document: dict[str, Any], is_inside: Callable[[str], bool]) -> _Found:
    for name, service in table(document, "services").items():
        yield from ((privilege, f"{name}.{key}") for privilege, key in _of_service(table(service), is_inside))
    for kind in ("secrets", "configs"):
        for name, entry in table(document, kind).items():
            if (file := table(entry).get("file")) and not is_inside(str(file)):
                yield Privilege.OUTSIDE_FILES, f"{kind}.{name}"


def _of_service(service: dict[str, Any], is_inside: Callable[[str], bool]) -> _Found:
    if str(service.get("privileged")).lower() in ("true", "yes", "y", "on"):
        yield Privilege.PRIVILEGED, "privileged"
    if any(not str(option).startswith("no-new-privileges") for option in as_list(service.get("security_opt"))):
        yield Privilege.PRIVILEGED, "security_opt"
    for key, privilege in (("cap_add", Privilege.CAPABILITIES), ("devices", Privilege.DEVICES)):
        if service.get(key):
            yield privilege, key
    for key in _NAMESPACES:
        value = str(service.get(key) or "")
        if value not in _OWN_NAMESPACES and not value.startswith(("service:", "${")):
            yield Privilege.HOST_NAMESPACES, key
    for source in map(bound_path, as_list(service.get("volumes"))):
        if source and not source.startswith(LOGS_ON_HOST) and not is_inside(source):
            yield Privilege.HOST_MOUNTS, "volumes"
    if (build := service.get("build")) is not None:
        context, dockerfile = build_paths(build)
        dockerfile = dockerfile if dockerfile.startswith("/") else f"{context}/{dockerfile}"
        if not (is_inside(context) and is_inside(dockerfile)):
            yield Privilege.OUTSIDE_FILES, "build"


def build_paths(build: object) -> tuple[str, str]:
    given = build if isinstance(build, dict) else {"context": build}
    return str(given.get("context", ".")), str(given.get("dockerfile", "Dockerfile"))


def bound_path(volume: object) -> str | None:
    if isinstance(volume, dict):
        return str(volume.get("source")) if volume.get("type") == "bind" else None
    source, colon, _ = str(volume).partition(":")
    return source if colon and source.startswith((".", "/", "~")) else None
