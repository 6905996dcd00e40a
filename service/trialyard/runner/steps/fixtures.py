"""Puts back the files that a sandbox had in the folders of the tests before the agent ran."""

import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import IO

import anyio

from trialyard.formats.archives.reader import digest
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.archives.tree import CHUNK
from trialyard.runner.attempt_sandbox import AttemptSandbox
from trialyard.runner.step_runner import RunningStep
from trialyard.sandbox.exec.downloads import copy_file
from trialyard.sandbox.protocol import FileSource, state_folder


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
