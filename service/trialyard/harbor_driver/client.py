"""The command that carries an order. It hands the order and its own output to the server, and ends when the order does.

So each order has a deadline and an output of its own, while the agent stays in one process from set-up to last stage.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import traceback
from contextlib import suppress
from pathlib import Path

from .protocol import ERROR, PYTHON, STATE, OrderStatus

SERVER_PID = Path(STATE, "server-pid")
_SOCKET = Path(STATE, "socket")
_EXIT_CODE = Path(STATE, "exit-code")
_EXIT_SECONDS = 5
_KILLED = (128 + signal.SIGKILL, 128 + signal.SIGTERM)


def give_order() -> OrderStatus:
    """Have the server carry out the order on stdin, and start the server first if there is none."""
    try:
        status, error = _ask()
        Path(ERROR).write_text(error, errors="replace")
    except Exception:
        # Python's own exit code would read as an exception of the agent's.
        traceback.print_exc()
        return OrderStatus.BROKEN
    return status


def interrupt() -> None:
    with suppress(OSError, ValueError):
        os.kill(int(SERVER_PID.read_text()), signal.SIGUSR1)


def _ask() -> tuple[OrderStatus, str]:
    with socket.socket(socket.AF_UNIX) as server:
        if server.connect_ex(str(_SOCKET)):
            _start_server(server)
        socket.send_fds(server, [b"!"], [sys.stdin.fileno(), sys.stdout.fileno()])
        if answer := server.makefile().readline():
            status, error = json.loads(answer)
            return OrderStatus(status), error
    return _explain_exit()


def _start_server(client: socket.socket) -> None:
    for path in (_SOCKET, _EXIT_CODE, SERVER_PID):
        path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(_SOCKET))
        listener.listen()
        number = listener.fileno()
        line = f"{PYTHON} -um {__package__} serve {number} & exec {number}>&-; wait $!; echo $? >{_EXIT_CODE}"
        subprocess.Popen(["bash", "-pc", line], pass_fds=[number], stdin=subprocess.DEVNULL)
        client.connect(str(_SOCKET))


def _explain_exit() -> tuple[OrderStatus, str]:
    """Say why the server has gone. An agent's code can exit or crash, but a kill comes from outside."""
    give_up_at = time.monotonic() + _EXIT_SECONDS
    while time.monotonic() < give_up_at:
        with suppress(OSError, ValueError):
            if (code := int(_EXIT_CODE.read_text())) in _KILLED:
                break
            return OrderStatus.RAISED, f"SystemExit: its process ended with code {code}"
        time.sleep(0.02)
    return OrderStatus.BROKEN, "its process was killed"
