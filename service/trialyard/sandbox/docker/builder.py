"""Builds with BuildKit, through a docker program, because the Engine API alone cannot.

There is no fallback to the legacy builder: it can turn a heredoc into an empty file.
"""

import math
import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

import anyio

from trialyard.domain.faults import FaultError, InfrastructureError, TaskError, says_disk_is_full
from trialyard.domain.tasks.compose import Build
from trialyard.domain.values import shorten
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.parsers.dockerfile import insert_after_each_from
from trialyard.sandbox import images
from trialyard.sandbox.docker.client import EngineAddress
from trialyard.sandbox.protocol import Sink
from trialyard.settings import Settings
from trialyard.system import host
from trialyard.system.outbound import OutboundConfig

_PROBE_BUDGET = 30
_START_BUDGET = 60
# From this version on, the docker program has no BuildKit client of its own.
_NEEDS_PLUGIN = 23
_SUMMARY_LINES = 12
_PRINTED_CHARACTERS = 1000

# A build reports errors only as text. What is not plainly the task's is retried as infrastructure.
_STEP_FAILED = re.compile(r"executor failed running|did not complete successfully|exit code: \d+")
_BAD_DOCKERFILE = re.compile(
    r"parse error|unknown instruction|unknown flag|failed to compute cache key|failed to calculate checksum"
    r"|failed to process|invalid reference format|failed to parse|no build stage|file with no instructions"
    r"|cannot be empty|base name .* should not be blank|unable to find user|forbidden path|circular dependency"
    r"|invalid response status 4(?!29|08)|cannot copy to non-directory|requires at least"
    r"|target stage .* could not be found",
    re.IGNORECASE,
)
NO_SUCH_PLATFORM = re.compile(
    r"no match for platform|no matching manifest|does not (match|provide) the specified platform"
)
# The containerd store adds that the repository may not exist, but the registry has not said so.
NO_LOGIN = re.compile(r"no basic auth credentials")
# The runtime's own words, when it cannot start a step's shell.
_NOT_EMULATED = re.compile(r"^(#\d+ )?[\d.]+ exec (/usr)?/bin/(ba)?sh: exec format error$", re.MULTILINE)
NO_SUCH_IMAGE = re.compile(
    r"manifest unknown|manifest for .* not found|repository does not exist|: not found"
    r"|name unknown|invalid reference format",
    re.IGNORECASE,
)
_FAULT_OF_MESSAGE: list[tuple[re.Pattern[str], type[FaultError]]] = [
    (_STEP_FAILED, TaskError),
    (_BAD_DOCKERFILE, TaskError),
    (NO_LOGIN, InfrastructureError),
    (NO_SUCH_PLATFORM, images.NoSuchPlatformError),
    (NO_SUCH_IMAGE, images.NoSuchImageError),
]


