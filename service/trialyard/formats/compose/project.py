"""Turns what `docker compose config` prints into a project. A key that is not run as written is refused by name."""

import posixpath
import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path, PurePosixPath
from typing import Any

from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.compose import (
    MAIN,
    Build,
    Mount,
    Privilege,
    Project,
    Service,
    ServiceFile,
    describe_refused,
)
from trialyard.formats.compose.rules import LOGS_ON_HOST, privileges
from trialyard.formats.parsers.loose_json import map_strings, table

MAX_SERVICES = 12
_MAX_NETWORKS = 8
_READ = {
    *("image", "build", "command", "entrypoint", "environment", "user", "working_dir", "depends_on", "networks"),
    *("network_mode", "links", "container_name", "volumes", "secrets", "configs", "cpus", "mem_limit", "gpus"),
    *("deploy", "healthcheck", "platform"),
}
_PASSED_ON = {
    *("hostname", "domainname", "tty", "stdin_open", "init", "restart", "read_only", "tmpfs", "shm_size", "sysctls"),
    *("ulimits", "extra_hosts", "dns", "group_add", "pids_limit", "cap_drop", "cap_add", "privileged", "devices"),
    *("security_opt", "pid", "ipc", "uts", "userns_mode", "cgroup"),
}
# None changes what a service does, and a published port would collide with another trial's.
_IGNORED = {
    *("ports", "expose", "labels", "label_file", "env_file", "logging", "pull_policy", "profiles", "attach"),
    *("stop_signal", "stop_grace_period", "annotations", "develop", "mem_reservation", "memswap_limit", "cpu_shares"),
}
_IGNORED_IN_BUILD = {"labels", "tags", "cache_from", "cache_to", "no_cache", "pull", "platforms", "shm_size"}
_OWN_FOLDERS = ("/tests", "/solution", "/logs/agent", "/logs/verifier")
_KEEPS_ALIVE = re.compile(r"((/bin/)?(ba)?sh -c )?(sleep (infinity|inf)|tail -f /dev/null)")
_SECONDS = {"h": 3600, "m": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "µs": 1e-6, "ns": 1e-9}


def read_project(printed: dict[str, Any], task_folder: Path, allowed: list[Privilege]) -> Project:
    """Return the project, or raise TaskError if it uses what is unsupported or not allowed."""
    reader = _Reader(map_strings(printed, lambda text: text.replace("$$", "$")), task_folder.resolve())
    if refused := describe_refused(dict(privileges(reader.document, reader.is_inside)), allowed):
        raise TaskError(f"the Compose file {refused}")
    return reader.project()


def _refuse(place: str, keys: object) -> None:
    if keys:
        named = ", ".join(f"{place}.{key}" for key in sorted(keys)) if isinstance(keys, set) else place
        raise TaskError(f"the Compose file has {named}, which is not supported")


def _set_keys(given: object) -> set[str]:
    return {key for key, value in table(given).items() if value and not key.startswith("x-")}


def unsupported_keys(service: object) -> set[str]:
    return _set_keys(service) - _READ - _PASSED_ON - _IGNORED


