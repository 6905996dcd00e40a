"""A Dockerfile as instructions with their lines."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

_ESCAPE = re.compile(r"(?:#[^\n=]*=[^\n]*\n)*?#\s*escape\s*=\s*(\S)", re.IGNORECASE)
_HEREDOC_OR_QUOTE = re.compile(r"""(?<![^\s\d])<<-?(["']?)([A-Za-z_][\w.-]*)\1|"[^"]*"|'[^']*'""")


@dataclass(frozen=True)
class DockerfileInstruction:
    """One instruction, with its continuation lines joined."""

    line: int
    last_line: int
    keyword: str
    arguments: str


def instructions(dockerfile: str) -> Iterator[DockerfileInstruction]:
    escape = directive[1] if (directive := _ESCAPE.match(dockerfile)) else "\\"
    heredocs: list[str] = []
    pieces: list[str] = []
    start = 0
    for number, line in enumerate(map(str.strip, dockerfile.split("\n")), 1):
        if heredocs:
            heredocs = heredocs[line == heredocs[0] :]
        elif line and not line.startswith("#"):
            start = start if pieces else number
            pieces.append(line.removesuffix(escape))
            if line.endswith(escape):
                continue
            keyword, *rest = " ".join(pieces).split(maxsplit=1) or [""]
            found, pieces = DockerfileInstruction(start, number, keyword.upper(), "".join(rest)), []
            if found.keyword in ("RUN", "COPY", "ADD"):
                heredocs = [match[2] for match in _HEREDOC_OR_QUOTE.finditer(found.arguments) if match[2]]
            yield found


def insert_after_each_from(dockerfile: str, added: Sequence[str]) -> str:
    lines = dockerfile.split("\n")
    for end in reversed([found.last_line for found in instructions(dockerfile) if found.keyword == "FROM"]):
        lines[end:end] = added
    return "\n".join(lines)
