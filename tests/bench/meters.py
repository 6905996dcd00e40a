"""Reads the machine's process table, and times requests."""

import asyncio
import os
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

_TICKS = os.sysconf("SC_CLK_TCK")


def _stats():
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            yield int(path.parent.name), path.read_text().rpartition(")")[2].split()


def cpu_seconds(*pids):
    """Of these processes and their children, those that have ended too."""
    own = [fields for pid, fields in _stats() if pid in pids or int(fields[1]) in pids]
    return sum(int(ticks) for fields in own for ticks in fields[11:15]) / _TICKS


def readers_of(pid):
    """The children in which a process reads uploads. Before its exec, a child is only a view of its parent."""
    found = set()
    for child in (child for child, fields in _stats() if int(fields[1]) == pid):
        with suppress(OSError):
            found |= {child} if b"capped_child" in Path(f"/proc/{child}/cmdline").read_bytes() else set()
    return found


def resident_mb(pid):
    """Of a process and its readers together."""
    pids = {pid, *readers_of(pid)}
    return sum(int(fields[21]) for each, fields in _stats() if each in pids) * os.sysconf("SC_PAGE_SIZE") / 2**20


def children():
    return [pid for pid, fields in _stats() if int(fields[1]) == os.getpid()]


def processes_of(containers):
    """Those that run in these containers, and the engine's shims, which have a container's id as an argument."""
    found = []
    for pid, _ in _stats():
        with suppress(OSError):
            text = b"".join(Path(f"/proc/{pid}/{name}").read_bytes() for name in ("cgroup", "cmdline"))
            found += [pid] * any(container.encode() in text for container in containers)
    return found


def proportional_mb(pids):
    """A page that several processes share is divided among them, so the figures of different processes add up."""
    total = 0
    for pid in pids:
        with suppress(OSError, IndexError):
            total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0])
    return total / 1024


def machine_cpu_seconds():
    user, nice, system, _, _, hard, soft = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + hard + soft) / _TICKS


def sleepers(seconds):
    found = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            found += [path] * (path.read_bytes() == b"sleep\0%d\0" % seconds)
    return found


def seconds_until_gone(processes, began):
    for path in processes:
        with suppress(OSError):
            while path.read_bytes():
                assert time.perf_counter() - began < 120, "the agent was not stopped"
                time.sleep(0.002)
    return time.perf_counter() - began


def timed(action):
    began = time.perf_counter()
    result = action()
    return time.perf_counter() - began, result


@dataclass(frozen=True)
class Polled:
    rate: float
    p99: float


def poll(url, headers, expected, *, pollers=16, seconds=10):
    """With bare sockets, because an HTTP library would take as much of the machine as the server does."""
    address = urlsplit(url)
    lines = [f"GET {address.path} HTTP/1.1", f"Host: {address.netloc}", *(f"{k}: {v}" for k, v in headers.items())]
    request, waits = "\r\n".join([*lines, "", ""]).encode(), []

    async def poller(until):
        reader, writer = await asyncio.open_connection(address.hostname, address.port)
        while (began := time.perf_counter()) < until:
            writer.write(request)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            body = await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
            assert head.startswith(b"http/1.1 200"), (head, body)
            assert expected in body, body
            waits.append(time.perf_counter() - began)
        writer.close()

    async def all_pollers():
        await asyncio.gather(*(poller(time.perf_counter() + seconds) for _ in range(pollers)))

    took, _ = timed(lambda: asyncio.run(all_pollers()))
    return Polled(len(waits) / took, statistics.quantiles(waits, n=100)[-1])
