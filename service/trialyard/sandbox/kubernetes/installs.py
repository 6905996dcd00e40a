"""Keeps each agent's files in an image of their own, from which a pod copies them."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path
from uuid import UUID
from weakref import WeakValueDictionary

import anyio

from trialyard.domain.attempts.record import Image, Installed
from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.domain.tasks.compose import Build
from trialyard.sandbox.images import BoundedCache
from trialyard.sandbox.kubernetes import manifests
from trialyard.sandbox.kubernetes.images import RegistryImages
from trialyard.sandbox.kubernetes.pod import Pod, PodContext
from trialyard.sandbox.labels import ATTEMPT_LABEL, INSTALLATION_LABEL
from trialyard.sandbox.protocol import AGENT_FOLDER, MACHINES, ImageSpec, InstallSpec, Platform, Sink
from trialyard.sandbox.script_texts import script_text

_DOCKERFILE = """FROM {tools} AS made
USER 0
ADD package.tar /unpacked/
COPY finish.py /
RUN mkdir -p /unpacked/package {parent} && mv /unpacked/package {folder}
RUN {finish}
RUN {warm_up}
FROM {tools}
COPY --from=made {folder} {folder}
"""
_PYTHON_VERSION = ["python3", "-Ic", "import sys; print(*sys.version_info[:2], sep='.')"]
_IS_MUSL = ["bash", "-pc", "[[ ! -e /etc/alpine-release ]] || echo musl"]


class ImageInstalls:
    def __init__(self, pods: PodContext, images: RegistryImages, installation: UUID, scratch: Path) -> None:
        self._pods = pods
        self._images = images
        self._installation = installation
        self._scratch = scratch
        self._platforms: BoundedCache[tuple[str, bool], Platform] = BoundedCache()
        self._turns: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()

    async def platform(self, image: Image, attempt_id: UUID, *, with_python: bool) -> Platform:
        async with self._turns.setdefault(image.id, anyio.Lock()):
            if (platform := self._platforms.get((image.id, with_python))) is None:
                said = await self._ask(image, attempt_id, _PYTHON_VERSION if with_python else _IS_MUSL)
                if with_python and not said[:1].isdigit():
                    raise InfrastructureError(f"the proxy_image has no python3: {said}")
                machine = MACHINES.get(image.architecture, image.architecture)
                platform = Platform(machine, python=said) if with_python else Platform(machine, musl=said == "musl")
                self._platforms.put((image.id, with_python), platform)
        return platform

    async def _ask(self, image: Image, attempt_id: UUID, command: list[str]) -> str:
        """What a command prints in a pod of that image, which has the same name for as long as it waits for room."""
        pod = Pod(self._pods, f"trialyard-{attempt_id.hex}-look")
        labels = {INSTALLATION_LABEL: str(self._installation), ATTEMPT_LABEL: str(attempt_id)}
        containers = [manifests.container("look", image.name, command)]
        manifest = manifests.pod(self._pods.settings, pod.name, labels, self._pods.client.budget, containers=containers)
        return await pod.run_to_its_end(manifest)

    async def get(self, spec: InstallSpec, output: Sink) -> Installed:
        fetched = False
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            context = Path(name, "context")

            async def prepare() -> None:
                nonlocal fetched
                fetched = True
                await output(f"Installing the agent for {spec.platform}, once for this registry\n".encode())
                archive = await spec.fetch(Path(tempfile.mkdtemp(dir=name)))
                await anyio.to_thread.run_sync(_write_context, context, archive, spec)

            digest = hashlib.sha256(f"{spec.key}\0{spec.tools.id}".encode()).hexdigest()
            wanted = ImageSpec(Build(context=str(context)), digest, spec.job_id, self._pods.client.budget)
            try:
                image = await self._images.get(wanted, output, lambda **_: None, prepare)
            except TaskError as error:
                raise InfrastructureError(f"the agent could not be installed: {error}") from None
        return Installed(handle=image.name, digest=image.id, platform=spec.platform, reused=not fetched)


def _write_context(context: Path, archive: Path, spec: InstallSpec) -> None:
    context.mkdir(exist_ok=True)
    shutil.copyfile(archive, context / "package.tar")
    (context / "finish.py").write_text(script_text("finish_install", "py"))
    (context / "Dockerfile").write_text(
        _DOCKERFILE.format(
            tools=spec.tools.name,
            folder=AGENT_FOLDER,
            parent=AGENT_FOLDER.rpartition("/")[0],
            finish=json.dumps(["python3", "-I", "/finish.py", AGENT_FOLDER, *spec.path]),
            warm_up=json.dumps([f"{AGENT_FOLDER}/python", "-c", spec.warm_up] if spec.warm_up else ["true"]),
        )
    )
