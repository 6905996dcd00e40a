"""The runs of a verifier, and the experiment that decides whose failure a doubtful one is.

docs/scores.md describes the experiment under "Whose failure is it?".
"""

from collections.abc import Sequence
from datetime import datetime
from enum import Enum, auto
from typing import Literal

from pydantic import BaseModel, Field

from trialyard.domain import downloads


class Verification(BaseModel):
    """One run of the verifier."""

    stage: str | None = None
    sandbox: Literal["agent", "control"] = Field(default="agent", description="Whose work it graded.")
    with_solution: bool = Field(default=False, description="Of a control run: the reference solution was applied.")
    shared: bool = Field(default=False, description="Of a control run: another trial of the task made it.")
    finished_at: datetime | None = None
    reward: float | None = None
    problem: str | None = Field(default=None, description="Why it gave no usable reward.")
    timed_out: bool = False
    unreachable: list[str] = Field(
        default_factory=list, description="The outside hosts that it seems not to have reached. '' is an unnamed one."
    )
    private_logs: bool | None = Field(default=None, description="Other processes were kept out of /logs/verifier.")
    lost_private_logs: bool = Field(default=False, description="That folder was replaced, or a test was kept out too.")
    agent_stopped: bool = Field(default=False, description="The agent's processes were killed, in place of that.")
    conclusion: str | None = Field(default=None, description="What followed from it, if it was part of an experiment.")

    @property
    def doubt(self) -> str | None:
        """Why its result may not be the agent's doing, or None."""
        if self.problem is None and (self.reward is None or self.reward >= 1):
            return None
        reasons = [
            self.problem,
            self.unreachable and f"the verifier could not reach {downloads.describe(self.unreachable)}",
            self.lost_private_logs and not self.problem and "a test could not write to /logs/verifier",
            self.agent_stopped and "the tests can run only once the agent's processes are killed, and may need them",
        ]
        return "; ".join(reason for reason in reasons if reason) or None


class Decision(Enum):
    """What follows a run of the verifier."""

    ACCEPT = auto()
    WAIT_AND_RERUN = auto()
    CONTROL = auto()
    RERUN = auto()
    BLAME_AGENT = auto()
    BLAME_TASK = auto()
    BLAME_NETWORK = auto()


CONCLUSIONS = {
    Decision.ACCEPT: "This result is not in doubt, and is the score.",
    Decision.WAIT_AND_RERUN: "A download may have failed, so the verifier runs again after a pause.",
    Decision.CONTROL: "This result is in doubt, so a control run follows.",
    Decision.RERUN: "The verifier runs once more on the agent's work.",
    Decision.BLAME_AGENT: "The failure repeats, and the control run did not have it, so it is the agent's.",
    Decision.BLAME_TASK: "The control run is in doubt too, so the fault is the task's.",
    Decision.BLAME_NETWORK: "The control run could not download either, so the fault is the network's.",
}


def decide(runs: Sequence[Verification], retry_window: float) -> Decision:
    """Return what follows the last of a stage's runs. A failed download is retried for `retry_window` seconds."""
    last, trial = runs[-1], experiment(runs)
    if last.sandbox == "control":
        if last.doubt is None or last.lost_private_logs:
            return Decision.RERUN
        return Decision.BLAME_NETWORK if last.unreachable else Decision.BLAME_TASK
    if last.doubt is None:
        return Decision.ACCEPT
    if any(run.sandbox == "control" for run in trial):
        return Decision.BLAME_AGENT
    waits = last.unreachable and seconds_in_doubt(trial) < retry_window
    return Decision.WAIT_AND_RERUN if waits else Decision.CONTROL


def experiment(runs: Sequence[Verification]) -> Sequence[Verification]:
    """Return the runs that bear on the last one.

    A control run says nothing about a failure of a new kind, so the experiment starts over at the first failed
    download, and at the first run without private logs. Each can happen only once, which bounds the number of runs.
    """
    own = [(at, run) for at, run in enumerate(runs) if run.sandbox == "agent"]
    first_download = next((at for at, run in own if run.unreachable), 0)
    first_unguarded = next((at for at, _ in own if rules_out_private_logs(runs[:at])), 0)
    return runs[max(first_download, first_unguarded) :]


def seconds_in_doubt(trial: Sequence[Verification]) -> float:
    first, last = trial[0].finished_at, trial[-1].finished_at
    return (last - first).total_seconds() if first and last else 0


def rules_out_private_logs(runs: Sequence[Verification]) -> bool:
    """Whether a control run has shown that the tests replace /logs/verifier, or write there as another user."""
    return any(run.sandbox == "control" and run.lost_private_logs for run in runs)
