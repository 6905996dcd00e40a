"""What the text of a task's tests says about their needs."""

import re
from pathlib import Path

from trialyard.domain.tasks import Layout

_MAX_FILES = 200
_MAX_FILE_BYTES = 256 * 1024
_MAX_NAMES = 100
_SCRIPTS = ("", ".sh", ".bash", ".py", ".js", ".ts")
# A line of a hosts file, also where a script spells a tab as \t.
_HOSTS_ENTRY = re.compile(r"(?:\b127\.\d+\.\d+\.\d+|\b0\.0\.0\.0|::1)((?:(?:[ \t]|\\t)+\w[\w.-]*)+)", re.ASCII)
_FINDS_IN_LOGS = re.compile(r"""\bfind\s+["']?/logs/verifier["']?\s""")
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
    """Whether a script would see less in /logs/verifier if that were a link. `find` does not follow one."""
    return bool(_FINDS_IN_LOGS.search(text))


def minds_its_group(text: str) -> bool:
    """Whether a script may look at the open files of other processes, or at the group of files that it has made."""
    return bool(_NEEDS_ITS_GROUP.search(text))
