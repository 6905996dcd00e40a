"""The flags of `trialyard import`, `export` and `evaluations`."""

from pathlib import Path
from typing import Annotated, Literal
from uuid import UUID

import typer
from typer import Argument, Option

from trialyard.cli.commands.flags import Json, RewardKey

evaluations = typer.Typer(no_args_is_help=True, help="List, show and delete evaluations.")

_Id = Annotated[UUID, Argument(metavar="ID", help="Of an evaluation, or of its job.")]


def import_job(
    folder: Annotated[Path, Argument(metavar="DIR", exists=True, help="A job folder, or an archive of one.")],
    benchmark: Annotated[str, Option(metavar="NAME[@REF]", help="With REF, it is pinned to that version.")],
    name: Annotated[str | None, Option(help="A label.  [default: the job's name]")] = None,
    ignore_checksums: Annotated[
        bool, Option("--ignore-checksums", help="Take the tasks for the version's, though they differ.")
    ] = False,
    reward_key: RewardKey = None,
    as_json: Json = False,
) -> None:
    """File a Harbor or Pier job folder as an evaluation for each agent and model. A repeat files nothing."""
    from trialyard.cli import evaluations, process

    process.run(
        lambda settings, _: evaluations.import_job(
            settings, folder, benchmark, name, reward_key, ignore_checksums=ignore_checksums, as_json=as_json
        )
    )


def export(
    evaluation_id: _Id,
    output: Annotated[
        Path | None, Option("--output", "-o", help="The job folder or file to make. A table goes to stdout without it.")
    ] = None,
    form: Annotated[
        Literal["harbor", "jsonl", "csv"] | None,
        Option("--format", "-f", help="[default: by the ending of --output, else harbor]"),
    ] = None,
) -> None:
    """Write an evaluation as a Harbor job folder, as JSON Lines or as CSV."""
    from trialyard.cli import exports, process

    process.run(lambda settings, _: exports.export(settings, evaluation_id, output, form))


@evaluations.command("list")
def list_evaluations(
    benchmark: Annotated[str | None, Option(metavar="NAME")] = None,
    limit: Annotated[int, Option(min=1, max=1000)] = 20,
    as_json: Json = False,
) -> None:
    """List evaluations, newest first."""
    from trialyard.cli import evaluations, process

    process.run(lambda settings, _: evaluations.list_evaluations(settings, benchmark, limit, as_json=as_json))


@evaluations.command("show")
def show_evaluation(evaluation_id: _Id, as_json: Json = False) -> None:
    """Show an evaluation's scores."""
    from trialyard.cli import evaluations, process

    process.run(lambda settings, _: evaluations.show_evaluation(settings, evaluation_id, as_json=as_json))


@evaluations.command("delete")
def delete_evaluation(evaluation_id: Annotated[UUID, Argument(metavar="ID")]) -> None:
    """Delete an evaluation that has no job."""
    from trialyard.cli import evaluations, process

    process.run(lambda settings, _: evaluations.delete_evaluation(settings, evaluation_id))
