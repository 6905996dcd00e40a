"""Tells an agent's command that never started from an agent that failed."""

import re

_KEPT_BYTES = 2000
_CANNOT_EXECUTE = (126, 127)
_SYNTAX_ERROR = 2
# From the shell that runs the agent's script, and not from one that the agent has started.
_OWN_SHELL = re.compile(
    r"\S*/run/agent\.sh: (?:line \d+: )?"
    r"(.*(not found|No such file or directory|Permission denied|Is a directory|cannot execute).*)"
)
# From what stands between the shell and a program.
_LOADER = re.compile(r"((\S*env|timeout|nohup): .*No such file or directory|\S+: error while loading shared libr.*)")


class ShellErrors:
    """Keeps the end of an agent's output. The exit code alone will not do: an agent can end with any."""

    def __init__(self) -> None:
        self._tail = b""
        self._is_whole = True

    def feed(self, chunk: bytes | bytearray) -> None:
        self._is_whole &= len(self._tail) + len(chunk) <= _KEPT_BYTES
        self._tail = (self._tail + chunk[-_KEPT_BYTES:])[-_KEPT_BYTES:]

    def start_failure(self, exit_code: int | None) -> str:
        """Return why the command could not be started, or nothing if it was."""
        # A line that was cut may begin with the end of a secret.
        lines = self._tail.decode(errors="replace").splitlines()[not self._is_whole :]
        if not lines:
            return ""
        if exit_code == _SYNTAX_ERROR and self._is_whole and all("/run/agent.sh: " in line for line in lines):
            return lines[0].partition("/run/agent.sh: ")[2]
        if exit_code not in _CANNOT_EXECUTE:
            return ""
        found = _OWN_SHELL.fullmatch(lines[-1]) or (_LOADER.fullmatch(lines[0]) if len(lines) == 1 else None)
        return found[1] if found else ""
