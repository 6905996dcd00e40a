"""How the results of a task's stages make its reward."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

from pydantic import model_validator

from trialyard.domain.attempts.policy import Outcome, TrialState
from trialyard.domain.attempts.rewards import Rewards, find_headline
from trialyard.domain.attempts.usage import TranscriptSummary
from trialyard.domain.faults import Fault, FaultKind
from trialyard.domain.tasks.task import Stage, Task
from trialyard.domain.values import Value

_BEFORE_THE_AGENT = ("stage_setup", "agent_setup", "agent")


class StageResult(Value):
    """How one stage of a task ended."""

    name: str
    reward: float | None = None
    rewards: Rewards | None
    fault: Fault | None
    timed_out: bool
    exit_code: int | None
    transcript: TranscriptSummary | None

    @model_validator(mode="before")
    @classmethod
    def _fill_reward(cls, stored: Any) -> Any:
        """A record with no `reward` field was scored by the key `reward`, else by the first."""
        if isinstance(stored, dict) and "reward" not in stored and (rewards := stored.get("rewards")):
            return stored | {"reward": rewards.get("reward", next(iter(rewards.values())))}
        return stored


def lets_go_on(stage: Stage, rewards: Rewards) -> bool:
    return all(key in rewards and rewards[key] >= least for key, least in stage.min_reward.items())


def earned_before(results: Sequence[StageResult]) -> Outcome | None:
    """Return the score that an agent keeps if the last stage could not be set up after one that it failed."""
    *earlier, last = results
    unprepared = last.fault is not None and last.fault.kind is FaultKind.TASK and last.fault.step in _BEFORE_THE_AGENT
    if unprepared and any(result.reward is not None and result.reward < 1 for result in earlier):
        return Outcome(state=TrialState.GRADED, reward=earlier[-1].reward, rewards=earlier[-1].rewards)
    return None


def combine(
    task: Task, results: Sequence[StageResult], last: Outcome, *, forfeits: bool, reward_key: str | None
) -> Outcome:
    """Return a trial's outcome from its stages'. One that is ungraded leaves the trial so: a mean would hide that.

    `forfeits`: the agent ended the trial, so the stages left count as 0. Otherwise that would pay better than failing.
    """
    if last.rewards is None:
        return last
    forfeited = (len(task.stages) - len(results)) * forfeits
    if task.reward_strategy == "final":
        return Outcome.zero(last.fault) if forfeited else last
    graded = [result.rewards for result in results if result.rewards is not None]
    keys, count = dict.fromkeys(key for rewards in graded for key in rewards), len(graded) + forfeited
    means = {key: _mean((rewards.get(key, 0) for rewards in graded), count) for key in keys}
    reward = _mean((result.reward or 0 for result in results), count)
    if find_headline(means, reward_key) != reward:
        # The stages have their scores under different keys, so the mean of no one key is the trial's.
        means[reward_key or "reward"] = reward
    return Outcome.graded(means, last.fault, reward_key=reward_key)


def _mean(values: Iterable[float], count: int) -> float:
    """Average exactly, so that stages that all score 1 have a mean of 1, and large rewards cannot overflow."""
    return float(sum(map(Fraction, values)) / count)


def stage_folder(stage: str | None) -> str:
    """Return what comes before the paths of a stage's files, in a task and in a trial."""
    return f"steps/{stage}/" if stage else ""
