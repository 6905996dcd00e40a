"""What the text of a task's tests says about their needs."""

import re
from pathlib import Path

from trialyard.domain.tasks.task import Layout

_MAX_FILES = 200
_MAX_FILE_BYTES = 256 * 1024
_MAX_NAMES = 100
_SCRIPTS = ("", ".sh", ".bash", ".py", ".js", ".ts")
# A line of a hosts file, also where a script spells a tab as \t.
_HOSTS_ENTRY = re.compile(r"(?:\b127\.\d+\.\d+\.\d+|\b0\.0\.0\.0|::1)((?:(?:[ \t]|\\t)+\w[\w.-]*)+)", re.ASCII)
_NAMES_THE_LOGS = re.compile(r"""\b(\w{1,60})=["']?(?:\$\{\w{1,60}:-)?/logs\b""")
_SEES_A_LINK = r"""\b(find|stat|du|mountpoint)( +-\S{1,20}( %\S{1,20})?){0,4} +["']?(LOGS)(/verifier)?["']?[\s;)]"""
_CHANGES_USER = r"\b(su|runuser|gosu|sudo -u) .{0,500}(LOGS)"
_NEEDS_ITS_GROUP = re.compile(
    r"\b(lsof|fuser|psutil)\b|\b(ss|netstat)\b\W{1,9}\w{0,9}p|/proc/|%U:%G|%u:%g|\bid -g|st_gid|getgid"
)


def read_tests(folder: Path, layout: Layout) -> str:
    """Return the text of the scripts among the tests, or of as many as can be read at once."""
    found = (path for tests in layout.tests for path in (folder / tests).rglob("*") if path.suffix in _SCRIPTS)
    texts = []
    for path in sorted(filter(Path.is_file, found), key=lambda path: len(path.parts))[:_MAX_FILES]:
        with path.open(encoding="utf-8", errors="replace") as file:
            texts.append(file.read(_MAX_FILE_BYTES))
    return "\n".join(texts)


def loopback_names(text: str) -> list[str]:
    """Return the names that a script may add to /etc/hosts for the sandbox itself."""
    entries = _HOSTS_ENTRY.findall(text) if "/etc/hosts" in text else []
    names = dict.fromkeys(name[:255] for entry in entries for name in entry.replace("\\t", " ").split())
    return list(names)[:_MAX_NAMES]


def minds_a_link(text: str) -> bool:
    """Whether a script may notice that /logs/verifier is a link which only its own user can follow."""
    variables = dict.fromkeys(_NAMES_THE_LOGS.findall(text)[:_MAX_NAMES])
    logs = "|".join(["/logs/?", *(rf"\$\{{?{name}\b\}}?" for name in variables)])
    return any(re.search(pattern.replace("LOGS", logs), f"{text}\n") for pattern in (_SEES_A_LINK, _CHANGES_USER))


def minds_its_group(text: str) -> bool:
    """Whether a script may look at the open files of other processes, or at the group of files that it has made."""
    return bool(_NEEDS_ITS_GROUP.search(text))
