"""The agents that both harnesses can run."""

import json
import tomllib
from dataclasses import dataclass

from tests.support.daemon import PROJECT
from tests.support.python_agents import typed_until_it_ends

# Some cases have budgets of a few seconds. On a busy machine Harbor's own calls take that long, and a real agent's
# start takes longer. Those that are meant to overrun still do.
_TIMEOUT_MULTIPLIER, _REAL_AGENT_TIMEOUT_MULTIPLIER = 3, 10


@dataclass(frozen=True)
class Agent:
    name: str
    model: str | None = None
    setup: str = ""
    """Bash that puts its program on PATH for Harbor, once its package is unpacked in the working directory."""

    @property
    def is_real(self):
        return self.model is not None

    @property
    def is_terminus(self):
        """Its loop runs outside the sandbox, so it has no package."""
        return self.name == "terminus-2"

    @property
    def version(self):
        return tomllib.loads((PROJECT / f"config/agents/{self.name}.toml").read_text())["version"]

    @property
    def flags(self):
        """Those that mean the same to both harnesses."""
        real = ["-m", self.model, "--agent-timeout-multiplier", _REAL_AGENT_TIMEOUT_MULTIPLIER]
        return ["-a", self.name, "--timeout-multiplier", _TIMEOUT_MULTIPLIER, *(real if self.is_real else [])]

    def step(self, command):
        """The line of an instruction that makes the scripted model have this agent run a command."""
        if self.name == "codex":
            # It would otherwise stop waiting after 10 s, and the model would say that it was done.
            return f"TOOL: exec_command {json.dumps({'cmd': command, 'yield_time_ms': 30_000})}"
        return typed_until_it_ends(command, 1) if self.is_terminus else f"RUN: {command}"


_MINI_SETUP = (
    "python3 -m venv --without-pip venv && echo $PWD/site >$(echo venv/lib/*/site-packages)/agent.pth"
    ' && sed "1c#!$PWD/venv/bin/python" site/bin/mini-swe-agent | install /dev/stdin /usr/local/bin/mini-swe-agent'
    # Compiled here, or each trial would do it again.
    " && LITELLM_LOCAL_MODEL_COST_MAP=True venv/bin/python -c 'import litellm, minisweagent.run.mini'"
)
AGENTS = {
    agent.name: agent
    for agent in (
        Agent("oracle"),
        Agent("claude-code", "anthropic/claude-sonnet-4-5", "ln -s $PWD/claude /usr/local/bin"),
        Agent("codex", "openai/gpt-5.1", "ln -s $PWD/vendor/*/bin/codex /usr/local/bin"),
        Agent("mini-swe-agent", "openai/gpt-4.1", _MINI_SETUP),
        Agent("terminus-2", "openai/gpt-4.1"),
    )
}
