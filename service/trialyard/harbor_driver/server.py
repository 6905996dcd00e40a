"""The process that holds the agent, and takes orders from `client`."""

import asyncio
import json
import logging
import os
import signal
import socket
import traceback
from contextlib import suppress

from .agents import summary
from .client import SERVER_PID
from .protocol import Order, Status
from .session import Session


def serve(listener_descriptor: int) -> None:
    listener = socket.socket(fileno=listener_descriptor)
    listener.set_inheritable(False)
    listener.setblocking(False)
    (handler := logging.StreamHandler()).setLevel(logging.INFO)
    logging.getLogger("harbor").addHandler(handler)
    asyncio.run(_take_orders(listener))


async def _take_orders(listener: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    session: Session | None = None
    loop.add_signal_handler(signal.SIGUSR1, lambda: session.interrupt() if session else None)
    SERVER_PID.write_text(str(os.getpid()))
    while True:
        with (await loop.sock_accept(listener))[0] as client:
            try:
                order = _receive(client)
                session = session or Session(order)
                result = await session.carry_out(order)
            except Exception as error:
                traceback.print_exc()
                result = Status.BROKEN, summary(error)
            with suppress(OSError):
                client.sendall(json.dumps(result).encode() + b"\n")


def _receive(client: socket.socket) -> Order:
    """Read the client's order, and print to the client's output from now on."""
    client.setblocking(True)
    source, output = socket.recv_fds(client, 1, 2)[1]
    for own in (1, 2):
        os.dup2(output, own)
    os.close(output)
    with os.fdopen(source, "rb") as file:
        order: Order = json.load(file)
    return order