class _Reader:
    def __init__(self, document: dict[str, Any], root: Path) -> None:
        self.document = document
        self._root = root
        self._services: dict[str, dict[str, Any]] = document.get("services") or {}
        self._volumes: dict[str, str | None] = dict.fromkeys(document.get("volumes", ()))

    def is_inside(self, path: str) -> bool:
        return path.startswith("/") and Path(path).resolve().is_relative_to(self._root)

    def project(self) -> Project:
        networks = self.document.get("networks", {})
        _refuse("a profile for main", MAIN not in self._services)
        _refuse(f"more than {MAX_SERVICES} services", len(self._services) > MAX_SERVICES)
        _refuse(f"more than {_MAX_NETWORKS} networks", len(networks) > _MAX_NETWORKS)
        for kind, usual, driver in (("networks", {"internal", "attachable"}, "bridge"), ("volumes", set(), "local")):
            for name, entry in self.document.get(kind, {}).items():
                plain = {"name", "labels", *usual, *(["driver"] if entry.get("driver") == driver else [])}
                _refuse(f"{kind}.{name}", _set_keys(entry) - plain)
        services = {name: self._service(name, given) for name, given in self._services.items()}
        try:
            TopologicalSorter({name: service.depends_on for name, service in services.items()}).prepare()
        except CycleError:
            raise TaskError("the Compose file has services that wait for each other") from None
        internal = {name for name, network in networks.items() if network.get("internal")}
        return Project(services=services, internal_networks=internal, volumes=self._volumes)

    def _service(self, name: str, given: dict[str, Any]) -> Service:
        deploy, build = given.get("deploy", {}), given.get("build")
        _refuse(name, unsupported_keys(given))
        _refuse(f"{name}.build", _set_keys(build) - Build.model_fields.keys() - _IGNORED_IN_BUILD)
        _refuse(f"{name}.deploy.replicas", deploy.get("replicas", 1) != 1)
        _refuse(f"{name}.build.context as a URL", build and not build["context"].startswith("/"))
        mode = given.get("network_mode")
        _refuse(f"{name}.read_only", name == MAIN and given.get("read_only"))
        depends_on = given.get("depends_on", {})
        kind, _, owner = str(mode).partition(":")
        if kind == "service":
            _refuse(f"{name}.network_mode with an absent service", owner not in self._services)
            # Not every version of Compose adds this itself.
            depends_on = {owner: {}} | depends_on
        command, resources = given.get("command"), deploy.get("resources", {})
        limits = resources.get("limits", {})
        gpus = [*given.get("gpus", []), *resources.get("reservations", {}).get("devices", [])]
        mounts, files = self._mounts(name, given)
        files += self._secrets_and_configs(name, given)
        _refuse_hidden(name, given, mounts, files)
        return Service(
            image=given.get("image"),
            build=build and Build(**build | {"args": _texts(build.get("args"))}),
            platform=given.get("platform") or _sole_platform(table(build).get("platforms", [])),
            command=None if name == MAIN and _KEEPS_ALIVE.fullmatch(" ".join(command or ())) else command,
            entrypoint=given.get("entrypoint"),
            env=_texts(given.get("environment")),
            user=given.get("user", ""),
            working_dir=given.get("working_dir", ""),
            depends_on={other: how for other, how in depends_on.items() if other in self._services},
            networks=self._networks(name, given),
            network_mode=None if mode in ("bridge", "default") else mode,
            mounts=mounts,
            files=files,
            cpus=given.get("cpus") or limits.get("cpus"),
            memory_bytes=given.get("mem_limit") or limits.get("memory"),
            gpus=gpus[0].get("count") or len(gpus[0].get("device_ids", ())) or -1 if gpus else 0,
            healthcheck=given.get("healthcheck")
            and {key: _in_seconds(value) for key, value in given["healthcheck"].items()},
            options={key: value for key, value in given.items() if key in _PASSED_ON} | _restart(deploy),
        )

    def _networks(self, name: str, given: dict[str, Any]) -> dict[str, list[str]]:
        links = [link.partition(":") for other in self._services.values() for link in other.get("links", ())]
        names = [name, given.get("container_name"), given.get("hostname")]
        names += [alias for to, _, alias in links if to == name]
        is_bridged = given.get("network_mode") in ("bridge", "default")
        joined = given.get("networks") or ({"default": None} if is_bridged else {})
        for network, how in joined.items():
            # A fixed address would collide with another trial's.
            _refuse(f"{name}.networks.{network}", _set_keys(how) - {"aliases", "priority"})
        return {
            network: list(dict.fromkeys(filter(None, [*names, *table(how).get("aliases", ())])))
            for network, how in joined.items()
        }

    def _mounts(self, name: str, given: dict[str, Any]) -> tuple[list[Mount], list[ServiceFile]]:
        # A worker mounts no path of its own, so a task's folder becomes a volume and its file a copy.
        mounts, files = [], []
        for volume in given.get("volumes", ()):
            kind, source = volume["type"], volume.get("source", "")
            _refuse(f"a volume of the type {kind} in {name}", kind not in ("volume", "bind", "tmpfs"))
            _refuse(f"{name}.volumes.volume", _set_keys(volume.get("volume")) - {"nocopy"})
            if source.startswith(LOGS_ON_HOST):
                in_place = name == MAIN and volume["target"] == source.replace(LOGS_ON_HOST, "/logs")
                _refuse(f"a mount of the logs at {volume['target']} in {name}", not in_place)
            elif kind == "bind" and self.is_inside(source) and Path(source).is_file():
                files.append(ServiceFile(target=volume["target"], source=source))
            else:
                if kind == "bind":
                    kind, source = ("volume", self._volume_for(source)) if self.is_inside(source) else ("host", source)
                size = table(volume, "tmpfs").get("size", 0)
                mounts.append(Mount(**volume | {"kind": kind, "source": source, "size": size}))
        return mounts, files

    def _volume_for(self, folder: str) -> str:
        name = next((name for name, known in self._volumes.items() if known == folder), f"folder.{len(self._volumes)}")
        self._volumes[name] = folder
        return name

    def _secrets_and_configs(self, name: str, given: dict[str, Any]) -> list[ServiceFile]:
        files = []
        for kind, folder in (("secrets", "/run/secrets"), ("configs", "/")):
            for use in given.get(kind, ()):
                entry = self.document[kind][use["source"]]
                _refuse(f"{kind}.{use['source']}", _set_keys(entry) - {"name", "labels", "file", "content"})
                if "file" in entry and not Path(entry["file"]).is_file():
                    raise TaskError(f"the file of {kind}.{use['source']}, which {name} uses, is missing")
                target = posixpath.join(folder, use.get("target") or use["source"])
                # Some versions of Compose print a number, and others octal text.
                mode = use.get("mode", 0)
                executable = bool((int(mode, 8) if isinstance(mode, str) else mode) & 0o100)
                source, content = entry.get("file"), entry.get("content", "")
                files.append(ServiceFile(target=target, source=source, content=content, executable=executable))
        return files


