"""Harbor's `BaseEnvironment`, for a sandbox that a worker reaches and for the container of a build."""

import asyncio
import errno
import grp
import os
import pwd
import shlex
import shutil
import subprocess
import tarfile
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from harbor.environments.base import BaseEnvironment, ExecResult
from harbor.models.task.config import EnvironmentConfig
from harbor.models.trial.paths import TrialPaths

from .calls import Caller
from .protocol import STATE, AgentSpec, SandboxCall

PATHS = TrialPaths(trial_dir=Path(STATE, "trial"))
# Linux starts no program with an argument or a variable over 128 KiB, and the worker adds a little to the command.
_MAX_WORD_BYTES = 127 * 1024
_MAX_ENV_BYTES = 1024 * 1024
_PRINTED_CHARACTERS = 2000


class _Environment(BaseEnvironment):
    """A container that runs already, and that Trialyard removes."""

    def __init__(self, spec: AgentSpec) -> None:
        trial = spec.get("trial")
        name = trial["task_name"] if trial else "install"
        session = f"{name}__{trial['id'][-7:]}" if trial else name
        PATHS.agent_dir.mkdir(parents=True, exist_ok=True)
        super().__init__(Path(STATE), name, session, PATHS, EnvironmentConfig(workdir=spec["workdir"]))
        self.default_user = spec["user"]
        self.on_exec: Callable[[str, ExecResult | None], None] = lambda command, result: None
        """Told of each command, with no result if it did not end."""
        self._owner = spec["owner"]

    @staticmethod
    def type() -> str:
        return "trialyard"

    def _validate_definition(self) -> None:
        pass

    async def start(self, force_build: bool) -> None:
        pass

    async def stop(self, delete: bool) -> None:
        pass

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        """Run a line of bash. As under Harbor's Docker, its streams are merged, and a timeout leaves it running."""
        variables = {str(name): str(value) for name, value in (self._merge_env(env) or {}).items()}
        user, cwd = self._resolve_user(user), cwd and str(cwd)
        _check_startable([command + (cwd or ""), str(user)], variables)
        print("+", command[:_PRINTED_CHARACTERS], flush=True)
        result = None
        try:
            async with asyncio.timeout(timeout_sec or None):
                code, output = await self._run(command, cwd, variables, None if user is None else str(user))
            return (result := ExecResult(stdout=output.decode(errors="replace") or None, return_code=code))
        except TimeoutError:
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from None
        finally:
            self.on_exec(command, result)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        source, target = Path(source_path), _absolute(target_path)
        if str(target_path).endswith("/") or await self._as_root(f"test -d {shlex.quote(str(target))}") == 0:
            target /= source.name
        await self._put({target: await asyncio.to_thread(source.resolve, strict=True)})

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        # The folder itself is left out, so that one that exists keeps its owner and its mode.
        target, children = _absolute(target_dir), await asyncio.to_thread(os.listdir, source_dir)
        await self._as_root(f"mkdir -p {shlex.quote(str(target))}")
        await self._put({target / name: Path(source_dir, name) for name in children})

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._download(source_path, partial(_move_file, source_path, Path(target_path)))

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._download(source_dir, partial(shutil.copytree, dst=target_dir, symlinks=True, dirs_exist_ok=True))

    async def _download(self, path: str, place: Callable[[Path], object]) -> None:
        source = _absolute(path)
        with tempfile.TemporaryDirectory() as folder:
            await self._get(source, Path(folder))
            await asyncio.to_thread(place, Path(folder, source.name))

    async def _as_root(self, command: str) -> int:
        return (await self._run(command, None, {}, "0"))[0]

    def _pack(self, files: Mapping[PurePosixPath, Path], packed: Path) -> None:
        def owned(member: tarfile.TarInfo) -> tarfile.TarInfo:
            return member.replace(uid=self._owner, gid=self._owner, uname="", gname="", deep=False)

        with tarfile.open(packed, "w") as tar:
            for target, source in files.items():
                tar.add(source, str(target), filter=owned)

    @abstractmethod
    async def _run(self, command: str, cwd: str | None, env: dict[str, str], user: str | None) -> tuple[int, bytes]:
        """Return a command's exit code and output."""

    @abstractmethod
    async def _put(self, files: Mapping[PurePosixPath, Path]) -> None:
        """Copy each local file or folder to its path in the container."""

    @abstractmethod
    async def _get(self, source: PurePosixPath, folder: Path) -> None:
        """Copy a file or folder of the container into a local folder."""


