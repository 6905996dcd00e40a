"""What an agent is handed: its variables, and the files of its run folder. docs/reference/agents.md lists them."""

import io
import json
import posixpath
import re
import shlex
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass

from trialyard.agents import mcp_files
from trialyard.agents.catalog import providers
from trialyard.domain.jobs.pins import MODEL_KEY
from trialyard.domain.jobs.profiles import Role
from trialyard.domain.tasks.mcp import McpServer, merge
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.runner.spec import AttemptSpec
from trialyard.sandbox.protocol import AGENT_FOLDER
from trialyard.sandbox.script_texts import script_text

RUN_FOLDER = "/opt/trialyard/run"
# Claude Code's login, which the relay cannot use and which would let the agent call Anthropic past it.
_SUBSCRIPTION = "CLAUDE_CODE_OAUTH_TOKEN"
_PREAMBLE = """[[ -d ${HOME-} && -w $HOME ]] || export HOME=${TRIALYARD_RUN%/*}/home
"""
# Bash's own message goes where the command's errors were sent, which may be a file. The worker has to see it too.
_REPORT_MISSING = """command_not_found_handle() {
  echo "${BASH_SOURCE[1]}: line $BASH_LINENO: $1: command not found" >&2
  [[ ${BASH_SOURCE[1]} != "$0" || /proc/$$/fd/2 -ef /dev/fd/2 ]] || echo "$0: $1: command not found" >"/proc/$$/fd/2"
  return 127
}
"""
_ON_PATH = """for folder in "$TRIALYARD_AGENT_DIR"/{}; do PATH=$folder:$PATH; done; unset folder
"""


@dataclass(frozen=True)
class AgentPaths:
    model_url: str
    run: str = RUN_FOLDER
    logs: str = "/logs/agent"


def line_for(script: str) -> str:
    """From a file, so that no `pkill -f` finds the agent by the words of its own command."""
    return f'exec bash "$TRIALYARD_RUN/{script}.sh"'


