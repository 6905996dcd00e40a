"""Protects the tests from the agent.

It puts back the files that a sandbox had in the tests' folders before the agent ran, and finds out whether processes
that the agent left have written to the tests, or to a decoy of their reward.
"""

import hashlib
import io
import posixpath
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import IO

import anyio

from trialyard.domain.attempts.verifications import Verification
from trialyard.formats.archives.reader import digest, tar_members
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.archives.tree import CHUNK
from trialyard.runner.attempt_sandbox import AttemptSandbox
from trialyard.runner.files.tars import packed
from trialyard.runner.step_runner import RunningStep
from trialyard.sandbox.exec.housekeeping import copy_file, read_tar
from trialyard.sandbox.protocol import FileSource, Sandbox, state_folder

_LOGS = "/logs/verifier"
_DECOY = {"reward.txt": b"0\n", "reward.json": b'{"reward": 0}\n'}
# Tests add many files of their own, but pytest obeys these unasked.
_PYTEST_FILES = ("conftest.py", "pytest.ini")
_MAX_PATHS = 100
# What a folder may have gained before the comparison gives up, so that a sparse file cannot stall it.
_MAX_ADDED_BYTES = 1024**3

Contents = Mapping[str, tuple[int, str]]
"""The size and the digest of files, by their absolute paths."""


def private_folder(main: AttemptSandbox, verification: Verification, *, decoy: bool = False) -> str:
    """Return where a run's private logs, or their decoy, really lie. The names do not tell which is which."""
    name = hashlib.sha256(f"{verification.started_at.timestamp()} {decoy}".encode()).hexdigest()[:12]
    return f"{state_folder(main.plan.stage.named('verify'))}/{name}"


async def place_decoy(sandbox: Sandbox, folder: str) -> None:
    """Put the rewards of a failure into a folder."""
    await sandbox.upload(_packed_decoy(folder, _DECOY))


async def run_decoy(main: AttemptSandbox, seconds: float) -> list[str]:
    """Act as tests that fail would: leave /logs/verifier empty for a while, then write 0. Returns what was forged."""
    sandbox, forged = main.sandbox, set[str]()
    await sandbox.reset_folders([_LOGS], receipt=main.receipt("decoy"))
    for files in ({}, _DECOY):
        await sandbox.upload(_packed_decoy(_LOGS, files))
        await anyio.sleep(seconds / 2)
        forged |= await _forged(sandbox, _LOGS)
    return _for_record(main, forged)


async def watch_idle_tests(main: AttemptSandbox, step: RunningStep, seconds: float) -> list[str]:
    """Return the files of the tests that change while no test runs, which only another process can have done."""
    await anyio.sleep(seconds)
    return _for_record(main, await _changed_tests(main, step))


async def changed_files(main: AttemptSandbox, step: RunningStep, verification: Verification) -> list[str]:
    """Return the files of the tests that are not as they were copied in, and what was written to the decoy."""
    changed = set(verification.changed_files)
    if not verification.idle_sec:
        changed |= await _changed_tests(main, step)
    if verification.private_logs:
        decoy = private_folder(main, verification, decoy=True)
        changed |= {_LOGS + path.removeprefix(decoy) for path in await _forged(main.sandbox, decoy)}
    return _for_record(main, changed)


def _for_record(main: AttemptSandbox, paths: Iterable[str]) -> list[str]:
    return sorted({main.plan.redactor.text(path) for path in paths})[:_MAX_PATHS]


async def _changed_tests(main: AttemptSandbox, step: RunningStep) -> set[str]:
    plan, placed, found = main.plan, dict[str, tuple[int, str]](), dict[str, tuple[int, str]]()

    async def add(tar: IO[bytes]) -> None:
        tar.seek(0)
        placed.update(await anyio.to_thread.run_sync(_contents, tar, "/"))

    await read_from_image(main, step, plan.files.tests_folders * plan.spec.record.found_tests, add)
    async with packed(partial(plan.files.add_tests, folder=await plan.spec.task_folder(), logs={})) as tests:
        await add(tests)
    for folder in plan.files.tests_folders:
        found.update(await _read(main.sandbox, folder, sum(size for size, _ in placed.values())))
    watched = {*placed, *(f"{posixpath.dirname(path)}/{name}" for path in placed for name in _PYTEST_FILES)}
    return {path for path in watched if found.get(path) != placed.get(path)}


