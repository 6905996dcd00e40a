"""Builds the parts of a manifest that all of Trialyard's pods share."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from trialyard.sandbox.kubernetes.client import Object
from trialyard.settings import Settings

ROLE_LABEL = "trialyard.role"
PUBLIC_LABEL = "trialyard.public"

# For what declares no size. With no request at all, the cluster would put any number on one node.
_SMALL = {"cpu": "50m", "memory": "64Mi"}
# An autoscaler must not move a running agent to save a node.
_STAYS = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false", "karpenter.sh/do-not-disrupt": "true"}
_LIMITED = "trialyard.memory-limited"


def pod(settings: Settings, name: str, labels: Mapping[str, str], lifetime: float, **spec: Any) -> Object:
    """Return a pod's manifest. The cluster counts the time for pulling images, so that is added to the lifetime."""
    common = {
        "restartPolicy": "Never",
        "activeDeadlineSeconds": min(math.ceil(lifetime + settings.pending_sec), 2**31 - 1),
        # With 0, the scheduler would give the room away while the node still counts it as taken.
        "terminationGracePeriodSeconds": 1,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "runtimeClassName": settings.kubernetes_runtime_class,
        "nodeSelector": {"kubernetes.io/os": "linux", "kubernetes.io/arch": settings.kubernetes_architecture}
        | settings.kubernetes_node_selector,
        "tolerations": settings.kubernetes_tolerations,
        "imagePullSecrets": [{"name": secret} for secret in settings.kubernetes_pull_secrets],
        "securityContext": {"seccompProfile": {"type": "RuntimeDefault"}},
    }
    limited = ",".join(each["name"] for each in spec["containers"] if "memory" in each["resources"]["limits"])
    metadata = {"name": name, "labels": dict(labels), "annotations": _STAYS | {_LIMITED: limited}}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": common | spec}


def limits_memory(found: Object, container: str) -> bool:
    """Return whether we limited the container's memory. A limit that the cluster added is not held against an agent."""
    return container in found["metadata"].get("annotations", {}).get(_LIMITED, "").split(",")


def container(
    name: str, image: str, command: Sequence[str], env: Mapping[str, str] | None = None, **more: Any
) -> Object:
    return {
        "name": name,
        "image": image,
        "command": list(map(_literal, command)),
        "env": [{"name": key, "value": _literal(value)} for key, value in (env or {}).items()],
        "workingDir": "/",
        "resources": resources(),
        "securityContext": {"runAsUser": 0, "runAsGroup": 0},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    } | more


def resources(
    cpus: float | None = None, memory_bytes: int | None = None, gpus: int = 0, *, reserved_bytes: int = 0
) -> Object:
    declared = {"cpu": cpus and f"{math.ceil(cpus * 1000)}m", "memory": memory_bytes, "nvidia.com/gpu": gpus}
    limits = {name: str(amount) for name, amount in declared.items() if amount}
    return {"requests": _SMALL | limits | ({"memory": str(reserved_bytes)} if reserved_bytes else {}), "limits": limits}


def mount(volume: str, path: str, *, read_only: bool = False) -> Object:
    return {"name": volume, "mountPath": path, "readOnly": read_only}


def scratch(name: str) -> Object:
    return {"name": name, "emptyDir": {}}


def hosts(settings: Settings) -> list[tuple[str, str]]:
    """Return the names and addresses of `extra_hosts`, less `host-gateway`, which a cluster does not have."""
    entries = (entry.partition(":")[::2] for entry in settings.extra_hosts)
    return [(name, address) for name, address in entries if address != "host-gateway"]


def _literal(text: str) -> str:
    """Escape `$(NAME)`, which the kubelet would expand."""
    return text.replace("$", "$$")