class Launch:
    def __init__(self, assignment: AttemptSpec, known: Mapping[str, str]) -> None:
        self._assignment = assignment
        self._known = known
        self._pin, self._provider, self._profile = assignment.pin, assignment.setup.provider, assignment.setup.profile
        is_agent = self._profile.role is Role.AGENT
        environment = assignment.task.environment
        self._servers = merge(environment.mcp_servers, self._pin.mcp_servers) if is_agent else []
        self.task_skills = environment.skills_dir if is_agent else None
        self.has_folder = self._profile.role in (Role.AGENT, Role.PROBE)

    def servers(self) -> list[McpServer]:
        """Raises TaskError if a variable is missing."""
        return [server.resolve(self._known) for server in self._servers]

    def env(self, places: AgentPaths, *, public: bool) -> dict[str, str]:
        secrets, provider = dict(self._assignment.secrets), self._provider
        key = secrets.pop(MODEL_KEY, "")
        given = self._pin.env | secrets
        if not self.has_folder:
            return self._profile.env | given
        own = self._own_variables(places, public)
        if provider is None:
            return self._profile.env | given | own
        withheld = {_SUBSCRIPTION, *(name for each in providers().values() for name in each.key_variables)}
        # An AWS access key that does not sign the model's calls is there for the task.
        withheld |= set(provider.signing_variables if "\n" in key else ())
        given = {name: value for name, value in given.items() if name not in withheld}
        values = {"url": places.model_url, "token": self._assignment.stage_token, "region": provider.region}
        filled = {name: text.format_map(values) for name, text in provider.env.items() if "{" in text}
        own |= {"TRIALYARD_MODEL_URL": values["url"], "TRIALYARD_MODEL_TOKEN": values["token"]}
        return self._profile.env | provider.env | given | filled | own

    def _own_variables(self, places: AgentPaths, public: bool) -> dict[str, str]:
        model, options = self._pin.model, self._pin.agent.options
        variables = {
            "RUN": places.run,
            "LOGS": places.logs,
            "INSTRUCTION": f"{places.run}/instruction.md",
            "NETWORK": "public" if public else "restricted",
            "AGENT_DIR": self._profile.install.has_files and AGENT_FOLDER,
            "MCP": self._servers and f"{places.run}/mcp",
            "SKILLS": (self._pin.skills or self.task_skills) and f"{places.run}/skills",
            **({"MODEL": str(model), "MODEL_NAME": model.name, "PROVIDER": model.provider} if model else {}),
            **{f"OPTION_{name.upper()}": v if isinstance(v, str) else json.dumps(v) for name, v in options.items()},
        }
        return {f"TRIALYARD_{name}": value for name, value in variables.items() if isinstance(value, str)}

    def add_files(
        self, tar: TarWriter, at: str, places: AgentPaths, instruction: str, skills: Mapping[str, bytes]
    ) -> None:
        """`at` is the run folder's path in the archive, and `skills` has each skill's tar by its name."""
        profile, text = self._profile, self.prompt(instruction, places)
        tar.folder(at, 0o777)
        # Not in the run folder, because a server that the agent leaves running may need it.
        tar.folder(posixpath.join(posixpath.dirname(at), "home"), 0o777)
        tar.data(f"{at}/instruction.md", text.encode())
        on_path = "".join(_ON_PATH.format(_as_glob(folder)) for folder in reversed(profile.install.path))
        scripts = (("agent", self._agent_preamble(places), profile.command), ("check", "", profile.check))
        for name, preamble, script in scripts:
            if script:
                tar.data(f"{at}/{name}.sh", f"{_PREAMBLE}{preamble}{on_path}{script}\n".encode())
        if self._servers and profile.mcp:
            tar.data(f"{at}/mcp", mcp_files.render(profile.mcp.format, self.servers()).encode())
        if skills or self.task_skills:
            # Some agents put skills of their own beside these.
            tar.folder(f"{at}/skills", 0o777)
        for name, packed in skills.items():
            _add_skill(tar, f"{at}/skills/{name}", packed)

    def _agent_preamble(self, places: AgentPaths) -> str:
        # Not exported, so the model is not told.
        own = f"TRIALYARD_BUDGET={int(self._assignment.task.agent.budget)}\n"
        own += _REPORT_MISSING * (self._pin.agent.command is not None)
        if not self._profile.loads_bashrc or self._profile.on_host:
            return own
        kept = {*self.env(places, public=True), *(self._provider.key_variables if self._provider else ())} - {"PATH"}
        return f"{own}{script_text('bashrc')}load_bashrc {shlex.join(sorted(kept))}\n"

    def prompt(self, instruction: str, places: AgentPaths) -> str:
        """With what the agent can be told in no other way."""
        profile, parts = self._profile, []
        if self._servers and profile.mcp and profile.mcp.format == "instruction":
            parts.append(mcp_files.render("instruction", self.servers()))
        if profile.skills == "instruction" and (self._pin.skills or self.task_skills):
            folder = f"{places.run}/skills"
            listed = "".join(f"- {folder}/{skill.name}/SKILL.md: {skill.description}\n" for skill in self._pin.skills)
            parts.append(f"Each folder in {folder} is a skill. Read its SKILL.md if it fits the task.\n{listed}")
        return "\n".join([instruction.rstrip("\n") + "\n", *parts]) if parts else instruction


def _as_glob(pattern: str) -> str:
    return re.sub(r"([^\w*?/.-])", r"\\\1", pattern)


def _add_skill(tar: TarWriter, at: str, packed: bytes) -> None:
    tar.folder(at)
    with tarfile.open(fileobj=io.BytesIO(packed), encoding="utf-8") as skill:
        for member in skill:
            if content := skill.extractfile(member):
                tar.data(f"{at}/{member.name}", content.read(), executable=bool(member.mode & 0o100))
            else:
                tar.folder(f"{at}/{member.name}")
