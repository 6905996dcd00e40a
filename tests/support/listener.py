"""A server that shows what reached it. Run as a script, in a container: [TCP_PORT...]

It prints its port, on which it answers HTTP and prints each UDP datagram. It also answers HTTP on the ports given.
"""

import socket
import sys
from contextlib import suppress
from threading import Thread


def answer(server):
    while True:
        with suppress(OSError), server.accept()[0] as connection:
            connection.recv(65536)
            connection.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")


if __name__ == "__main__":
    ports = [0, *map(int, sys.argv[1:])]
    servers = [socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True) for port in ports]
    datagrams = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    datagrams.bind(servers[0].getsockname())
    for each in servers:
        Thread(target=answer, args=(each,)).start()
    print(datagrams.getsockname()[1], flush=True)
    while True:
        print(datagrams.recv(65536), flush=True)