class SandboxEnvironment(_Environment):
    """The attempt's sandbox. A worker carries out each call."""

    def __init__(self, spec: AgentSpec, caller: Caller) -> None:
        super().__init__(spec)
        self._caller = caller

    async def _run(self, command: str, cwd: str | None, env: dict[str, str], user: str | None) -> tuple[int, bytes]:
        async with self._caller.call(SandboxCall(kind="exec", command=command, cwd=cwd, env=env, user=user)) as (
            reply,
            output,
        ):
            return reply["code"], output.read_bytes()

    async def _put(self, files: Mapping[PurePosixPath, Path]) -> None:
        async with self._caller.call(SandboxCall(kind="upload"), partial(self._pack, files)):
            pass

    async def _get(self, source: PurePosixPath, folder: Path) -> None:
        async with self._caller.call(SandboxCall(kind="download", path=str(source))) as (_, packed):
            await asyncio.to_thread(unpack, packed, folder)


class BuildEnvironment(_Environment):
    """The container that this process runs in, as root."""

    def __init__(self, spec: AgentSpec, image_user: str, env: Mapping[str, str]) -> None:
        """`env` has the image's variables, before the driver's own are added."""
        super().__init__(spec)
        self._image_user = image_user
        self._env = dict(env)

    async def _run(self, command: str, cwd: str | None, env: dict[str, str], user: str | None) -> tuple[int, bytes]:
        identity, home = _identify(self._image_user if user is None else user)
        # The engine has set root's, unless the image has one of its own.
        own = {"HOME": home} if self._env.get("HOME") == _identify("0")[1] else {}
        # To a file, because a process that is left in the background would keep a pipe open.
        with tempfile.TemporaryFile() as output:
            process = await asyncio.create_subprocess_exec(
                shutil.which("bash") or "bash",
                "-c",
                command,
                cwd=cwd or self.task_env_config.workdir,
                env=self._env | own | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **identity,
            )
            code = await process.wait()
            output.seek(0)
            print((printed := output.read()).decode(errors="replace"), end="", flush=True)
        return code, printed

    async def _put(self, files: Mapping[PurePosixPath, Path]) -> None:
        with tempfile.NamedTemporaryFile() as packed:
            self._pack(files, Path(packed.name))
            with tarfile.open(packed.name) as tar:
                tar.extractall("/", numeric_owner=True, filter="fully_trusted")

    async def _get(self, source: PurePosixPath, folder: Path) -> None:
        copy = shutil.copytree if os.path.isdir(source) else shutil.copy  # noqa: ASYNC240, PTH112
        copy(source, folder / source.name)


def unpack(packed: Path, folder: Path) -> None:
    """Unpack a tar from the sandbox, less whatever would lead out of the folder."""

    def safe(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo | None:
        try:
            return tarfile.data_filter(member, path)
        except tarfile.FilterError:
            return None

    with tarfile.open(packed) as tar:
        tar.extractall(folder, filter=safe)


def _absolute(path: str) -> PurePosixPath:
    """Return a path of the container. As with `docker cp`, a relative one starts from the root."""
    return PurePosixPath(os.path.normpath(PurePosixPath("/", path)))


def _move_file(name: str, target: Path, copy: Path) -> None:
    if not copy.is_file():
        raise RuntimeError(f"{name} is not a regular file")
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(copy, target)


def _check_startable(words: list[str], env: Mapping[str, str]) -> None:
    """Raise what starting such a process would. The engine's refusal would look like a fault of the engine."""
    assignments = [f"{name}={value}".encode() for name, value in env.items()]
    every = [*map(str.encode, words), *assignments]
    if any(b"\0" in word for word in every) or any(not name or "=" in name for name in env):
        raise ValueError("embedded null byte, or illegal environment variable name")
    if max(map(len, every)) > _MAX_WORD_BYTES or sum(map(len, assignments)) > _MAX_ENV_BYTES:
        raise OSError(errno.E2BIG, os.strerror(errno.E2BIG))


def _identify(user: str) -> tuple[dict[str, Any], str]:
    """Return the arguments that start a process as USER[:GROUP], and its home, by the rules of container runtimes."""
    name, _, group = (user or "0").partition(":")
    entry = next((each for each in pwd.getpwall() if name in (each.pw_name, str(each.pw_uid))), None)
    uid, gid, home = (entry.pw_uid, entry.pw_gid, entry.pw_dir) if entry else (int(name.replace("root", "0")), 0, "/")
    gid = (int(group) if group.isdigit() else grp.getgrnam(group).gr_gid) if group else gid
    others = os.getgrouplist(entry.pw_name, gid) if entry and not group else []
    return {"user": uid, "group": gid, "extra_groups": others}, home
