"""Submits a job and stays with it until it ends."""

from collections.abc import Awaitable, Callable

import anyio

from trialyard.cli.client import Client
from trialyard.cli.process import INTERRUPTED, Interrupts
from trialyard.cli.report import progress
from trialyard.cli.terminal import tell, warn
from trialyard.domain.errors import UnavailableError
from trialyard.domain.jobs.request import JobState
from trialyard.domain.resources import Job

_REFRESH_SECONDS = 0.5


class JobWatcher:
    """A signal or a closed pipe cancels the job, and the command goes on to its end, with the containers gone."""

    def __init__(self, interrupts: Interrupts, *, quiet: bool) -> None:
        self._interrupts = interrupts
        self._quiet = quiet
        self.interrupted = False

    async def run(self, client: Client, submit: Callable[[], Awaitable[Job]]) -> Job:
        if client.daemon:
            await client.daemon.check_engine()
        # From here on there may be a job, which must be cancelled rather than left.
        self._interrupts.end_gently(self._ask_to_cancel)
        job = await submit()
        if client.daemon:
            await client.daemon.work_on(job.id)
        warn(job.warnings)
        return await self._follow(client, job)

    def exit_code(self, job: Job) -> int:
        return 0 if job.state is JobState.COMPLETED else INTERRUPTED if self.interrupted else 1

    def _ask_to_cancel(self) -> None:
        self.interrupted = True
        tell("Cancelling the job and removing its containers. Press Ctrl-C again to leave at once.")

    async def _follow(self, client: Client, job: Job) -> Job:
        away = False
        with progress(job, quiet=self._quiet) as show:
            while not job.state.ended:
                try:
                    job = await (client.cancel if self.interrupted else client.job)(job.id, _REFRESH_SECONDS)
                except UnavailableError as error:
                    if not away:
                        tell(f"warning: {error}. The job is safe; still trying.")
                    away = True
                    await anyio.sleep(1)
                else:
                    away = False
                    show(job)
        return job