def _refuse_hidden(name: str, given: dict[str, Any], mounts: list[Mount], files: list[ServiceFile]) -> None:
    # Files are copied in, not mounted, so they cannot go where a mount would hide or refuse them.
    closed = [mount.target for mount in mounts if mount.read_only or mount.kind == "tmpfs"]
    closed += [entry.partition(":")[0] for entry in given.get("tmpfs", ())]
    for folder in closed:
        for path in [*(file.target for file in files), *(_OWN_FOLDERS if name == MAIN else ())]:
            _refuse(f"a read-only or tmpfs mount over {path} in {name}", PurePosixPath(path).is_relative_to(folder))


def _restart(deploy: dict[str, Any]) -> dict[str, str]:
    if not (policy := deploy.get("restart_policy")):
        return {}
    names = {"none": "no", "on-failure": f"on-failure:{policy.get('max_attempts', 0)}"}
    return {"restart": names.get(policy.get("condition"), "always")}


def _sole_platform(platforms: list[str]) -> str:
    # A build for several platforms leaves the choice to the engine.
    return platforms[0] if len(platforms) == 1 else ""


def _texts(variables: object) -> dict[str, str]:
    return {name: str(value) for name, value in table(variables).items() if value is not None}


def _in_seconds(value: Any) -> Any:
    parts = re.findall(r"([\d.]+)([a-zµ]+)", value) if isinstance(value, str) else None
    return sum(float(number) * _SECONDS[unit] for number, unit in parts) if parts else value
