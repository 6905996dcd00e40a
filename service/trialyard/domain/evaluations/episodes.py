"""A sample with all that is kept of how it came about, whether it ran here or was imported."""

from dataclasses import dataclass
from datetime import datetime
from uuid import UUID

from pydantic import Field

from trialyard.domain.attempts.record import StoredFile
from trialyard.domain.attempts.stages import StageResult
from trialyard.domain.evaluations.evaluation import Sample
from trialyard.domain.resources import Trial
from trialyard.domain.values import Value

STATE_FILE = "verifier/state.json"


class ImportedStep(Value):
    """Named `start`, `agent_setup`, `agent` or `verify`. Its budget is not known."""

    name: str
    stage: str | None = None
    started_at: datetime
    finished_at: datetime


class ImportedException(Value):
    type: str
    message: str


class Imported(Value):
    steps: list[ImportedStep] = Field(default_factory=list)
    stages: list[StageResult] = Field(default_factory=list)
    exception: ImportedException | None = None
    files: list[StoredFile] = Field(default_factory=list)
    unchecked: list[str] = Field(default_factory=list)
    """Transcripts that are as the agent wrote them, and are mended when they are asked for."""


@dataclass(frozen=True)
class Episode:
    evaluation_id: UUID
    sample: Sample
    trial: Trial | None = None
    """Unless its job has been deleted, or there was none."""
    imported: Imported | None = None

    def stages(self, attempt: int | None = None) -> list[StageResult]:
        """Of that attempt, or of the last. Each keeps its files under `steps/NAME/`."""
        if self.trial and self.trial.attempts:
            return self.trial.attempts[(attempt or 0) - 1].stages
        return self.imported.stages if self.imported else []
