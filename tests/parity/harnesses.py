"""Harbor and Trialyard, each run through its own command."""

import shutil
import tempfile
from pathlib import Path

from tests.bench.context import QuietSite
from tests.parity.images import sidecar_image
from tests.parity.trials import trials_of
from tests.support.harbor_command import TOOLS, HarborCommand
from tests.support.models import KEY
from tests.support.python_agents import driver_settings
from tests.support.tasks import tree, write

_KEYS = {"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY}


def _emptied(folder):
    shutil.rmtree(folder, ignore_errors=True)
    return folder


def _files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes().decode() for path in folder.rglob("*") if path.is_file()}


class Harnesses:
    """Each harness takes the files of each task by its name, works in `folder`, and returns the trials by that name."""

    def __init__(self, models, concurrency):
        self._models, self.engine, self._concurrency = models, models.engine, concurrency

    def harbor(self, agent, tasks, folder):
        """A trial is kept with a copy of its inputs, so that a later run can tell whether it is current."""
        (kept := folder / "harbor").mkdir(parents=True, exist_ok=True)
        inputs = {name: files | {"flags": repr(agent.flags)} for name, files in tasks.items()}
        current = {
            name
            for name, trial in trials_of(kept).items()
            if not trial.omission(agent) and _files_in(trial.folder / "inputs") == inputs.get(name)
        }
        if due := {name: files for name, files in tasks.items() if name not in current}:
            for name in due:
                _emptied(kept / name)
            job = _emptied(folder / "harbor-job")
            self._run_harbor(agent, write(_emptied(folder / "tasks"), tree(due)), job)
            for name, trial in trials_of(job).items():
                write(trial.folder.rename(kept / name) / "inputs", inputs[name])
        return trials_of(kept)

    def _run_harbor(self, agent, tasks, job):
        # Harbor's containers have no name for the engine's machine.
        host = self.engine.gateway
        url = f"http://{host}:{self._models.port}"
        env = _KEYS | {
            "ANTHROPIC_BASE_URL": url,
            "OPENAI_BASE_URL": f"{url}/v1",
            "PYTHONPATH": str(Path(__file__).with_name("sidecar")),
            "PARITY_SIDECAR_IMAGE": sidecar_image(self.engine),
        }
        flags = [*agent.flags, "-n", self._concurrency, "--env", "offline_docker:OfflineDocker"]
        if agent.is_terminus:
            flags += ["--ak", "record_terminal_session=false"]
        elif agent.is_real:
            flags += ["--ak", "skip_install=true", "--allow-agent-host", host]
        with tempfile.TemporaryDirectory() as home:
            HarborCommand(Path(home), self.engine, env).run(tasks, job, *flags)

    def trialyard(self, agent, tasks, folder):
        source, job = write(_emptied(folder / "tasks"), tree(tasks)), _emptied(folder / "trialyard")
        env = _KEYS | {"ANTHROPIC_BASE_URL": self._models.url, "OPENAI_HOST": self._models.url}
        flags = [*agent.flags, "-n", self._concurrency, "-p", source, "-o", folder, "--job-name", job.name]
        settings = driver_settings(self.engine) if agent.is_terminus else {"agent_files": TOOLS / "agents"}
        with tempfile.TemporaryDirectory() as home, QuietSite(Path(home), None, self.engine) as site:
            process = site.start("run", "-q", *flags, env=env, **settings)
            # The exit code says nothing here, because it is 1 when every chosen case is rightly ungraded.
            process.popen.wait()
            job.with_suffix(".log").write_text(process.stderr)
            assert job.exists(), process.stdout + process.stderr[-3000:]
        return trials_of(job)
