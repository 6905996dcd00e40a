"""A task's files as text."""

from trialyard.domain.text import decode_loosely, with_lf
from trialyard.formats.archives.tree import File, Folder, LinkError

DOCKERFILE = "environment/Dockerfile"
COMPOSE_FILE = "environment/docker-compose.yaml"
_MAX_BYTES = 1024 * 1024


def lookup(task: Folder, path: str) -> File | Folder | None:
    """A bad link is for `read_task` to report."""
    try:
        return task.find(path)
    except LinkError:
        return None


def read_text(task: Folder, path: str) -> str:
    """Empty if there is no such file."""
    file = lookup(task, path)
    # Docker builds a file with a Latin-1 comment, so it is still worth reading.
    return with_lf(decode_loosely(file.head(_MAX_BYTES))) if isinstance(file, File) else ""
