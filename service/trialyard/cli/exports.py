"""`trialyard export`, and the job folder of `trialyard run -o`."""

import shutil
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO
from uuid import UUID

from trialyard.cli.client import Client, connect
from trialyard.cli.folders import reserve_folder
from trialyard.cli.terminal import tell
from trialyard.domain.errors import InvalidError, TrialyardError
from trialyard.settings import Settings

_TABLES = ("csv", "jsonl")


async def export(settings: Settings, given: UUID, output: Path | None, form: str | None) -> None:
    ending = output.suffix.lower().removeprefix(".") if output else ""
    form = form or (ending if ending in _TABLES else "harbor")
    if form == "harbor" and output is None:
        raise InvalidError("Name the job folder to make with -o, or choose --format csv or jsonl")
    with reserve_folder([output]) if output and form == "harbor" else nullcontext():
        await _export(settings, given, output, form)


async def _export(settings: Settings, given: UUID, output: Path | None, form: str) -> None:
    async with connect(settings) as client:
        evaluation = await client.evaluation_of(given)
        if evaluation.finished_at is None:
            tell("warning: the evaluation is still running, so this has only the samples so far")
        with _writing(output or "stdout", evaluation.id):
            if output is None:
                await client.export(evaluation.id, sys.stdout.buffer, format=form)
            elif form == "harbor":
                await save_job_folder(client, evaluation.id, output, None)
            else:
                # Whole, or not at all.
                with tempfile.TemporaryFile() as table:
                    await client.export(evaluation.id, table, format=form)
                    table.seek(0)
                    with output.open("wb") as file:
                        shutil.copyfileobj(table, file)


async def save_job_folder(client: Client, evaluation_id: UUID, folder: Path, tasks: Path | None) -> None:
    folder = folder.resolve()  # noqa: ASYNC240
    places = {name: _spelt(path) for name, path in (("folder", folder), ("tasks", tasks)) if path}
    with _writing(folder, evaluation_id), tempfile.TemporaryFile(dir=folder.parent) as archive:
        await client.export(evaluation_id, archive, format="harbor", **places)
        archive.seek(0)
        _unpack(archive, folder)


def _spelt(path: Path) -> str:
    return bytes(path).decode(errors="replace")


def _unpack(archive: IO[bytes], folder: Path) -> None:
    with tarfile.open(fileobj=archive, mode="r:", encoding="utf-8") as tar:
        for member in tar:
            parts = member.name.split("/")[1:]
            if not parts or {"", ".", ".."} & set(parts):
                raise InvalidError(f"The server sent a file with an unsafe path: {member.name!r}")
            if member.isreg() and (content := tar.extractfile(member)):
                path = folder.joinpath(*parts)
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    shutil.copyfileobj(content, file)


@contextmanager
def _writing(target: object, evaluation_id: UUID) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        # As under `| head`.
        sys.stdout = None
    except OSError as error:
        why = f"Cannot write {error.filename or target}: {error.strerror}"
        raise TrialyardError(f"{why}. Evaluation {evaluation_id} is still stored.") from None
