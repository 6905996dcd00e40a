"""The install step: the proxy's image, and the agent's files or its own image on top of the task's."""

import hashlib
import shlex
import tempfile
from functools import partial
from pathlib import Path

from trialyard.agents.packages import AgentPackage
from trialyard.domain.attempts.record import Image, Installed
from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.domain.tasks.compose import Build
from trialyard.runner.plan import Plan
from trialyard.runner.spec import AttemptSpec, RunnerConfig
from trialyard.runner.steps import RunningStep
from trialyard.sandbox.protocol import Backend, ImageSpec, InstallSpec

_DOCKERFILE = """FROM {base}
USER 0
COPY install.sh /trialyard-install.sh
RUN ["bash", "-c", "bash -eo pipefail /trialyard-install.sh && rm /trialyard-install.sh"]
USER {user}
"""


class Installer:
    def __init__(self, assignment: AttemptSpec, plan: Plan, rules: RunnerConfig, backend: Backend) -> None:
        self._assignment = assignment
        self._plan = plan
        self._rules = rules
        self._backend = backend
        self._profile = plan.profile
        self._version = assignment.pin.agent.version

    async def run(self, step: RunningStep) -> None:
        record, install = self._assignment.record, self._profile.install
        if self._plan.routes.proxied or install.has_files:
            await self.fetch_proxy_image(step)
        if install.has_files and record.proxy_image:
            record.installed = await self._files(step, record.proxy_image)
        if install.script:
            record.image = await self._on_top_of(self._plan.image, step, install.script)

    async def fetch_proxy_image(self, step: RunningStep) -> None:
        self._assignment.record.proxy_image = await self._image(step, "the proxy_image", self._rules.proxy_image)

    async def _image(
        self, step: RunningStep, what: str, source: str | Build, digest: str = "", platform: str = ""
    ) -> Image:
        spec = ImageSpec(source, digest, self._assignment.job_id, step.record.budget_sec / 2, platform)
        try:
            return await self._backend.image(spec, step.output.write, lambda **_: step.restart_clock())
        except TaskError as error:
            raise InfrastructureError(f"{what} failed: {error}") from None

    async def _files(self, step: RunningStep, tools: Image) -> Installed:
        install, attempt_id = self._profile.install, self._assignment.attempt_id
        # A Python agent brings the proxy image's Python, and so needs nothing of the task's image.
        runs_on = tools if install.pypi else self._plan.image
        look = partial(self._backend.platform, runs_on, attempt_id, with_python=bool(install.pypi))
        platform = await step.when_there_is_room(look, self._rules.pending_budget)
        package = AgentPackage(self._profile, self._version, platform)
        recipe = install.model_dump_json(exclude={"script"})
        key = "\0".join([str(package.path), recipe, tools.id if install.pypi else ""])
        fetch = partial(self._rules.packages.fetch, package)
        spec = InstallSpec(
            self._assignment.job_id, attempt_id, key, package.variant, fetch, tools, install.path, install.warm_up
        )
        return await self._backend.install(spec, step.output.write)

    async def _on_top_of(self, base: Image, step: RunningStep, script: str) -> Image:
        script = f"export TRIALYARD_AGENT_VERSION={shlex.quote(self._version)}\n{script}\n"
        with tempfile.TemporaryDirectory(dir=self._rules.scratch) as name:
            _write_context(Path(name), base, script)
            digest = hashlib.sha256(f"{base.id}\0{script}".encode()).hexdigest()
            platform = base.architecture and f"linux/{base.architecture}"
            built = await self._image(step, "the agent's install script", Build(context=name), digest, platform)
        # A Compose file may have changed the rest.
        return base.model_copy(update={"id": built.id, "name": built.name, "repo_digests": []})


def _write_context(folder: Path, base: Image, script: str) -> None:
    (folder / "install.sh").write_text(script)
    (folder / "Dockerfile").write_text(_DOCKERFILE.format(base=base.name, user="".join(base.user.split()) or "0"))
