"""A machine that runs out of memory. A cgroup around the sandboxes stands for it, as it does to the kernel."""

import os
from pathlib import Path
from uuid import uuid4

import pytest

from tests.support.daemon import verdict
from tests.support.tasks import task
from tests.support.waiting import until


@pytest.fixture
def small_machine(engine):
    """The name of a cgroup of 100 MB."""
    if os.geteuid() or engine.docker("info", "--format", "{{.CgroupDriver}}") != "cgroupfs":
        pytest.skip("needs root, and an engine that manages cgroups itself")
    root, name = Path("/sys/fs/cgroup"), f"trialyard-test-{uuid4().hex}"
    group, limit = (
        (root / "memory" / name, "memory.limit_in_bytes") if (root / "memory").exists() else (root / name, "memory.max")
    )
    group.mkdir()
    (group / limit).write_text("100M")
    yield name
    for made in {group, *root.glob(f"*/{name}")}:
        until(lambda made=made: not any(path.is_dir() for path in made.glob("*")))
        if made.exists():
            made.rmdir()


@pytest.mark.parametrize("environment", ["", "memory_mb = 400"], ids=["no-limit", "within-its-limit"])
def test_a_process_that_is_killed_for_the_machines_lack_of_memory_costs_a_retry(
    small_machine, engine_site, proxy, environment
):
    def on_small_machine(config):
        return config | {"HostConfig": config["HostConfig"] | {"CgroupParent": f"/{small_machine}"}}

    daemon = engine_site.serve(env={"DOCKER_HOST": proxy.url})
    daemon.run_task(task())
    proxy.add(r"POST \S+/containers/create\?name=trialyard-[0-9a-f-]{32,} ", times=1, edit=on_small_machine)
    solve = "python3 -c 'b = bytes([1]) * 200_000_000' && touch done"
    trial = daemon.run_task(task(solve, "test -e done", environment=environment))
    assert (verdict(trial), len(trial["attempts"])) == ((1, None), 2)
    assert "ran out of memory" in trial["attempts"][0]["fault"]["message"]
