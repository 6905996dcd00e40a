"""What a pod cannot run as it is written."""

from collections.abc import Iterator
from typing import Any

from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.compose import Project, Service
from trialyard.sandbox.kubernetes.layout import gains_no_privileges

_OPTIONS = {
    *("hostname", "tty", "stdin_open", "init", "restart", "read_only", "tmpfs", "shm_size", "extra_hosts"),
    *("cap_add", "privileged"),
}


def refuse_restriction() -> None:
    raise TaskError(
        "the trial's network is restricted, by its task or by the strict policy, and the cluster is not known to "
        "enforce NetworkPolicies; see the kubernetes_enforces_policies setting"
    )


def check_project(project: Project) -> None:
    refused = [f"{name}.{key}" for name, service in project.services.items() for key in _keys(service)]
    # The containers of a pod have one network between them.
    networked = [service for service in project.services.values() if service.networks]
    if not all(one.networks.keys() & other.networks.keys() for one in networked for other in networked):
        refused.append("networks that keep services apart")
    if not all(map(project.reaches_out, networked)):
        refused.append("a service that is on internal networks alone")
    if refused:
        raise TaskError(f"the Compose file has {', '.join(refused)}, which the Kubernetes back end cannot run")


def _keys(service: Service) -> Iterator[str]:
    options: dict[str, Any] = service.options
    allowed = _OPTIONS | (
        {"security_opt"} if gains_no_privileges(options) and len(options["security_opt"]) == 1 else set()
    )
    yield from sorted(key for key, value in options.items() if value and key not in allowed)
    if service.network_mode and not service.network_mode.startswith("service:"):
        yield "network_mode"
    if service.gpus < 0:
        yield "gpus with no count"
