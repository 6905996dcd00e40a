"""A whole run at a glance: every trial's outcome, and its failures by cause."""

from enum import StrEnum
from uuid import UUID

from pydantic import Field

from trialyard.domain.attempts.policy import TrialState
from trialyard.domain.faults import Fault, FaultKind
from trialyard.domain.resources import Page
from trialyard.domain.values import Value


class Shown(StrEnum):
    """A filter for the grid: the outcome that one of a task's trials must have."""

    ALL = "all"
    CORRECT = "correct"
    INCORRECT = "incorrect"
    UNGRADED = "ungraded"
    RUNNING = "running"


class Cell(Value):
    """The outcome of one trial in the grid."""

    position: int
    rollout: int
    trial_id: UUID | None
    state: TrialState
    reward: float | None
    fault_kind: FaultKind | None
    timed_out: bool


class GridRow(Value):
    """One task's trials in the grid."""

    task: str
    cells: list[Cell]


class Grid(Page[GridRow]):
    """A page of an evaluation's trials, with a row for each task and a cell for each rollout."""

    tasks: int = Field(description="The number of matching tasks on all pages.")
    rollouts: int = Field(description="The most rollouts that any task has.")


class Cause(StrEnum):
    """Why a sample is not correct."""

    FAULT = "fault"
    SPEND_LIMIT = "spend_limit"
    TIMED_OUT = "timed_out"
    OUT_OF_MEMORY = "out_of_memory"
    PARTIAL = "partial"
    INCORRECT = "incorrect"
    CANCELLED = "cancelled"


class Example(Value):
    """One sample of a group of failures."""

    position: int
    task: str
    rollout: int


class Failure(Value):
    """A group of samples that are not correct for the same reason."""

    cause: Cause
    state: TrialState
    fault: Fault | None = Field(description="The first sample's fault. The others differ only in numbers and paths.")
    count: int
    tasks: int
    examples: list[Example]
