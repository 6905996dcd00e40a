"""The flags of `trialyard compare` and `trialyard leaderboard`."""

import math
from typing import Annotated
from uuid import UUID

import typer
from typer import Argument, Option

from trialyard.cli.commands.flags import Json

commands = typer.Typer()


def _number(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("must be a finite number")
    return value


@commands.command()
def compare(
    a: Annotated[UUID, Argument(metavar="A", help="The baseline: an evaluation's id, or a job's.")],
    b: Annotated[UUID, Argument(metavar="B", help="The candidate.")],
    fail_on_regression: Annotated[
        bool, Option("--fail-on-regression", help="Exit 3 if B is worse with p under 0.05, and 1 if that is unknown.")
    ] = False,
    max_drop: Annotated[
        float | None,
        Option(min=0, callback=_number, help="Likewise, and also exit 3 if the mean fell by more, whatever p is."),
    ] = None,
    min_coverage: Annotated[
        float, Option(min=0, max=1, callback=_number, help="For either: the share of shared tasks that A must grade.")
    ] = 0.9,
    allow_subset: Annotated[
        bool, Option("--allow-subset", help="For either: pass though some of A's tasks are not in B, or changed.")
    ] = False,
    limit: Annotated[int, Option(min=1, max=1000, help="Tasks to name in each list.")] = 100,
    as_json: Json = False,
) -> None:
    """Compare two evaluations task by task: B minus A."""
    from trialyard.cli import process, rankings

    gate = (
        rankings.RegressionGate(max_drop, min_coverage, allow_subset)
        if fail_on_regression or max_drop is not None
        else None
    )
    process.run(lambda settings, _: rankings.compare(settings, a, b, gate, limit, as_json=as_json))


@commands.command()
def leaderboard(
    version: Annotated[str, Argument(metavar="NAME[@REF]")],
    policy: Annotated[str, Option(help="Rank the runs under this one: standard or strict.")] = "standard",
    min_coverage: Annotated[
        float, Option(min=0, max=1, callback=_number, help="The share of trials that must be graded.")
    ] = 1,
    reward_key: Annotated[str | None, Option(metavar="KEY", help="Rank the runs that were scored by it.")] = None,
    limit: Annotated[int, Option(min=1, max=1000, help="Evaluations to list.")] = 100,
    as_json: Json = False,
) -> None:
    """Rank the complete, comparable evaluations of a version."""
    from trialyard.cli import process, rankings

    params = {"policy": policy, "min_coverage": min_coverage, "limit": limit}
    params |= {} if reward_key is None else {"reward_key": reward_key}
    process.run(lambda settings, _: rankings.leaderboard(settings, version, params, as_json=as_json))
