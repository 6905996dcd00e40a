"""What a worker hands to the runner."""

from collections.abc import Awaitable, Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol
from uuid import UUID

import anyio

from trialyard.agents.packages import PackageFetcher
from trialyard.domain.attempts.policy import Outcome
from trialyard.domain.attempts.record import AttemptRecord, StepName
from trialyard.domain.jobs.pins import Pin, Setup
from trialyard.domain.tasks.task import Artifact, Task
from trialyard.formats.outputs.collected import FileLimits
from trialyard.runner.shared_controls import SharedControls
from trialyard.sandbox.compose import ComposeResolver
from trialyard.sandbox.protocol import RetryBudget
from trialyard.system.outbound import OutboundConfig

_RETRY_DELAYS_WITH_ERRORS = 10
_RETRY_DELAYS_FOR_A_DOWNLOAD = 30


class Journal(Protocol):
    """Where an attempt is kept. A call returns once it is durable, however long that takes."""

    async def save(self, record: AttemptRecord | None, log_offset: int, log: bytes) -> None:
        """Store the next part of the log and, if given, the record, both or neither."""

    async def confirm_lease(self) -> None:
        """Return once the lease is known to hold."""

    async def store_files(self, kind: str, files: IO[bytes]) -> str:
        """Returns the blob's name."""

    async def top_up(self, spent: float) -> float | None:
        """A greater allowance, or None if the job has no money left."""


@dataclass(frozen=True)
class Saved:
    """What an earlier job kept of a trial."""

    stands: Outcome | None = None
    """Its outcome, if it never came to be graded."""
    files: Mapping[str, Callable[[], Awaitable[bytes]]] = field(default_factory=dict)
    """A reader for each, by its path."""
    artifacts: list[Artifact] = field(default_factory=list)
    """Those that the new version declares."""


@dataclass(frozen=True)
class Control:
    """How a control run's sandbox must resemble the agent's."""

    proxied: bool


@dataclass(frozen=True)
class AttemptSpec:
    job_id: UUID
    trial_id: UUID
    attempt_id: UUID
    pin: Pin
    setup: Setup
    task: Task
    """With the job's overrides. In a regrade it is only the separate verifier's part of `whole_task`."""
    whole_task: Task
    task_name: str
    task_folder: Callable[[], Awaitable[Path]]
    skill_tar: Callable[[str], Awaitable[bytes]]
    secrets: Mapping[str, str] = field(repr=False)
    token: str = field(repr=False)
    allowance: float | None
    record: AttemptRecord
    log_size: int
    """With `record`, how far an earlier worker got."""
    saved: Callable[[], Awaitable[Saved]] | None = None
    """For a regrade."""
    control: Control | None = None
    """For a control run."""

    @property
    def stage_number(self) -> int:
        """Of the stage at hand, from 0. A task with no stages is always at 0."""
        names = [stage.name for stage in self.task.stages]
        return names.index(self.record.stage) if self.record.stage in names else 0

    @property
    def stage_token(self) -> str:
        return self.token + (f"-{self.stage_number}" if self.task.stages else "")


@dataclass(frozen=True)
class HostAgentConfig:
    agents: Collection[str]
    folder: Path
    env: Mapping[str, str] = field(repr=False)


@dataclass(frozen=True)
class RunnerConfig:
    """What the operator sets for every attempt."""

    housekeeping_budget: float
    retry_delay: float
    pending_budget: float
    restricts_by_proxy: bool
    """The back end needs a proxy beside every sandbox whose network is ever restricted."""
    starts: anyio.CapacityLimiter
    transcribing: anyio.CapacityLimiter
    output_bytes: int
    files: FileLimits
    outbound: OutboundConfig
    passed_env: Mapping[str, str] = field(repr=False)
    credentials: Collection[str] = field(repr=False)
    """Those of the worker's own environment, which a probe must not find."""
    proxy_image: str
    packages: PackageFetcher
    composer: ComposeResolver
    host: HostAgentConfig
    scratch: Path
    controls: SharedControls = field(default_factory=SharedControls)

    @property
    def download_window(self) -> float:
        """For how many seconds a verifier whose download fails is run again."""
        return _RETRY_DELAYS_FOR_A_DOWNLOAD * self.retry_delay

    def patience(self, record: AttemptRecord) -> RetryBudget:
        """Errors are borne at least as long as running the agent again would take."""
        agent = record.step(StepName.AGENT)
        at_stake = (agent.finished_at - agent.started_at).total_seconds() if agent and agent.finished_at else 0
        with_errors = max(at_stake, _RETRY_DELAYS_WITH_ERRORS * self.retry_delay)
        return RetryBudget(self.housekeeping_budget, min(with_errors, self.housekeeping_budget))
