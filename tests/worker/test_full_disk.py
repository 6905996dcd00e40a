"""A disk that really is full, on a private engine whose data lies on a small one."""

import os
import subprocess

import pytest

from tests.chaos.deployment import PrivateEngine, engine_folder
from tests.support.daemon import Site, verdict
from tests.support.tasks import WAIT, task
from tests.support.waiting import until

pytestmark = pytest.mark.heavy

NAME = "small-disk"


@pytest.fixture
def small_site(tmp_path, postgres):
    if os.geteuid():
        pytest.skip("needs root, to mount a disk")
    data = engine_folder(NAME) / "data"
    data.mkdir(parents=True, exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=900m", "tmpfs", data], check=True)
    try:
        private = PrivateEngine(NAME)
        try:
            with Site(tmp_path, postgres.new_database(), private.engine) as site:
                yield site
        finally:
            private.stop()
    finally:
        subprocess.run(["umount", "--recursive", data], check=True)


def test_a_neighbour_that_fills_the_disk_costs_a_retry_and_an_agent_that_does_scores_zero(small_site):
    daemon = small_site.serve()
    # It cannot write its answer, and ends only when there is room again.
    solve = f"{WAIT}; head -c 1M /dev/zero >answer; until head -c 1M /dev/zero >/tmp/room; do sleep 0.2; done"
    job, trial = daemon.start_agent(task(solve, "test $(wc -c <answer) = 1048576"))
    neighbour = engine_folder(NAME) / "data/neighbour"
    subprocess.run(["dd", "if=/dev/zero", f"of={neighbour}", "bs=1M"], capture_output=True, check=False)
    daemon.release(trial)
    sandbox = trial["attempts"][0]["sandbox"]
    until(
        lambda: small_site.inside(
            sandbox, "sh", "-c", "ls /tmp/room && grep ' 1$' /.trialyard/agent/disk", check=False
        ).endswith("1")
    )
    neighbour.unlink()
    daemon.release(daemon.await_log(trial, "attempt 2\n==> agent\nworking"))
    trial = daemon.result(job)
    assert (verdict(trial), "no space left" in trial["attempts"][0]["fault"]["message"]) == ((1, None), True)

    trial = daemon.run_task(task("cat /dev/zero >large; sleep 600", environment="storage_mb = 100"))
    assert (verdict(trial), len(trial["attempts"])) == ((0, "agent/agent"), 1)
    assert (verdict(daemon.run_task(task())), daemon.items("workers")[0]["state"]) == ((1, None), "active")
