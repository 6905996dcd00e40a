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
from .protocol import Order, OrderStatus
from .session import AgentSession

_LINGER_SECONDS = 60


def serve(listener_descriptor: int) -> None:
    listener = socket.socket(fileno=listener_descriptor)
    listener.set_inheritable(False)
    listener.setblocking(False)
    (handler := logging.StreamHandler()).setLevel(logging.INFO)
    logging.getLogger("harbor").addHandler(handler)
    asyncio.run(_take_orders(listener))


async def _take_orders(listener: socket.socket) -> None:
    loop = asyncio.get_running_loop()
    session: AgentSession | None = None
    ending: asyncio.TimerHandle | None = None
    loop.add_signal_handler(signal.SIGUSR1, lambda: session.interrupt() if session else None)
    SERVER_PID.write_text(str(os.getpid()))
    while True:
        with (await loop.sock_accept(listener))[0] as client:
            if ending:
                ending.cancel()
            try:
                order = _receive(client)
                session = session or AgentSession(order)
                result = await session.carry_out(order)
            except Exception as error:
                traceback.print_exc()
                result = OrderStatus.BROKEN, summary(error)
            with suppress(OSError):
                client.sendall(json.dumps(result).encode() + b"\n")
        # After its deadline, the agent is kept only for a worker that comes at once to collect its logs.
        ending = loop.call_later(_LINGER_SECONDS, _end_everything) if result[0] is OrderStatus.TIMED_OUT else None


def _end_everything() -> None:
    with suppress(OSError):
        os.kill(-1, signal.SIGKILL)
    os.kill(os.getpid(), signal.SIGKILL)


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
