"""Flags that several commands share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    from trialyard.cli.sources.fetch import TaskSource

SOURCE_HELP = "A task, a folder of tasks, an archive, or a git URL[#REF[:FOLDER]]."

Pairs = list[str] | None
Paths = list[Path] | None
Json = Annotated[bool, Option("--json", help="Print JSON, as the API does.")]
RewardKey = Annotated[str | None, Option(metavar="KEY", help="The key of reward.json that is the score.")]
Quiet = Annotated[bool, Option("--quiet", "-q", help="Show no progress.")]
SkipInvalid = Annotated[bool, Option("--skip-invalid", help="Leave broken tasks out.")]
Concurrency = Annotated[int | None, Option("--n-concurrent", "-n", min=1, max=10_000, help="Trials at once.")]
TimeoutMultiplier = Annotated[float, Option(help="Scales the build, agent and verifier budgets.")]
Env = Annotated[Pairs, Option("--agent-env", "--ae", metavar="K=V", help="A variable of the job.")]
Secrets = Annotated[Pairs, Option("--secret", metavar="NAME", help="Pass this variable as a secret.")]

Location = Annotated[str | None, Argument(metavar="[SOURCE]", help=SOURCE_HELP)]
Dataset = Annotated[str | None, Option("--dataset", "-d", metavar="NAME[@VERSION]", help="An entry of the registry.")]
RegistryPath = Annotated[Path | None, Option(exists=True, dir_okay=False, help="A Harbor registry.json.")]
RegistryUrl = Annotated[str | None, Option(metavar="URL", help="Likewise, over HTTP.")]


def choose_source(
    location: str | None, dataset: str | None, path: Path | None, url: str | None, *, may_be_pushed: bool = False
) -> "TaskSource":
    from trialyard.cli.sources.fetch import TaskSource

    if bool(location) == bool(dataset):
        raise typer.BadParameter("give either a path or git URL, or a dataset with -d")
    if path and url:
        raise typer.BadParameter("give either --registry-path or --registry-url")
    if location and (path or url):
        raise typer.BadParameter("a registry needs -d, in place of a path or git URL")
    if dataset and not (path or url or may_be_pushed):
        raise typer.BadParameter("-d needs --registry-path or --registry-url; there is no default registry")
    return TaskSource(location, dataset, path, url)
