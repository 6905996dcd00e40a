"""The figures of an evaluation."""

from pydantic import Field

from trialyard.domain.attempts.rewards import Rewards
from trialyard.domain.attempts.usage import Tokens
from trialyard.domain.faults import FaultKind
from trialyard.domain.values import Value

MAX_SUB_REWARDS = 100
MAX_SUB_REWARD_KEY = 200


class Bounds(Value):
    low: float
    high: float


class Interval(Bounds):
    level: float
    method: str


class Seconds(Value):
    """Over the samples whose time is known."""

    total: float
    mean: float


class Rollouts(Value):
    fewest: int
    most: int


class Aggregates(Value):
    """Of one reward, over the graded samples that have it."""

    sum: float
    min: float
    max: float


METRIC_NAMES = ("mean", *Aggregates.model_fields)
"""What a registry may ask for. Every evaluation has them all."""


class Metrics(Value):
    n: int = Field(description="Every sample.")
    graded: int
    ungraded: int
    cancelled: int
    correct: int
    avg_reward: float | None = Field(description="Over graded samples.")
    reported_avg_reward: float | None = Field(default=None, description="Of an import, as its source reported it.")
    sub_rewards: Rewards = Field(description="Each key's mean over the graded samples that have it.")
    aggregates: Aggregates | None = Field(default=None, description="Of the headline reward.")
    sub_reward_aggregates: dict[str, Aggregates] = Field(default_factory=dict, description="Of each of `sub_rewards`.")
    sub_rewards_omitted: int = Field(default=0, description="Keys that were too many or too long.")
    tasks: int = Field(default=0, description="That have a sample.")
    foreign_tasks: int = Field(default=0, description="Of those, how many the pinned version lacks or has otherwise.")
    rollouts: Rollouts | None = Field(default=None, description="How many samples a task has.")
    coverage: float | None = Field(default=None, description="The share of samples that are graded.")
    bounds: Bounds | None = Field(default=None, description="The mean if all other samples had failed, or passed.")
    interval: Interval | None = Field(default=None, description="For `avg_reward`, clustered by task.")
    pass_at_k: dict[int, float] = Field(default_factory=dict, description="That one of k rollouts is correct.")
    pass_hat_k: dict[int, float] = Field(default_factory=dict, description="That all of k rollouts are correct.")
    faults: dict[FaultKind, int] = Field(default_factory=dict, description="Samples by the kind of their fault.")
    timed_out: int = 0
    tokens: Tokens | None = Field(default=None, description="Of every attempt. Null if any sample's is unknown.")
    cost_usd: float | None = Field(default=None, description="Likewise.")
    usage_complete: bool = Field(default=True, description="If not, tokens and cost are a lower bound.")
    duration_sec: Seconds | None = Field(default=None, description="Of every attempt, without time in the queue.")
    agent_sec: Seconds | None = Field(default=None, description="The agent's part of that.")
