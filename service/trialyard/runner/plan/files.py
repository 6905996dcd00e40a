"""The files that an attempt puts into a sandbox."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from trialyard.domain.tasks.instructions import without_canary
from trialyard.domain.tasks.task import Task
from trialyard.domain.text import decode
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.harbor import staging
from trialyard.formats.harbor.task_md import read_instruction
from trialyard.runner.plan.agent import IN_SANDBOX, RUN_FOLDER, AgentPlan
from trialyard.runner.plan.environment import StagePosition
from trialyard.sandbox.protocol import output_path, state_folder


@dataclass(frozen=True)
class FilePlan:
    """Writes the tars for one sandbox during one stage. Each method takes the task's unpacked `folder`."""

    _task: Task
    _stage: StagePosition
    _agent: AgentPlan
    _certificates: Mapping[str, bytes]
    _starts_with_stage_files: bool

    def instruction(self, folder: Path) -> str:
        data = (folder / self._task.layout.instruction).read_bytes()
        return without_canary(read_instruction(data) if self._task.layout.instruction == "task.md" else decode(data))

    def add_first_files(self, tar: TarWriter, folder: Path, skills: Mapping[str, bytes]) -> None:
        tar.folder("logs/artifacts", 0o777)
        for path, data in self._certificates.items():
            tar.data(path, data)
        if self._starts_with_stage_files:
            self.add_stage_files(tar, folder, skills)

    def add_stage_files(self, tar: TarWriter, folder: Path, skills: Mapping[str, bytes]) -> None:
        layout = self._task.layout
        for name in ("agent", "verifier"):
            tar.folder(f"logs/{name}", 0o777)
        if self._agent.output_file in self._task.logs_used_by_tests:
            tar.link(f"logs/{self._agent.output_file}", output_path(self._stage.named("agent")))
        if self._agent.is_oracle and layout.solution:
            for name in self._solution_folders:
                staging.add_scripts_folder(tar, folder / layout.solution, name[1:])
        if self._agent.has_run_folder_in_sandbox:
            tar.folder(RUN_FOLDER[1:].rpartition("/")[0])
            self._agent.launch.add_files(tar, RUN_FOLDER[1:], IN_SANDBOX, self.instruction(folder), skills)

    @property
    def _solution_folders(self) -> list[str]:
        return ["/solution", "/oracle"][: 1 + self._task.layout.has_other_names] if self._agent.is_oracle else []

    @property
    def tests_folders(self) -> list[str]:
        return ["/tests", "/verifier"][: 1 + self._task.layout.has_other_names] if self._task.layout.tests else []

    @property
    def left_by_previous_stage(self) -> list[str]:
        """What the agent must not find: above all the tests, and what they printed."""
        output = state_folder(f"verify-{self._stage.number - 1}")
        return ["/tests", "/logs/agent", "/logs/verifier", output, *self.tests_folders[1:], *self._solution_folders]

    def add_tests(self, tar: TarWriter, folder: Path, logs: Mapping[str, bytes]) -> None:
        tar.folder("logs/verifier", 0o777)
        for path, content in logs.items():
            tar.data(f"logs/{path}", content)
        for name in self.tests_folders:
            for tests in self._task.layout.tests:
                staging.add_scripts_folder(tar, folder / tests, name[1:])
