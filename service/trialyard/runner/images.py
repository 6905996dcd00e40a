"""The steps that pull or build the images of a sandbox."""

import hashlib
import os
from pathlib import Path

from trialyard.domain.attempts.record import Composed, Image
from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.compose import MAIN, Build, Project, Service
from trialyard.domain.tasks.task import Environment
from trialyard.runner.context import AttemptContext, AttemptSandbox, Part
from trialyard.runner.install import Installer
from trialyard.runner.steps import RunningStep
from trialyard.sandbox.protocol import ImageSpec


class ImageSteps(Part):
    def __init__(self, bench: AttemptContext, installer: Installer) -> None:
        super().__init__(bench)
        self._installer = installer

    async def fetch(self, step: RunningStep) -> None:
        self._record.image, self._record.composed = await self._of(self._bench.main, step)
        await self._check_what_grading_needs()

    async def _check_what_grading_needs(self) -> None:
        """Now, before the agent has spent anything."""
        bench = self._bench
        for work in bench.assignment.task.stage_specs:
            for name in {each.service for each in work.artifacts} | {hook.service for hook in work.hooks}:
                if name != MAIN and name not in (self._record.composed.images if self._record.composed else ()):
                    raise TaskError(f"the Compose file has no service {name}")
            if work.separate and work.separate.compose:
                variables = self._plan.compose_variables(work.separate)
                folder = await bench.assignment.task_folder()
                bench.backend.check(project=await bench.rules.composer.read(folder, work.separate, variables))

    async def fetch_verifiers(self, step: RunningStep) -> None:
        if self._bench.grader.plan.routes.proxied:
            await self._installer.fetch_proxy_image(step)
        self._record.verifier_image, self._record.verifier_composed = await self._of(self._bench.grader, step)

    async def _of(self, box: AttemptSandbox, step: RunningStep) -> tuple[Image, Composed | None]:
        environment, folder = box.plan.task.environment, await self._bench.assignment.task_folder()
        if (project := await box.project()) is None:
            source = environment.image or Build(context=str(folder / environment.context))
            return await self._get(step, source, environment.build_digest), None
        self._bench.backend.check(project=project)
        images = await self._of_services(step, project, environment, folder)
        networked = project.services[project.network_owner(MAIN)]
        reaches_out = project.reaches_out(networked) or networked.network_mode == "host"
        composed = Composed(images=images, hosts=project.hosts, main_reaches_out=reaches_out)
        return _as_run(images[MAIN], project.services[MAIN]), composed

    async def _of_services(
        self, step: RunningStep, project: Project, environment: Environment, folder: Path
    ) -> dict[str, Image]:
        """Those that are built come first, since another service may name what they make."""
        images: dict[str, Image] = {}
        made: dict[str | None, Image] = {}
        for name, service in sorted(project.services.items(), key=lambda item: item[1].build is None):
            try:
                if service.build and not (name == MAIN and environment.image):
                    digest = self._digest(service.build, environment, folder)
                    images[name] = made[service.image] = await self._get(step, service.build, digest, service.platform)
                else:
                    source = service.image or ""
                    images[name] = made.get(source) or await self._get(step, source, "", service.platform)
            except TaskError as error:
                raise TaskError(f"the service {name}: {error}") from None
        return images

    def _digest(self, build: Build, environment: Environment, folder: Path) -> str:
        if any(map(self._plan.redactor.has_whole_secret, (*build.args.values(), build.dockerfile_inline or ""))):
            raise TaskError("a secret cannot be part of a build, because it would stay in the image")
        assert environment.compose is not None
        places = [os.path.relpath(path, folder) for path in (build.context, Path(build.context, build.dockerfile))]
        if any(place.startswith("..") for place in places):
            content = str(self._bench.assignment.job_id)
        elif all(Path(place).is_relative_to(environment.context) for place in places):
            content = environment.build_digest
        else:
            content = environment.compose.task_digest
        recipe = build.model_dump_json(exclude={"context", "dockerfile"})
        return hashlib.sha256("\0".join([content, *places, recipe]).encode()).hexdigest()

    async def _get(self, step: RunningStep, source: str | Build, digest: str, platform: str = "") -> Image:
        def begin(*, is_tasks: bool = True) -> None:
            # A slow build is the task's fault, a slow pull the registry's.
            step.overrun_is_tasks = is_tasks and isinstance(source, Build)
            step.restart_clock()

        spec = ImageSpec(source, digest, self._bench.assignment.job_id, step.record.budget_sec / 2, platform)
        return await self._bench.backend.image(spec, step.output.write, begin)


def _as_run(image: Image, main: Service) -> Image:
    """Its health is waited for with the other services'."""
    has_entrypoint = bool(main.command or (image.has_entrypoint if main.entrypoint is None else main.entrypoint))
    own = {"user": main.user or image.user, "workdir": main.working_dir or image.workdir}
    return image.model_copy(update=own | {"has_entrypoint": has_entrypoint, "has_healthcheck": False})
