"""Evaluations and their samples."""

from datetime import datetime
from enum import StrEnum
from uuid import UUID

from pydantic import Field, JsonValue, computed_field

from trialyard.domain.attempts.isolation import Isolation
from trialyard.domain.attempts.policy import TrialState
from trialyard.domain.attempts.rewards import Rewards
from trialyard.domain.attempts.usage import TranscriptSummary, Usage
from trialyard.domain.errors import Finding
from trialyard.domain.faults import Fault
from trialyard.domain.jobs.pins import EvaluationPin
from trialyard.domain.statistics.metrics import Metrics
from trialyard.domain.values import Value


class EvaluationState(StrEnum):
    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Origin(StrEnum):
    JOB = "job"
    IMPORT = "import"
    GATEWAY = "gateway"


class Evaluation(Value):
    id: UUID
    name: str | None
    job_id: UUID | None
    origin: Origin = Field(description="Unless it is `job`, Trialyard ran nothing, and the pin is the filer's word.")
    state: EvaluationState
    pin: EvaluationPin
    metrics: Metrics
    error: str | None = Field(description="Why it is `failed`.")
    warnings: list[Finding] = Field(description="What could not be read of an import.")
    traceparent: str | None = Field(description="Of the request that made it.")
    created_at: datetime
    finished_at: datetime | None

    @computed_field(description="False if it is not known which version was measured.")  # type: ignore[prop-decorator]
    @property
    def pinned(self) -> bool:
        return self.pin.benchmark.version_id is not None


class SampleInfo(Value):
    state: TrialState
    trial_id: UUID | None = None
    trial_name: str | None = Field(default=None, description="Of a trial that ran elsewhere.")
    trace_id: str | None = None
    task_digest: str | None = None
    fault: Fault | None = None
    recorded_reward: float | None = Field(default=None, description="Of an imported trial, if it does not count.")
    recorded_rewards: Rewards | None = Field(default=None, description="Likewise.")
    attempts: int = 0
    timed_out: bool = False
    exit_code: int | None = Field(default=None, description="The agent's. Of several stages, the last that failed.")
    out_of_memory: bool = False
    image: str | None = None
    usage: Usage | None = Field(default=None, description="Of all its attempts.")
    started_at: datetime | None = None
    finished_at: datetime | None = None
    duration_sec: float | None = Field(default=None, description="Of all its attempts, without time in the queue.")
    agent_sec: float | None = Field(default=None, description="The agent's part of that.")
    spend_limit_reached: bool = False
    transcript: TranscriptSummary | None = None
    isolation: Isolation | None = None
    notes: list[str] = Field(default_factory=list)
    filed: dict[str, JsonValue] | None = Field(default=None, description="What else a Gateway client sent.")


class Sample(Value):
    position: int = Field(description="Its number in the evaluation.")
    task: str
    rollout: int
    reward: float | None
    rewards: Rewards | None
    info: SampleInfo

    @computed_field  # type: ignore[prop-decorator]
    @property
    def correct(self) -> bool | None:
        return None if self.reward is None else self.reward >= 1
