"""Translates a Compose service into the Engine API's configuration of a container."""

from typing import Any

from trialyard.domain.tasks.compose import MAIN, Mount, Service
from trialyard.formats.compose.rules import as_list

_GPU = {"Driver": "nvidia", "Capabilities": [["gpu"]]}
_CONFIG = {"hostname": "Hostname", "domainname": "Domainname", "tty": "Tty", "stdin_open": "OpenStdin"}
_HOST_CONFIG = {
    "init": "Init",
    "sysctls": "Sysctls",
    "group_add": "GroupAdd",
    "cap_add": "CapAdd",
    "privileged": "Privileged",
    "security_opt": "SecurityOpt",
    "uts": "UTSMode",
    "userns_mode": "UsernsMode",
    "cgroup": "CgroupnsMode",
}
_DURATIONS = ("interval", "timeout", "start_period", "start_interval")


def gpu_requests(count: int) -> list[dict[str, Any]]:
    return [_GPU | {"Count": count}] if count else []


def overlay(base: dict[str, Any], service: Service, prefix: str, engine_cpus: float) -> dict[str, Any]:
    """Apply a service to the `base` configuration. `prefix` starts the names of the sandbox's parts.

    `base` wins on variables and name resolution, and its process limit is an upper bound.
    """
    options: dict[str, Any] = service.options
    config = base | {name: options[key] for key, name in _CONFIG.items() if key in options}
    config |= {"User": service.user, "WorkingDir": service.working_dir, "Healthcheck": _healthcheck(service)}
    programs = {"Cmd": service.command, "Entrypoint": service.entrypoint}
    config |= {name: words for name, words in programs.items() if words is not None}
    own = {entry.partition("=")[0] for entry in base["Env"]}
    config["Env"] = [*(f"{name}={value}" for name, value in service.env.items() if name not in own), *base["Env"]]

    given = base["HostConfig"]
    host = {"Dns": options.get("dns")} | given
    host |= {name: options[key] for key, name in _HOST_CONFIG.items() if key in options}
    for key, name in (("pid", "PidMode"), ("ipc", "IpcMode")):
        host[name] = shared_with(options.get(key, ""), prefix)
    if service.cpus:
        host["NanoCpus"] = int(min(service.cpus, engine_cpus) * 1e9)
    if service.memory_bytes:
        host["Memory"] = host["MemorySwap"] = service.memory_bytes
    asked = options.get("pids_limit", 0)
    extra_hosts = (entry.replace("=", ":", 1) for entry in as_list(options.get("extra_hosts")))
    host |= {
        "PidsLimit": min(asked, given["PidsLimit"]) if asked > 0 else given["PidsLimit"],
        "DeviceRequests": gpu_requests(service.gpus) or given.get("DeviceRequests"),
        "Mounts": [*given.get("Mounts", ()), *(_mount(mount, prefix) for mount in service.mounts)],
        "Tmpfs": dict(entry.partition(":")[::2] for entry in options.get("tmpfs", ())),
        "ShmSize": int(options.get("shm_size", 0)),
        "CapDrop": [*given.get("CapDrop", ()), *options.get("cap_drop", ())],
        "ExtraHosts": [*given["ExtraHosts"], *extra_hosts],
        "Ulimits": [_ulimit(name, limit) for name, limit in options.get("ulimits", {}).items()],
        "Devices": [_device(device) for device in options.get("devices", ())],
        # The engine copies no file into a read-only container.
        "ReadonlyRootfs": options.get("read_only", False) and not service.files,
    }
    return config | {"HostConfig": host}


def restart_policy(service: Service) -> dict[str, Any]:
    name, _, tries = str(service.options.get("restart", "no")).partition(":")
    # With "always", a killed service would come back when its engine restarts.
    return {"Name": "unless-stopped" if name == "always" else name, "MaximumRetryCount": int(tries or 0)}


def service_container(prefix: str, name: str) -> str:
    return prefix if name == MAIN else f"{prefix}-service-{name}"


def shared_with(mode: str, prefix: str) -> str:
    kind, _, name = mode.partition(":")
    return f"container:{service_container(prefix, name)}" if kind == "service" else mode


def _healthcheck(service: Service) -> dict[str, Any] | None:
    check: dict[str, Any] = service.healthcheck or {}
    if check.get("disable"):
        return {"Test": ["NONE"]}
    durations = {key.title().replace("_", ""): int(check[key] * 1e9) for key in _DURATIONS if key in check}
    return durations | {"Test": check.get("test"), "Retries": check.get("retries", 0)} if check else None


def _mount(mount: Mount, prefix: str) -> dict[str, Any]:
    common = {"Target": mount.target, "ReadOnly": mount.read_only}
    if mount.kind == "tmpfs":
        return common | {"Type": "tmpfs", "TmpfsOptions": {"SizeBytes": mount.size}}
    if mount.kind == "host":
        return common | {"Type": "bind", "Source": mount.source}
    source = mount.source and f"{prefix}-{mount.source}"
    options = {"NoCopy": mount.source.startswith("folder.")}
    return common | {"Type": "volume", "Source": source, "VolumeOptions": options}


def _ulimit(name: str, limit: Any) -> dict[str, Any]:
    soft, hard = (limit.get("soft", 0), limit.get("hard", 0)) if isinstance(limit, dict) else (limit, limit)
    return {"Name": name, "Soft": soft, "Hard": hard}


def _device(device: Any) -> dict[str, str]:
    keys = ("source", "target", "permissions")
    given = device if isinstance(device, dict) else dict(zip(keys, device.split(":"), strict=False))
    paths = {"PathOnHost": given["source"], "PathInContainer": given.get("target") or given["source"]}
    return paths | {"CgroupPermissions": given.get("permissions") or "rwm"}