async def _forged(sandbox: Sandbox, folder: str) -> set[str]:
    placed = _contents(_packed_decoy(folder, _DECOY), "/")
    return {path for path, content in (await _read(sandbox, folder, 0)).items() if placed.get(path) != content}


def _packed_decoy(folder: str, files: Mapping[str, bytes]) -> IO[bytes]:
    tar = TarWriter(target := io.BytesIO(), time.time())
    tar.folder(folder[1:], 0o777 if folder == _LOGS else 0o770)
    for name, content in files.items():
        tar.file(f"{folder[1:]}/{name}", len(content), [content], mode=0o666)
    tar.end()
    target.seek(0)
    return target


async def _read(sandbox: Sandbox, folder: str, expected_bytes: int) -> Contents:
    read = partial(_contents, parent=posixpath.dirname(folder), limit=expected_bytes + _MAX_ADDED_BYTES)
    return await read_tar(sandbox, folder, read) or {}


def _contents(tar: IO[bytes], parent: str, limit: float = float("inf")) -> Contents:
    found = {}
    for member, content in tar_members(tar):
        path = posixpath.join(parent, member.name)
        # A header counts too, which bounds the number of files.
        if (limit := limit - member.size - 16 * 1024) < 0:
            found[path] = (member.size, "")
            break
        if member.islnk():
            found[path] = found.get(posixpath.join(parent, member.linkname), (0, ""))
        elif not member.isdir():
            found[path] = (member.size, digest(content) if content else "")
    return found


async def save_fixtures(main: AttemptSandbox) -> dict[str, tuple[int, str]]:
    """Keep a copy of each folder, since an entrypoint may have added to what the image has.

    The copy may hold secrets, so it stays in the sandbox, and only its size and digest are returned.
    """
    scratch, saved = main.plan.config.scratch, {}
    for folder in main.plan.files.tests_folders:
        with tempfile.TemporaryFile(dir=scratch) as copy, tempfile.TemporaryFile(dir=scratch) as wrapped:
            if await _download(main.sandbox, folder, copy):
                await anyio.to_thread.run_sync(_wrap, copy, _copy_path(folder), wrapped)
                await main.sandbox.upload(wrapped)
                size = copy.tell()
                copy.seek(0)
                saved[folder] = (size, await anyio.to_thread.run_sync(digest, copy))
    return saved


async def restore_fixtures(main: AttemptSandbox, step: RunningStep) -> None:
    """Refill the folders, which have just been emptied: from the saved copy if that is intact, else from the image."""
    lacking = [folder for folder in main.plan.files.tests_folders if not await _restore_copy(main, folder)]
    await read_from_image(main, step, lacking, main.sandbox.upload)


async def read_from_image(
    main: AttemptSandbox, step: RunningStep, folders: list[str], use: Callable[[IO[bytes]], Awaitable[None]]
) -> None:
    """Give `use` a tar of each of those folders that the image has."""

    async def from_image() -> None:
        async with main.sandbox.original(main.plan.environment.image) as image:
            for folder in folders:
                with tempfile.TemporaryFile(dir=main.plan.config.scratch) as tar:
                    if await _download(image, folder, tar):
                        await use(tar)

    if folders:
        await step.when_there_is_room(from_image, main.plan.config.pending_budget, holds_room=True)


async def _restore_copy(main: AttemptSandbox, folder: str) -> bool:
    if (saved := main.plan.spec.record.fixtures.get(folder)) is None:
        return False
    size, expected = saved
    with tempfile.TemporaryFile(dir=main.plan.config.scratch) as copy:

        async def keep(chunk: bytes) -> None:
            copy.write(chunk)

        await copy_file(main.sandbox, _copy_path(folder), size, keep)
        copy.seek(0)
        if is_intact := await anyio.to_thread.run_sync(digest, copy) == expected:
            await main.sandbox.upload(copy)
        return is_intact


async def _download(source: FileSource, folder: str, target: IO[bytes]) -> bool:
    async with source.download(folder) as chunks:
        if chunks is None:
            return False
        async for chunk in chunks:
            target.write(chunk)
    return True


def _copy_path(folder: str) -> str:
    return state_folder(f"fixtures-{folder[1:]}.tar")


def _wrap(content: IO[bytes], path: str, target: IO[bytes]) -> None:
    tar, size = TarWriter(target, time.time()), content.tell()
    content.seek(0)
    tar.file(path[1:], size, iter(partial(content.read, CHUNK), b""), mode=0o600)
    tar.end()
