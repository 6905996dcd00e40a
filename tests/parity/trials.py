"""Trials, as both harnesses write them in a job folder."""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.parity.workload import SCRIPT


@dataclass(frozen=True)
class Trial:
    folder: Path

    @property
    def _result(self):
        return json.loads((self.folder / "result.json").read_text())

    @property
    def task(self):
        return self._result["task_name"].rpartition("/")[2]

    @property
    def rewards(self):
        rewards = (self._result.get("verifier_result") or {}).get("rewards")
        return rewards if rewards and self._result.get("reward_valid") is not False else "ungraded"

    def omission(self, agent):
        """What never ran, if anything. Such a trial's reward says nothing about the harness."""
        if not any(self.folder.rglob(SCRIPT if agent.is_real else "agent/oracle.txt")):
            return "the agent never ran its script"
        if self.rewards == "ungraded" and not self._result.get("verifier"):
            return "the verifier never started"
        return None

    def facts(self, phase):
        """What observe.sh saw as the agent or as the verifier."""
        path = self.folder / phase / "facts.txt"
        return dict(line.split("=", 1) for line in path.read_text().splitlines()) if path.exists() else {}


def trials_of(job):
    return {trial.task: trial for trial in (Trial(path.parent) for path in job.glob("*/result.json"))}
