import os
import signal
import subprocess
import sys
import tempfile
from functools import partial

import anyio
import pytest

from tests.support import costly
from tests.support.daemon import PROJECT
from trialyard.domain.errors import UnavailableError
from trialyard.system.capped import Cap, PastCapError, call

AMPLE = Cap(cpu_seconds=600, memory_mb=100)


async def test_files_are_shared_errors_come_back_and_the_child_is_used_again(tmp_path):
    children = set()
    for text in (b"one", b"two"):
        with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as target:
            source.write(text)
            children.add(await call(partial(costly.shout, source, target), AMPLE, tmp_path))
            assert target.read() == text.upper()
        with pytest.raises(ValueError, match="invalid literal"):
            await call(partial(int, "x"), AMPLE, tmp_path)
    assert len(children) == 1
    assert os.getpid() not in children


@pytest.mark.parametrize(
    ("function", "cause"),
    [(costly.backtrack, "CPU time"), (costly.allocate, "100 MiB"), (costly.allocate_unrefused, "100 MiB")],
)
async def test_a_call_past_its_cap_names_the_cause_and_the_file(tmp_path, function, cause):
    cap = Cap(cpu_seconds=0.2, memory_mb=100) if function is costly.backtrack else AMPLE
    with pytest.raises(PastCapError) as raised:
        await call(partial(costly.in_file, function), cap, tmp_path)
    assert [(each.file, cause in each.message) for each in raised.value.findings] == [("task/file", True)]


async def test_time_spent_waiting_does_not_count(tmp_path):
    assert await call(partial(costly.wait_in_file, 0.5), Cap(cpu_seconds=0.1, memory_mb=100), tmp_path) == "done"


async def test_a_child_that_something_else_kills_is_not_the_inputs_fault(tmp_path):
    with pytest.raises(UnavailableError):
        await call(partial(signal.raise_signal, signal.SIGKILL), AMPLE, tmp_path)


async def test_a_cancel_kills_the_child(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    async with anyio.create_task_group() as group:
        group.start_soon(call, partial(costly.hold, pipe), AMPLE, tmp_path)
        held = await anyio.open_file(pipe)
        assert await held.readline() == "held\n"
        group.cancel_scope.cancel()
    async with held:
        assert await held.read() == ""


def test_the_child_does_not_outlive_a_killed_parent(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    source = f"""
import asyncio, functools, pathlib
from tests.support.costly import hold
from trialyard.system.capped import Cap, call
asyncio.run(call(functools.partial(hold, {str(pipe)!r}), Cap(600, 100), pathlib.Path({str(tmp_path)!r})))"""
    with subprocess.Popen([sys.executable, "-c", source], cwd=PROJECT) as parent, pipe.open() as held:
        assert held.readline() == "held\n"
        parent.kill()
        assert held.read() == ""
