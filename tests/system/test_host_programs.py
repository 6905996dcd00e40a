import ast
import os
import re
import subprocess
import sys

import anyio
import pytest

from tests.support.daemon import PROJECT
from trialyard.system import host

SPAWNS = re.compile(
    r"subprocess|multiprocessing|pty|to_process|ProcessPoolExecutor|open_process|run_process|create_subprocess_\w+"
    r"|subprocess_(exec|shell)|os\.(system|popen|fork\w*|exec\w+|spawn\w+|posix_spawnp?|startfile)"
)
ENV = {"PATH": "/usr/bin:/bin"}


def spawn_sites(source):
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            for alias in node.names:
                names |= {*module.split("."), *alias.name.split("."), f"{module}.{alias.name}"}
        elif isinstance(node, ast.Attribute):
            names |= {node.attr, ast.unparse(node)}
    return set(filter(SPAWNS.fullmatch, names))


@pytest.mark.parametrize(
    "source", ["import subprocess as s", "from os import system", "os.execvp('a')", "asyncio.create_subprocess_exec()"]
)
def test_the_search_finds_a_spawn(source):
    assert spawn_sites(source)


def test_only_one_module_starts_host_programs():
    sources = [path for folder in ("service", "migrations") for path in (PROJECT / folder).rglob("*.py")]
    # The driver runs only in containers, and import-linter keeps the daemon from importing any of it but its protocol.
    sources = [path for path in sources if path.parent.name != "harbor_driver" or path.name == "protocol.py"]
    spawning = [path.relative_to(PROJECT).as_posix() for path in sources if spawn_sites(path.read_text())]
    assert spawning == ["service/trialyard/system/host.py"]


def test_a_program_does_not_outlive_a_killed_trialyard(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = "exec >pipe; sleep 600 & sleep 1; echo held; wait"
    call = f"host.run(['bash', '-c', {script!r}], budget=600, env={ENV}, cwd=pathlib.Path.cwd())"
    source = f"import asyncio, pathlib; from trialyard.system import host; asyncio.run({call})"
    with subprocess.Popen([sys.executable, "-c", source], cwd=tmp_path) as caller, (tmp_path / "pipe").open() as pipe:
        assert pipe.readline() == "held\n"
        caller.kill()
        assert pipe.read() == ""


async def test_a_program_sees_only_the_environment_that_it_is_given(monkeypatch):
    monkeypatch.setenv("PRIVATE", "x")
    assert (await host.run(["/usr/bin/env"], budget=60, env={"A": "b"})).stdout == "A=b\n"


@pytest.mark.parametrize(("ending", "exit_code"), [("exit 3", 3), ("wait", None), ("echo cancel; wait", "cancelled")])
async def test_the_whole_group_is_killed_however_the_call_ends(tmp_path, ending, exit_code):
    # The pipe reads as ended only once the child that holds it is dead.
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    script = f"exec 3>pipe; echo held >&3; trap '' TERM; sleep 600 & {ending}"
    result = "cancelled"
    with anyio.CancelScope() as scope:

        async def on_output(_):
            scope.cancel()

        budget = 2 if exit_code is None else 60
        result = (
            await host.run(["bash", "-c", script], budget=budget, env=ENV, cwd=tmp_path, output=on_output)
        ).exit_code
    os.set_blocking(reader, True)
    with os.fdopen(reader) as pipe:
        assert (result, pipe.read()) == (exit_code, "held\n")
