"""The flags of `trialyard jobs`."""

from typing import Annotated
from uuid import UUID

import typer
from typer import Argument, Option

from trialyard.cli.commands.flags import Json

jobs = typer.Typer(no_args_is_help=True, help="List, show and control jobs.")

_JobId = Annotated[UUID, Argument(metavar="JOB_ID")]


@jobs.command("list")
def list_jobs(limit: Annotated[int, Option(min=1, max=1000)] = 20, as_json: Json = False) -> None:
    """List jobs, newest first."""
    from trialyard.cli import jobs, process

    process.run(lambda settings, _: jobs.list_jobs(settings, limit, as_json=as_json))


@jobs.command("show")
def show_job(job_id: _JobId, as_json: Json = False) -> None:
    """Show a job and its scores so far."""
    from trialyard.cli import jobs, process

    process.run(lambda settings, _: jobs.show_job(settings, job_id, as_json=as_json))


@jobs.command("cancel")
def cancel_job(job_id: _JobId, as_json: Json = False) -> None:
    """Cancel a job. Trials that are graded keep their scores."""
    from trialyard.cli import jobs, process

    process.run(lambda settings, _: jobs.cancel_job(settings, job_id, as_json=as_json))


def _control_job(job_id: UUID, action: str, as_json: bool) -> None:
    from trialyard.cli import jobs, process

    process.run(lambda settings, _: jobs.control_job(settings, job_id, action, as_json=as_json))


@jobs.command("pause")
def pause_job(job_id: _JobId, as_json: Json = False) -> None:
    """Start no more of a job's trials. Those that run go on."""
    _control_job(job_id, "pause", as_json)


@jobs.command("resume")
def resume_job(job_id: _JobId, as_json: Json = False) -> None:
    """Let a paused job go on."""
    _control_job(job_id, "resume", as_json)


@jobs.command("retry")
def retry_job(job_id: _JobId, as_json: Json = False) -> None:
    """Queue a new job that keeps this one's graded trials and runs the rest."""
    _control_job(job_id, "retry", as_json)


@jobs.command("regrade")
def regrade_job(
    job_id: _JobId,
    benchmark: Annotated[str | None, Option(metavar="NAME[@REF]", help="[default: the latest version]")] = None,
    exclude: Annotated[
        list[str] | None, Option("--exclude-task-name", "-x", metavar="GLOB", help="Repeatable.")
    ] = None,
    secrets: Annotated[
        list[str] | None, Option("--secret", metavar="NAME", help="Pass this variable as a secret.")
    ] = None,
    reward_key: Annotated[
        str | None, Option(metavar="KEY", help="The key that is the score; '' names none.  [default: the job's]")
    ] = None,
) -> None:
    """Grade a job's saved artifacts with a version's separate verifiers, and print the scores."""
    from trialyard.cli import jobs, process
    from trialyard.cli.run import read_secrets

    request = {"benchmark": benchmark, "exclude_tasks": exclude or [], "secrets": read_secrets(secrets or [])}
    request |= {} if reward_key is None else {"reward_key": reward_key or None}
    process.run(lambda settings, interrupts: jobs.regrade_job(settings, interrupts, job_id, request))


@jobs.command("change")
def change_job(
    job_id: _JobId,
    priority: Annotated[int | None, Option(help="Higher runs first.")] = None,
    concurrency: Annotated[int | None, Option(min=0, help="Trials at once; 0 lifts the limit.")] = None,
    as_json: Json = False,
) -> None:
    """Change a job's priority or concurrency."""
    from trialyard.cli import jobs, process

    fields: dict[str, int | None] = {} if priority is None else {"priority": priority}
    fields |= {} if concurrency is None else {"concurrency": concurrency or None}
    process.run(lambda settings, _: jobs.change_job(settings, job_id, fields, as_json=as_json))


@jobs.command("delete")
def delete_job(
    job_id: _JobId, keep_evaluation: Annotated[bool, Option("--keep-evaluation", help="Keep its scores.")] = False
) -> None:
    """Delete an ended job with its trials, files and evaluation."""
    from trialyard.cli import jobs, process

    process.run(lambda settings, _: jobs.delete_job(settings, job_id, keep_evaluation=keep_evaluation))
