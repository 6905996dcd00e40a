"""Harbor 0.26's own command, kept apart from the developer's settings."""

import os
import subprocess

from tests.support.daemon import PROJECT

TOOLS = PROJECT / ".venv/tools"
_PROGRAM = TOOLS / "whole_harbor/bin/harbor"


class HarborCommand:
    def __init__(self, home, engine, env=None):
        (plugins := home / "docker/cli-plugins").mkdir(parents=True)
        (plugins / "docker-compose").symlink_to(TOOLS / "compose/bin/docker-compose")
        self._env = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "DOCKER_HOST": engine.url,
            "DOCKER_CONFIG": str(plugins.parent),
            "COMPOSE_BAKE": "false",
            "HARBOR_TELEMETRY": "0",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        } | (env or {})

    def run(self, tasks, job, *flags, env=None):
        """Runs a folder of tasks, and writes the folder `job`."""
        words = [_PROGRAM, "run", "-y", "-q", "-p", tasks, "-o", job.parent, "--job-name", job.name, *flags]
        env = self._env | (env or {})
        done = subprocess.run(list(map(str, words)), env=env, capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stdout + done.stderr

    def serve(self, *flags):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        return subprocess.Popen([_PROGRAM, "serve", *map(str, flags)], env=self._env, **quiet)
