"""Sends the command in a variable to the proxy's process, and prints the reply: send.py SOCKET VARIABLE.

It runs for every command, so it imports only built-in modules: stock images have no compiled bytecode.
"""

import _socket
import posix
import sys
import time


def main(name: str, variable: str) -> None:
    connection = _socket.socket(_socket.AF_UNIX)
    # The proxy may still be starting. The worker bounds the wait.
    while connection.connect_ex(f"\0{name}"):
        time.sleep(0.01)
    connection.sendall(posix.environ[variable.encode()])
    connection.shutdown(_socket.SHUT_WR)
    while reply := connection.recv(65536):
        sys.stdout.buffer.write(reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
