"""Functions for a capped child to call."""

import mmap
import os
import re
import time
from pathlib import Path

from trialyard.system.capped_child import parsing, reading


def shout(source, target):
    target.write(source.read().upper())
    return os.getpid()


def backtrack():
    re.match(r"(a+)+b", "a" * 100)


def allocate():
    return len(b"x" * 2**30)


def allocate_unrefused():
    """Linux leaves shared memory out of the limit, as macOS does all memory."""
    with mmap.mmap(-1, 2**31) as shared:
        for at in range(0, len(shared), mmap.PAGESIZE):
            shared[at] = 1


def in_file(function):
    with reading("task"), parsing("file"):
        function()


def wait_in_file(seconds):
    in_file(lambda: time.sleep(seconds))
    return "done"


def hold(pipe):
    with Path(pipe).open("w") as held:
        print("held", file=held, flush=True)
        backtrack()
