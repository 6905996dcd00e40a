"""However `trialyard run` is told to end, its agents stop and its job folder is written."""

import json
import os
import pty
import re
import select
import shlex
import signal
import subprocess
import sys
from contextlib import ExitStack
from uuid import UUID

import pytest

from tests.support.daemon import FROM_SCRATCH
from tests.support.tasks import WAIT, task, tree, write
from tests.support.waiting import WAIT_SEC, until

RUN = ("run", "-p", "set", "-a", "oracle", "-n", "1", "-o", "jobs", "--job-name", "it")
# Makes the terminal the shell's own, as a terminal emulator does.
LOGIN = (sys.executable, "-c", "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])")


def write_tasks(site):
    write(site.folder / "set", tree({"a": task(), "b": task(f"touch /started; {WAIT}")}))


def await_second_agent(engine, installation):
    def look():
        sandboxes = engine.labelled("container", installation)
        # An engine also prints there why it could not start the command.
        return [each for each in sandboxes if engine.docker("exec", each, "ls", "/started", check=False) == "/started"]

    return until(look, "the second task's agent")[0]


def written(site):
    """How many trials of the job folder passed, and how many were cancelled."""
    rewards = [path.read_text().strip() for path in site.folder.glob("jobs/it/*/verifier/reward.txt")]
    stats = json.loads((site.folder / "jobs/it/result.json").read_text())["stats"]
    return rewards.count("1"), stats["n_cancelled_trials"]


class Terminal:
    """An interactive bash on a real pseudo-terminal."""

    def __init__(self, site, stack):
        self._master, slave = pty.openpty()
        # Its other end closes when the shell and the command have both ended.
        self._alive, held = os.pipe()
        stack.callback(os.close, self._alive)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), slave)
        env = site.environment({"TERM": "xterm", "COLUMNS": "500"})
        shell = subprocess.Popen([*LOGIN, "bash", "--norc", "-i"], env=env, cwd=site.folder, pass_fds=[held], **streams)
        stack.callback(shell.wait, WAIT_SEC)
        stack.callback(self.close)
        os.close(slave)
        os.close(held)
        self._shown = b""

    def type(self, line):
        os.write(self._master, f"{line}\n".encode())

    def await_text(self, pattern):
        while not (found := re.search(pattern, self._shown.decode(errors="replace"))):
            assert select.select([self._master], [], [], WAIT_SEC)[0], self._shown
            self._shown += os.read(self._master, 65536)
        return found

    def close(self):
        if self._master is not None:
            os.close(self._master)
        self._master = None

    def await_end(self):
        assert select.select([self._alive], [], [], WAIT_SEC)[0], "the command is still running"


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_closing_the_terminal_acts_as_ctrl_c(embedded_site, stack):
    site, terminal = embedded_site, Terminal(embedded_site, stack)
    write_tasks(site)
    terminal.type(shlex.join([*FROM_SCRATCH, *RUN]))
    installation = UUID(terminal.await_text(r'"installation": "([\w-]{36})"')[1])
    stack.callback(site.engine.remove_all_of, installation)
    terminal.await_text("attempt.ended")
    await_second_agent(site.engine, installation)
    terminal.close()
    terminal.await_end()
    assert site.engine.labelled("container", installation) == []
    assert (written(site), list(site.home.rglob("postmaster.pid"))) == ((1, 1), [])


@pytest.mark.heavy
def test_under_nohup_the_job_outlives_the_terminal(engine_site, stack):
    site, terminal = engine_site, Terminal(engine_site, stack)
    write_tasks(site)
    terminal.type(shlex.join(["nohup", *FROM_SCRATCH, *RUN]))
    sandbox = await_second_agent(site.engine, site.installation)
    terminal.close()
    site.inside(sandbox, "touch", "/go")
    terminal.await_end()
    assert written(site) == (2, 0)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("signals", [[signal.SIGHUP, signal.SIGTERM], [signal.SIGQUIT]])
def test_each_signal_acts_as_ctrl_c_even_if_another_follows(engine_site, signals):
    write_tasks(engine_site)
    process = engine_site.start(*RUN)
    await_second_agent(engine_site.engine, engine_site.installation)
    for number in signals:
        process.send(number)
    assert (process.code, written(engine_site), engine_site.containers()) == (130, (1, 1), [])


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("closed", "code", "trials"), [("stderr", 130, (0, 2)), ("stdout", 1, (2, 0))])
def test_a_closed_pipe_loses_no_job_folder(engine_site, closed, code, trials):
    write(engine_site.folder / "set", tree(dict.fromkeys("ab", task("sleep 600" if closed == "stderr" else "true"))))
    unread, pipe = os.pipe()
    os.close(unread)
    streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, closed: pipe}
    env = engine_site.environment({"PYTHONUNBUFFERED": "1"})
    done = subprocess.run([*FROM_SCRATCH, *RUN], env=env, cwd=engine_site.folder, timeout=WAIT_SEC, **streams)
    os.close(pipe)
    assert (done.returncode, written(engine_site), engine_site.containers()) == (code, trials, [])
