"""Finds what an earlier job saved of a trial that is being regraded."""

from functools import partial
from uuid import UUID

from trialyard.domain.attempts.policy import Outcome, TrialState
from trialyard.domain.attempts.record import StepName, StoredFile
from trialyard.domain.errors import GoneError, NotFoundError
from trialyard.domain.faults import FaultKind, TaskError
from trialyard.domain.tasks.task import Artifact
from trialyard.runner.spec import SavedTrial
from trialyard.store.queue.outputs import AttemptOutput
from trialyard.store.store import Store
from trialyard.worker.journal import retry_while_unavailable


async def find_saved(store: Store, trial_id: UUID, job_id: UUID, artifacts: list[Artifact]) -> SavedTrial:
    try:
        return await retry_while_unavailable(partial(_find, store, trial_id, job_id, artifacts))
    except (GoneError, NotFoundError) as error:
        raise TaskError(f"there is nothing to regrade: {error}") from None


async def _find(store: Store, trial_id: UUID, job_id: UUID, artifacts: list[Artifact]) -> SavedTrial:
    trial = await store.trials.get(await store.outputs.counterpart(trial_id, job_id))
    _, outputs = await store.outputs.of_trial(trial.id)
    if trial.state is TrialState.GRADED and not trial.attempts:
        raise GoneError("the job that ran this trial has been deleted")
    fault, lost_memory = trial.fault, any(attempt.out_of_memory for attempt in trial.attempts[-1:])
    was_short = fault and (fault.is_full_disk or (fault.kind is FaultKind.INFRASTRUCTURE and lost_memory))
    was_excused = was_short or (fault and fault.kind is FaultKind.PROVIDER)
    done = {step.name for attempt in trial.attempts[-1:] for step in attempt.steps if step.done}
    if was_excused or (StepName.ARTIFACTS not in done and not {StepName.SEAL, StepName.COLLECT} <= done):
        return SavedTrial(outcome=Outcome(**dict(trial), carried_over=True))
    files = {file.path: partial(_read, store, outputs[-1], file) for file in await store.outputs.files(outputs[-1])}
    return SavedTrial(files=files, artifacts=artifacts)


async def _read(store: Store, attempt: AttemptOutput, file: StoredFile) -> bytes:
    async def read() -> bytes:
        return b"".join([chunk async for chunk in store.outputs.read_file(attempt, file)])

    return await retry_while_unavailable(read)
