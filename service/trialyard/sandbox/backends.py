"""Opens the back end that the settings name."""

from contextlib import AbstractAsyncContextManager
from importlib.util import find_spec
from pathlib import Path
from uuid import UUID

from trialyard.domain.errors import SetupError
from trialyard.sandbox.docker import backend as docker
from trialyard.sandbox.protocol import Backend, ResolvedImages
from trialyard.settings import Settings
from trialyard.system.outbound import OutboundConfig

NEEDS = {
    "docker": ("a Docker engine", "Start Docker, or set DOCKER_HOST."),
    "kubernetes": ("a Kubernetes cluster", "Check KUBECONFIG and the kubernetes_namespace setting."),
}


def open_backend(
    settings: Settings,
    installation: UUID,
    outbound: OutboundConfig,
    scratch: Path,
    resolved: ResolvedImages | None = None,
) -> AbstractAsyncContextManager[Backend]:
    if settings.backend == "docker":
        return docker.open_backend(settings, installation, outbound, scratch)
    if find_spec("kubernetes_asyncio") is None:
        raise SetupError("The Kubernetes back end is an extra: install Trialyard with `pip install '.[kubernetes]'`")
    from trialyard.sandbox.kubernetes import backend as kubernetes

    return kubernetes.open_backend(settings, installation, outbound, scratch, resolved)
