"""Ends some containers when their lifetime is over: LIFETIME CONTAINER_ID...

It runs in the host's process namespace, and knows a container's processes by the id in the name of their cgroup.
"""

import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

# An engine waits at most a minute before it restarts a container.
_LONGEST_RESTART_DELAY = 70
# Short enough to kill a restart while it is under way, after which the engine gives the container up.
_POLL_SECONDS = 0.01


def processes() -> set[str]:
    return {name for name in os.listdir("/proc") if name.isdigit()}  # noqa: PTH208


def kill(pids: set[str], containers: list[str]) -> bool:
    """Kill those that are in the containers. Returns whether there were any."""
    found = False
    for pid in pids:
        with suppress(OSError):
            cgroups = Path("/proc", pid, "cgroup").read_text(errors="replace")
            if any(container in cgroups for container in containers):
                os.kill(int(pid), signal.SIGKILL)
                found = True
    return found


def main(lifetime: float, containers: list[str]) -> None:
    # If the engine restarts, the services may come back, and so does this, with the same deadline.
    with suppress(FileExistsError):
        Path("/started").touch(exist_ok=False)
    deadline = Path("/started").stat().st_mtime + lifetime
    while (left := deadline - time.time()) > 0:
        time.sleep(min(left, 60))
    recent, known, last_kill = set[str](), set[str](), time.monotonic()
    while time.monotonic() < last_kill + _LONGEST_RESTART_DELAY:
        # A new process joins its container's cgroup a moment after it appears, so it is looked at for a second.
        for _ in range(round(1 / _POLL_SECONDS)):
            if kill(processes() - known, containers):
                last_kill = time.monotonic()
            time.sleep(_POLL_SECONDS)
        known, recent = recent & processes(), processes()


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
