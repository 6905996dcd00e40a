"""The `trialyard` program, and the commands that run or set up the daemon."""

import gc
import io
import sys
from functools import partial
from typing import Annotated

import typer
from typer import Option

from trialyard import __version__
from trialyard.cli.commands import benchmarks, check, deliveries, evaluations, jobs, operations, rankings, run, upkeep

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command()(run.run)
app.command()(benchmarks.push)
app.command()(check.check)
app.command("import")(evaluations.import_job)
app.command()(evaluations.export)
app.add_typer(rankings.commands)
app.add_typer(deliveries.commands)
app.add_typer(benchmarks.benchmarks, name="benchmarks")
app.add_typer(jobs.jobs, name="jobs")
app.add_typer(evaluations.evaluations, name="evaluations")
app.add_typer(operations.agents, name="agents")
app.add_typer(operations.secrets, name="secrets")
app.add_typer(operations.workers, name="workers")
app.add_typer(operations.keys, name="keys")
app.add_typer(upkeep.secret_key, name="secret-key")
app.command()(upkeep.backup)
app.command()(upkeep.restore)

_Slots = Annotated[int | None, Option(min=0, help="Trials to run at once.  [default: 4]")]


def main() -> None:
    # At the default threshold, collecting garbage takes half of the time that imports do.
    gc.set_threshold(50_000, 20, 20)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A task's name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="trialyard")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"trialyard {__version__}")
        raise typer.Exit


@app.callback()
def trialyard(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run AI-agent evaluations in containers."""


@app.command()
def serve(
    host: Annotated[str | None, Option(help="Address to listen on.  [default: 127.0.0.1]")] = None,
    port: Annotated[int | None, Option(min=0, max=65535, help="0 picks a free one.  [default: 8321]")] = None,
    slots: _Slots = None,
) -> None:
    """Run the API, the harvester and a worker. With --slots 0, no worker."""
    from trialyard.cli import daemon, process

    process.run(daemon.serve, daemon=True, host=host, port=port, slots=slots)


@app.command()
def worker(
    slots: _Slots = None,
    probe_port: Annotated[
        int | None, Option(min=0, max=65535, help="Answer /healthz and /readyz on this port of the `host` setting.")
    ] = None,
) -> None:
    """Run a worker alone."""
    from trialyard.cli import daemon, process

    process.run(partial(daemon.work, probe_port=probe_port), daemon=True, slots=slots)


@app.command()
def migrate(
    wait_sec: Annotated[int, Option(min=0, help="How long to go on trying for a lock.")] = 600,
) -> None:
    """Create or upgrade the database's tables."""
    from trialyard.cli import admin, process

    process.run(lambda settings, _: admin.migrate(settings, wait_sec))


@app.command()
def doctor() -> None:
    """Check that this machine can run trials, and say what to mend."""
    from trialyard.cli import process
    from trialyard.cli.operations import doctor

    process.run(doctor.examine)
