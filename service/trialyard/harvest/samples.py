"""A finished trial as a sample."""

from collections.abc import Iterable

from trialyard.domain.attempts.record import Step, StepName
from trialyard.domain.attempts.usage import Usage
from trialyard.domain.evaluations.evaluation import Sample, SampleInfo
from trialyard.domain.resources import Attempt, Trial


def trace_id(trial: Trial) -> str:
    """The trial's own id, so that a trace that is sent twice is still one trace."""
    return trial.id.hex


def to_sample(position: int, trial: Trial) -> Sample:
    info = SampleInfo(
        state=trial.state,
        trial_id=trial.id,
        task_digest=trial.task_digest,
        fault=trial.fault,
        attempts=len(trial.attempts),
        finished_at=trial.finished_at,
    )
    if trial.attempts:
        last = trial.attempts[-1]
        agent_steps = [step for attempt in trial.attempts for step in attempt.steps if step.name == StepName.AGENT]
        from_attempt = {
            "started_at": trial.attempts[0].started_at,
            "duration_sec": _seconds(trial.attempts),
            "agent_sec": _seconds(agent_steps) if agent_steps else None,
            "trace_id": trace_id(trial),
            "timed_out": last.timed_out,
            "exit_code": _exit_code(last),
            "out_of_memory": last.out_of_memory,
            "image": last.image.id if last.image else None,
            "usage": Usage.total(attempt.usage for attempt in trial.attempts if attempt.usage),
            "spend_limit_reached": last.spend_limit_reached,
            "transcript": last.transcript,
            "isolation": last.isolation,
            "notes": last.notes,
        }
        info = info.model_copy(update=from_attempt)
    return Sample(
        position=position, task=trial.task, rollout=trial.rollout, reward=trial.reward, rewards=trial.rewards, info=info
    )


def _exit_code(attempt: Attempt) -> int | None:
    """A later stage that ends well must not hide that the agent failed in an earlier one."""
    failed = (stage.exit_code for stage in reversed(attempt.stages) if stage.exit_code and not stage.timed_out)
    return attempt.exit_code or next(failed, attempt.exit_code)


def _seconds(parts: Iterable[Attempt | Step]) -> float:
    return sum(max((part.finished_at - part.started_at).total_seconds(), 0) for part in parts if part.finished_at)
