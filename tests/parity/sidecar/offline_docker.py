"""Harbor's Docker environment, for an engine that reaches no registry. Harbor's Python imports this file."""

import os

from harbor.environments.docker.docker import DockerEnvironment

_SIDECAR = os.environ["PARITY_SIDECAR_IMAGE"]


class OfflineDocker(DockerEnvironment):
    """It differs only in the two images that Harbor would pull to restrict a network."""

    _EGRESS_CONTROL_KERNEL_PROBE_IMAGE = _SIDECAR

    async def _ensure_egress_control_sidecar_image_built(self):
        self._env_vars.egress_control_sidecar_image_name = _SIDECAR
