"""What the driver does in builds: it looks at an agent's class, and installs an agent in a task's image."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

from . import agents
from .environments import PATHS, BuildEnvironment
from .protocol import DESCRIPTION, HOME, STATE, InstallOrder


def describe(import_path: str) -> None:
    description = agents.describe(import_path)
    Path(DESCRIPTION).write_text(json.dumps(description))
    if agents.uses_tmux() and not description["problem"]:
        subprocess.run(["bash", Path(__file__).with_name("bundle_tmux.sh"), f"{HOME}/tmux"], check=True)


def install(order: InstallOrder) -> None:
    environment = BuildEnvironment(order["agent"], order["image_user"], os.environ | order["command_env"])
    os.environ.update(order["env"])
    # In a trial these are there before `install` is called.
    for folder in ("/installed-agent", order["agent"]["workdir"], PATHS.agent_dir / "setup"):
        Path(folder).mkdir(parents=True, exist_ok=True)
    for shared in map(Path, ("/logs/agent", "/opt/trialyard/home")):
        shared.mkdir(parents=True, exist_ok=True)
        shared.chmod(0o777)
    try:
        agent = agents.construct(order["agent"])
        with environment.scoped_exec_env(agent.extra_env):
            asyncio.run(agent.install(environment))
    except Exception as error:
        traceback.print_exc()
        # The last line becomes the trial's fault. Harbor ends its message with a stream that is always empty.
        sys.exit(" ".join(agents.summary(error).removesuffix("stderr: None").split()))
    shutil.rmtree(STATE)
