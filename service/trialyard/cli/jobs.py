"""`trialyard jobs`."""

from functools import partial
from typing import Any
from uuid import UUID

from trialyard.cli.client import connect
from trialyard.cli.process import Interrupts
from trialyard.cli.report import describe_progress, print_scores
from trialyard.cli.terminal import print_table
from trialyard.cli.watch import JobWatcher
from trialyard.domain.resources import Job
from trialyard.settings import Settings

_CANCEL_SECONDS = 10


async def list_jobs(settings: Settings, limit: int, *, as_json: bool) -> None:
    async with connect(settings) as client:
        page = await client.jobs(limit)
    if as_json:
        print(page.model_dump_json(indent=2))
    elif not page.items:
        print("No jobs yet. Start one with `trialyard run -p TASKS -a oracle`.")
    else:
        rows = [
            (
                job.id,
                f"{job.created_at.astimezone():%Y-%m-%d %H:%M}",
                job.pin.benchmark.name,
                job.pin.agent.name,
                job.state,
                describe_progress(job),
            )
            for job in page.items
        ]
        print_table(("Job", "Created", "Benchmark", "Agent", "State", "Trials"), rows)


async def show_job(settings: Settings, job_id: UUID, *, as_json: bool) -> None:
    async with connect(settings) as client:
        job = await client.job(job_id)
        if as_json:
            print(job.model_dump_json(indent=2))
        else:
            await print_scores(client, job)


async def cancel_job(settings: Settings, job_id: UUID, *, as_json: bool) -> None:
    async with connect(settings, worker=True) as client:
        job = await client.cancel(job_id)
        if client.daemon and not job.state.ended:
            # The command that ran it may have been killed, and then nobody else would end it.
            await client.daemon.work_on(job_id)
        job = await client.job(job_id, _CANCEL_SECONDS)
    _print_job(job, as_json=as_json)


async def control_job(settings: Settings, job_id: UUID, action: str, *, as_json: bool) -> None:
    async with connect(settings) as client:
        _print_job(await client.control(job_id, action), as_json=as_json)


async def regrade_job(settings: Settings, interrupts: Interrupts, job_id: UUID, request: dict[str, Any]) -> int:
    watch = JobWatcher(interrupts, quiet=False)
    async with connect(settings, worker=True) as client:
        job = await watch.run(client, partial(client.regrade, job_id, request))
        await print_scores(client, job)
    return watch.exit_code(job)


async def change_job(settings: Settings, job_id: UUID, fields: dict[str, int | None], *, as_json: bool) -> None:
    async with connect(settings) as client:
        _print_job(await client.change(job_id, fields), as_json=as_json)


async def delete_job(settings: Settings, job_id: UUID, *, keep_evaluation: bool) -> None:
    async with connect(settings) as client:
        await client.delete_job(job_id, keep_evaluation=keep_evaluation)
    print(f"Job {job_id} is deleted")


def _print_job(job: Job, *, as_json: bool) -> None:
    state = "is being cancelled" if job.cancel_requested and not job.state.ended else job.state
    print(job.model_dump_json(indent=2) if as_json else f"Job {job.id} {state}: {describe_progress(job)}")
