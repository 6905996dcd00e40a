"""`trialyard import` and `trialyard evaluations`."""

import gzip
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import IO, cast
from uuid import UUID

from trialyard.cli.benchmarks import split_ref
from trialyard.cli.client import connect, is_remote
from trialyard.cli.report import print_evaluation, show_reward
from trialyard.cli.terminal import print_table, warn
from trialyard.domain.errors import InvalidError, NotFoundError
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.resources import Page
from trialyard.formats.imports.files import pack_job
from trialyard.settings import MIB, Settings


async def import_job(
    settings: Settings,
    path: Path,
    benchmark: str,
    name: str | None,
    reward_key: str | None,
    *,
    ignore_checksums: bool,
    as_json: bool,
) -> None:
    split_ref(benchmark)
    params = {"benchmark": benchmark, "ignore_checksums": ignore_checksums} | ({"name": name} if name else {})
    params |= {} if reward_key is None else {"reward_key": reward_key}
    with _packed(path, compress=is_remote(settings)) as archive:
        async with connect(settings) as client:
            try:
                filed = await client.import_job(archive, params)
            except NotFoundError as error:
                raise InvalidError(f"{error}\nPush it first, or leave out @REF to import without a pin") from None
            warn(filed[0].warnings)
            if as_json:
                print(Page[Evaluation](items=filed, next=None).model_dump_json(indent=2))
            for number, evaluation in enumerate(filed):
                if not as_json:
                    print(end="\n" if number else "")
                    await print_evaluation(client, evaluation.id)
                if client.daemon:
                    await client.daemon.deliver(evaluation.id)


@contextmanager
def _packed(path: Path, *, compress: bool) -> Iterator[IO[bytes]]:
    try:
        with tempfile.TemporaryFile(buffering=MIB) if path.is_dir() else path.open("rb") as archive:
            if path.is_dir():
                with gzip.GzipFile("", "wb", 1, archive) if compress else nullcontext(archive) as target:
                    warn(pack_job(path, cast(IO[bytes], target)))
            yield archive
    except OSError as error:
        raise InvalidError(f"Cannot read {error.filename or path}: {error.strerror}") from None


async def list_evaluations(settings: Settings, benchmark: str | None, limit: int, *, as_json: bool) -> None:
    async with connect(settings) as client:
        page = await client.evaluations(benchmark, limit)
    if as_json:
        print(page.model_dump_json(indent=2))
    elif not page.items:
        print("No evaluations yet. Run a job, or `trialyard import DIR --benchmark NAME`.")
    else:
        headings = ("Evaluation", "Created", "Benchmark", "Agent", "Model", "Origin", "State", "Reward", "Graded")
        print_table(headings, map(_row, page.items), numbers=("Reward", "Graded"))


def _row(evaluation: Evaluation) -> tuple[object, ...]:
    pin, metrics = evaluation.pin, evaluation.metrics
    return (
        evaluation.id,
        f"{evaluation.created_at.astimezone():%Y-%m-%d %H:%M}",
        pin.benchmark.name + ("" if evaluation.pinned else " (unpinned)"),
        pin.agent.name,
        pin.model or "-",
        evaluation.origin,
        evaluation.state,
        show_reward(metrics.avg_reward),
        f"{metrics.graded:,}/{metrics.n:,}",
    )


async def show_evaluation(settings: Settings, given: UUID, *, as_json: bool) -> None:
    async with connect(settings) as client:
        evaluation = await client.evaluation_of(given)
        if as_json:
            print(evaluation.model_dump_json(indent=2))
        else:
            warn(evaluation.warnings)
            await print_evaluation(client, evaluation.id)


async def delete_evaluation(settings: Settings, evaluation_id: UUID) -> None:
    async with connect(settings) as client, client.request("DELETE", f"evaluations/{evaluation_id}"):
        print(f"Evaluation {evaluation_id} is deleted")
