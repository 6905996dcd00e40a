"""Harbor's terminus-2, unmodified, against the scripted model."""

import json
import shlex
import signal
from uuid import uuid4

import pytest

from tests.support.daemon import PROJECT, steps, verdict
from tests.support.models import KEY
from tests.support.tasks import agent_budget, staged, task
from tests.support.waiting import WAIT_SEC

WAITS = 5
pytestmark = [pytest.mark.contract, pytest.mark.heavy, pytest.mark.timeout(2 * WAITS * WAIT_SEC)]

EXAMPLE = PROJECT / "examples/starter/top-talkers"
TERMINUS = {"agent": "terminus-2", "model": "openai/gpt-4.1", "max_attempts": 1}
NO_NETWORK = 'network_mode = "no-network"'
# In every process's variables and command line, and in every file that was not in the image.
FIND_KEY = (
    "{ cat /proc/[0-9]*/{environ,cmdline}; find / -xdev -type f -newer /etc/hostname -exec cat {} +; } 2>/dev/null"
    " | grep -aoE 'sk-real-key-[0-9]+|OPENAI_API_KE[Y]=' | sort -u"
)


def typing(*lines, **how):
    return task(files={"instruction.md": "".join(f"{line}\n" for line in lines)}, **how)


def test_terminus_solves_tasks_keeps_every_promise_and_is_adopted(engine_site, python_agents, models):
    daemon, worker = engine_site.serve(slots=0, **python_agents), engine_site.worker(lease_sec=2, **python_agents)
    solution = " ".join((EXAMPLE / "solution/solve.sh").read_text().splitlines()[1:])
    example = {str(path.relative_to(EXAMPLE)): path.read_bytes() for path in EXAMPLE.rglob("*") if path.is_file()}
    example["instruction.md"] += f"\nRUN: bash -c {shlex.quote(solution)}\n".encode()
    tasks = {
        "example": example,
        "overruns": typing(
            "RUN: touch done; sleep 777",
            "SECONDS: 0.2",
            "RUN: " + "\nRUN: ".join(["true"] * 500),
            passes_if="test -e done && ! pgrep -f 'sleep 77[7]|tmu[x]'",
            toml=agent_budget(20),
        ),
        "refused": typing("STATUS: 403"),
        "stages": staged({"one": {"files": {"instruction.md": "RUN: exit"}, "passes_if": "false"}, "two": {}}),
    }
    job = daemon.finish(daemon.submit(tasks, **TERMINUS, agent_options={"temperature": 0.25}), WAITS)
    solved, overran, refused, _ = trials = daemon.trials(job)

    logs = [daemon.log(trial)[-3000:] for trial in trials]
    assert [verdict(trial) for trial in trials] == [(1, None), (1, None), (None, "provider/agent"), (0.5, None)], logs
    assert (job["pin"]["agent"]["harbor_version"], refused["fault"]["status"]) == ("0.26.0", 403)
    (attempt,) = solved["attempts"]
    assert (attempt["usage"]["source"], attempt["usage"]["calls"], attempt["usage"]["cost_usd"] > 0) == (
        "proxy",
        3,
        True,
    )
    assert json.loads(models.seen("SECONDS: 0.2")[0]["body"])["temperature"] == 0.25
    assert steps(overran)["agent"]["exit_code"] == 124
    for trial, typed in ((solved, "bash -c"), (overran, "sleep 777")):
        transcript = daemon.get(f"trials/{trial['id']}/transcript")
        assert (transcript["agent"]["name"], typed in json.dumps(transcript["steps"][1])) == ("terminus-2", True)

    # With no network and no root, and with a worker that is killed in the middle.
    mark, wait = uuid4().hex, "until test -e /go; do sleep 0.2; done"
    offline = typing(
        mark,
        "RUN: echo once >>/tmp/typed",
        f"RUN: echo working; {wait}",
        "SECONDS: 3",
        *["RUN: true"] * 4,
        "RUN: echo $TERM $LOCPATH $OPENAI_API_KEY >/tmp/variables",
        passes_if="[[ $(</tmp/typed) == once && $(</tmp/variables) == tmux-256color ]]",
        environment=NO_NETWORK,
        toml='[agent]\nuser = "nobody"',
    )
    job, trial = daemon.start_agent(offline, **TERMINUS)
    worker.stop(signal.SIGKILL)
    sandbox = trial["attempts"][0]["sandbox"]
    found = [engine_site.inside(name, "bash", "-c", FIND_KEY) for name in (sandbox, f"{sandbox}-driver")]
    assert found == ["", "OPENAI_API_KEY="]
    daemon.release(trial)
    engine_site.worker(**python_agents)
    trial = daemon.result(job)
    (attempt,) = trial["attempts"]
    assert (verdict(trial), attempt["adoptions"]) == ((1, None), 1), daemon.log(trial)[-3000:]
    turns = [len(json.loads(request["body"])["messages"]) for request in models.seen(mark)]
    assert (turns, attempt["usage"]["calls"]) == (list(range(1, 18, 2)), 9)
    assert not any(KEY.encode() in daemon.file(trial, path) for path in daemon.files(trial))