class ImageBuilder:
    """Builds images on one engine, with the operator's proxy and certificate authority."""

    def __init__(self, address: EngineAddress, settings: Settings, outbound: OutboundConfig, scratch: Path) -> None:
        self._start_budget = min(settings.housekeeping_budget_sec, _START_BUDGET)
        self._scratch = scratch
        self._env = address.client_env | {"DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}
        self._program = settings.buildx
        self._outbound = outbound
        self._command: list[str] | None = None

    async def command(self) -> list[str]:
        """Return the first of: the `buildx` setting, the buildx plugin, a standalone buildx, an older docker."""
        self._command = self._command or await self._find()
        return self._command

    async def build(self, build: Build, tag: str, labels: Mapping[str, str], output: Sink, platform: str = "") -> None:
        context, common = Path(build.context), [f"--label={name}={value}" for name, value in labels.items()]
        options = [f"--build-arg={name}={value}" for name, value in build.args.items()]
        options += [f"--target={build.target}"] if build.target else []
        with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
            dockerfile = context / build.dockerfile
            if build.dockerfile_inline:
                await anyio.Path(dockerfile := Path(scratch, "inline")).write_text(build.dockerfile_inline)
            if not await anyio.Path(dockerfile).is_file():
                raise TaskError(f"the image did not build: {context.name}/{build.dockerfile} is missing")
            if platform:
                # BuildKit would label the image with one platform, and fill it with the programs of the other.
                text = (await anyio.Path(dockerfile).read_bytes()).decode("utf-8-sig", errors="replace")
                platform = images.stated_platform(text, build.target) or platform
                common.append(f"--platform={platform}")
            if self._outbound.ca_bundle:
                ca_image = f"{tag.rpartition(':')[0]}:ca" + (platform and f"-{images.architecture_of(platform)}")
                await self._run(*self._write_ca_context(Path(scratch, "ca")), ca_image, common, output)
                dockerfile = self._write_dockerfile_with_ca(dockerfile, Path(scratch), ca_image)
            await self._run(context, dockerfile, tag, common + options, output)

    def _write_ca_context(self, folder: Path) -> tuple[Path, Path]:
        # An image of its own carries the files, so that the task's `COPY . .` does not see them.
        folder.mkdir()
        with (folder / "files.tar").open("wb") as file:
            tar = TarWriter(file)
            for path, data in self._outbound.files.items():
                tar.data(path, data)
            tar.end()
        (folder / "Dockerfile").write_text("FROM scratch\nADD files.tar /\n")
        return folder, folder / "Dockerfile"

    def _write_dockerfile_with_ca(self, original: Path, folder: Path, ca_image: str) -> Path:
        added = [f"COPY --from={ca_image} / /", *(f"ARG {k}={v}" for k, v in self._outbound.ca_env.items())]
        text = original.read_bytes().decode("utf-8-sig", errors="surrogateescape")
        dockerfile = folder / "Dockerfile"
        dockerfile.write_bytes(insert_after_each_from(text, added).encode(errors="surrogateescape"))
        if (ignores := original.with_name(f"{original.name}.dockerignore")).is_file():
            (folder / "Dockerfile.dockerignore").write_bytes(ignores.read_bytes())
        return dockerfile

    async def _run(self, context: Path, dockerfile: Path, tag: str, more: list[str], output: Sink) -> None:
        options = ["--progress=plain", "--tag", tag, "--file", str(dockerfile), *more]
        # By name alone, so that a proxy's password is on no command line.
        options += [f"--build-arg={name}" for name in self._outbound.proxy_env]
        env = self._env | self._outbound.proxy_env
        # BuildKit has read the Dockerfile at once. A wait before that is a hung engine, not a slow build.
        stalled = anyio.move_on_after(self._start_budget)

        async def forward(chunk: bytes) -> None:
            if b"DONE" in chunk:
                stalled.deadline = math.inf
            await output(chunk)

        try:
            # The image step's own deadline ends this call, and with it the process group.
            with stalled:
                command = [*await self.command(), *options, str(context)]
                result = await host.run(command, budget=math.inf, env=env, output=forward)
        except OSError as error:
            self._command = None
            raise InfrastructureError(f"cannot start the builder: {error}") from None
        if stalled.cancelled_caught:
            raise InfrastructureError(f"the engine did not begin the build within {self._start_budget:g} s")
        if not result.ok:
            raise _classify_failure(result.stdout)

    async def _find(self) -> list[str]:
        buildx = ["build", "--builder=default", "--load"]
        if self._program:
            return [str(self._program.absolute()), *buildx]
        dockers = _all_on_path("docker")
        for docker in dockers:
            if (await host.run([docker, "buildx", "version"], budget=_PROBE_BUDGET, env=self._env)).ok:
                return [docker, "buildx", *buildx]
        if standalone := _all_on_path("docker-buildx"):
            return [standalone[0], *buildx]
        for docker in dockers:
            answer = await host.run([docker, "--version"], budget=_PROBE_BUDGET, env=self._env)
            if (version := re.match(r"Docker version (\d+)", answer.stdout)) and int(version[1]) < _NEEDS_PLUGIN:
                return [docker, "build"]
        raise InfrastructureError("building needs BuildKit: install docker with its buildx plugin on the worker")


def _all_on_path(name: str) -> list[str]:
    found = (Path(folder, name) for folder in os.get_exec_path() if folder)
    return [str(path.absolute()) for path in found if os.access(path, os.X_OK) and path.is_file()]


def _classify_failure(log: str) -> FaultError:
    lines = [line for line in log.splitlines() if line.strip() and not line.startswith("View build details")]
    # Only the last line is the builder's own: the rest may be whatever a RUN step printed.
    last_line = lines[-1] if lines else "the builder printed nothing"
    summary = "\n".join(lines[-_SUMMARY_LINES:])
    if says_disk_is_full(summary):
        return InfrastructureError("the image did not build: no space left on device")
    if _NOT_EMULATED.search(log):
        return InfrastructureError(
            images.cannot_emulate("the image did not build: its base is for another architecture")
        )
    kind = next((kind for pattern, kind in _FAULT_OF_MESSAGE if pattern.search(last_line)), InfrastructureError)
    if _STEP_FAILED.search(last_line) and (printed := _last_printed(log)):
        return kind(f'the image did not build: a step failed after it printed "{printed}": {last_line}')
    return kind(f"the image did not build: {last_line}")


def _last_printed(log: str) -> str:
    """Return the last line of the step that failed, which usually has the cause."""
    step = re.search(r"^(#\d+) ERROR", log, re.MULTILINE)
    lines = re.findall(rf"^{step[1]} [\d.]+ (.*\S)", log, re.MULTILINE) if step else []
    return shorten(lines[-1], _PRINTED_CHARACTERS) if lines else ""
