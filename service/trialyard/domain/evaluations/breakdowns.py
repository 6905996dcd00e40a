"""An evaluation's figures by task, and by the tasks' metadata."""

from pydantic import Field

from trialyard.domain.attempts.usage import Tokens
from trialyard.domain.faults import FaultKind
from trialyard.domain.statistics.metrics import Interval, Seconds
from trialyard.domain.values import Value

MAX_VALUE_LENGTH = 200
MAX_USEFUL_KEYS = 20
MAX_USEFUL_VALUES = 200


class Score(Value):
    """The counts and the mean reward of some samples."""

    n: int = Field(description="The number of samples.")
    graded: int
    correct: int
    avg_reward: float | None


class TaskScore(Score):
    """The figures of one task in an evaluation."""

    task: str
    digest: str | None
    ungraded: int
    cancelled: int
    timed_out: int
    faults: dict[FaultKind, int]
    tokens: Tokens | None
    cost_usd: float | None
    usage_complete: bool
    duration_sec: Seconds | None = None
    agent_sec: Seconds | None = None


class Group(Score):
    """The figures of the tasks that share one value of a metadata key."""

    key: str = Field(description="A key of the tasks' metadata.")
    value: str | None = Field(description="Null for the tasks that have none.")
    tasks: int
    interval: Interval | None
