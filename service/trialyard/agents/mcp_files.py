"""The text that tells an agent about its MCP servers, in the form that each program reads."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import count

from trialyard.domain.jobs.profiles import McpFormat
from trialyard.domain.tasks.mcp import McpServer, Transport

# A tool's name begins with its server's, and providers take at most 64 characters.
_NAME_LENGTH = 32
_START_SECONDS = 60
_CALL_SECONDS = 300

# A server with one of these names would be dropped, or take the place of a part of the program.
_CLAUDE_NAMES = ("claude-in-chrome", "computer-use", "ide", "workspace")
_GOOSE_NAMES = (
    *("analyze", "apps", "chatrecall", "code_execution", "developer", "extensionmanager", "orchestrator"),
    *("scheduler", "skills", "summarize", "summon", "todo", "tom"),
)

_Named = Mapping[str, McpServer]


def render(format: McpFormat, servers: Sequence[McpServer]) -> str:  # noqa: A002
    """Return the configuration for servers whose variables are resolved and whose transports the agent supports."""
    match format:
        case "claude":
            return _claude(_by_safe_name(servers, _CLAUDE_NAMES))
        case "codex":
            return _codex(_by_safe_name(servers))
        case "goose":
            return _goose(_by_safe_name(servers, _GOOSE_NAMES))
        case "instruction":
            return _instruction(servers)


def _by_safe_name(servers: Sequence[McpServer], reserved: Sequence[str] = ()) -> _Named:
    named: dict[str, McpServer] = {}
    for server in servers:
        stem = re.sub(r"[^A-Za-z0-9-]+", "_", server.name)[:_NAME_LENGTH].strip("_") or "server"
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        taken = {name.lower() for name in (*reserved, *named)}
        named[next(name for name in names if name.lower() not in taken)] = server
    return named


def _claude(servers: _Named) -> str:
    def entry(server: McpServer) -> dict[str, object]:
        if server.transport is Transport.STDIO:
            return {"type": "stdio", "command": server.command, "args": server.args, "env": server.env}
        kind = "sse" if server.transport is Transport.SSE else "http"
        # Headers are expanded a second time, on connecting.
        headers = {name: _unexpandable(value) for name, value in server.headers.items()}
        return {"type": kind, "url": server.url, "headers": headers}

    text = json.dumps({"mcpServers": {name: entry(server) for name, server in servers.items()}}, indent=2)
    return _unexpandable(text) + "\n"


def _unexpandable(text: str) -> str:
    # Claude Code expands ${NAME} and has no escape, so the dollar comes from the default of an unset variable.
    return text.replace("${", "${TRIALYARD_UNSET:-$}{")


def _codex(servers: _Named) -> str:
    lines = []
    for name, server in servers.items():
        lines += [f"[mcp_servers.{name}]", f"startup_timeout_sec = {_START_SECONDS}"]
        if server.transport is Transport.STDIO:
            lines += [f"command = {_quoted(server.command)}", f"args = {_quoted(server.args)}"]
            lines += [f"env.{_quoted(key)} = {_quoted(value)}" for key, value in server.env.items()]
        else:
            lines += [f"url = {_quoted(server.url)}"]
            lines += [f"http_headers.{_quoted(key)} = {_quoted(value)}" for key, value in server.headers.items()]
    return "".join(f"{line}\n" for line in lines)


def _goose(servers: _Named) -> str:
    def entry(server: McpServer) -> dict[str, object]:
        if server.transport is Transport.STDIO:
            return {"type": "stdio", "cmd": server.command, "args": server.args, "envs": server.env}
        return {"type": "streamable_http", "uri": server.url, "headers": server.headers}

    common = {"enabled": True, "description": "", "timeout": _CALL_SECONDS}
    extensions = {name: common | {"name": name} | entry(server) for name, server in servers.items()}
    # One key of config.yaml, to which the profile adds others.
    return f"extensions: {_quoted(extensions)}\n"


def _instruction(servers: Sequence[McpServer]) -> str:
    lines = ["You can use these MCP servers:"] if servers else []
    for server in servers:
        place = shlex.join([server.command or "", *server.args]) if server.transport is Transport.STDIO else server.url
        lines.append(f"- {server.name} ({server.transport}): {place}")
    return "".join(f"{line}\n" for line in lines)


def _quoted(value: object) -> str:
    """JSON that TOML and YAML read alike: they refuse surrogate pairs, and some characters unless escaped."""
    text = json.dumps(value, ensure_ascii=False)
    return re.sub(r"[\x7f-\x9f\u2028\u2029\ufeff\ufffe\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text)
