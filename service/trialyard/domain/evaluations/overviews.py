"""A whole run at a glance: every trial's outcome, and its failures by cause."""

from enum import StrEnum
from uuid import UUID

from pydantic import Field

from trialyard.domain.attempts.policy import TrialState
from trialyard.domain.faults import Fault, FaultKind
from trialyard.domain.resources import Page
from trialyard.domain.values import Value


class Shown(StrEnum):
    ALL = "all"
    CORRECT = "correct"
    INCORRECT = "incorrect"
    UNGRADED = "ungraded"
    RUNNING = "running"


class Cell(Value):
    position: int
    rollout: int
    trial_id: UUID | None
    state: TrialState
    reward: float | None
    fault_kind: FaultKind | None
    timed_out: bool


class GridRow(Value):
    task: str
    cells: list[Cell]


class Grid(Page[GridRow]):
    tasks: int = Field(description="That match, on all pages.")
    rollouts: int = Field(description="The most that a task has.")


class Cause(StrEnum):
    FAULT = "fault"
    SPEND_LIMIT = "spend_limit"
    TIMED_OUT = "timed_out"
    OUT_OF_MEMORY = "out_of_memory"
    PARTIAL = "partial"
    INCORRECT = "incorrect"
    CANCELLED = "cancelled"


class Example(Value):
    position: int
    task: str
    rollout: int


class Failure(Value):
    """Samples that are not correct, for one reason."""

    cause: Cause
    state: TrialState
    fault: Fault | None = Field(description="The first one's. The others' differ at most in numbers and paths.")
    count: int
    tasks: int
    examples: list[Example]
