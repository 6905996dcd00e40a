import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import anyio
import pytest

from tests.support.daemon import Process, Site
from tests.support.engine import BASE_IMAGE
from tests.support.postgres import crash_postgres
from tests.support.waiting import until
from trialyard.store.postgres.embedded.programs import find_programs

AS_ROOT = pytest.mark.skipif(os.getuid() != 0, reason="needs root")
# Imports first, because the other user may not be able to read this Python's own files.
AS_NOBODY = """
import os, sys, anyio.to_thread, anyio._backends._asyncio, encodings.idna, stringprep
import trialyard.store.postgres.upgrade
import sqlalchemy.dialects.postgresql.asyncpg, concurrent.futures.thread
from trialyard.cli import main
from trialyard.cli.commands import keys
os.setgroups([]); os.setgid(65534); os.setuid(65534)
main.main()
"""


@pytest.fixture
def embedded(tmp_path, postgres):
    with Site(tmp_path, None) as site:
        yield site


def is_running(home):
    return (home / "postgres/data/postmaster.pid").exists()


def test_commands_share_one_cluster_and_the_last_one_out_stops_it(embedded):
    embedded.home = embedded.folder / ("a very long name, with 'quotes' and $igns é" * 4)
    first, second = (embedded.start("serve", "--port", 0, slots=0) for _ in range(2))
    for process in (first, second):
        process.await_event("serving")
    embedded.run("keys", "create", "kept")
    assert first.stop() == 0
    assert is_running(embedded.home)
    assert second.stop() == 0
    assert not is_running(embedded.home)
    assert "kept" in embedded.run("keys", "list").stdout


def test_the_cluster_of_a_killed_command_is_taken_over_and_then_stopped(embedded):
    embedded.serve(slots=0).process.stop(signal.SIGKILL)
    assert is_running(embedded.home)
    embedded.run("keys", "list")
    assert not is_running(embedded.home)


def test_a_cluster_that_crashes_is_started_again(embedded):
    daemon = embedded.serve(slots=0)
    crash_postgres(embedded.home / "postgres/data")
    daemon.process.await_event("postgres.restarting")
    until(lambda: daemon.http.get("/readyz").is_success)
    assert daemon.get("jobs")["items"] == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_a_pid_left_by_a_power_cut_is_not_signalled(embedded):
    embedded.run("migrate")
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        (embedded.home / "postgres/data/postmaster.pid").write_text(f"{bystander.pid}\n")
        (embedded.home / "postgres/started-by").write_text("programs")
        embedded.run("keys", "list")
        assert bystander.poll() is None


@AS_ROOT
def test_root_without_user_namespaces_runs_it_as_nobody(embedded):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        embedded.run("keys", "create", "kept", home=home, env={"PATH": "/nonexistent"})
        assert Path(home, "postgres/data").stat().st_uid == 65534
        assert "kept" in embedded.run("keys", "list", home=home).stdout


@pytest.mark.heavy
def test_an_ordinary_user_can_run_it(embedded):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        embedded.run("migrate", home=home)
        program = (sys.executable, "-m", "trialyard")
        if os.getuid() == 0:
            subprocess.run(["chown", "-R", "65534:65534", home], check=True)
            program = (sys.executable, "-c", AS_NOBODY)
        process = Process(["keys", "create", "mine"], embedded.environment(home=home), embedded.folder, program)
        assert (process.code, process.stdout[:3]) == (0, "ty_"), process.stderr
        assert not is_running(Path(home))


@pytest.fixture
def postgres_image(engine):
    """Stands in for the official image, with this machine's programs on the PATH."""
    programs = (anyio.run(find_programs, None, None) / "postgres").resolve().parent
    if not str(programs).startswith("/usr/lib/postgresql") or "bookworm" not in Path("/etc/os-release").read_text():
        pytest.skip("the stand-in image is made from Debian 12's PostgreSQL")
    needed = re.findall(
        r"=> (/\S+)", subprocess.check_output(["ldd", programs / "postgres", programs / "initdb"], text=True)
    )
    paths = [programs, *programs.parent.glob("lib/*.so"), f"/usr/share/postgresql/{programs.parent.name}"]
    paths += ["/usr/share/zoneinfo/UTC", *{re.sub("^/lib", "/usr/lib", path) for path in needed}]
    files = subprocess.check_output(["tar", "-chP", "--hard-dereference", "--transform=s,^/,,", *paths])
    with engine.container("--network=none", BASE_IMAGE, "true") as container:
        engine.docker("cp", "-", f"{container}:/", stdin=files)
        image = engine.docker("commit", f"--change=ENV PATH={programs}:/usr/bin", container)
    yield image
    engine.docker("rmi", image)


@pytest.mark.heavy
def test_with_no_programs_it_runs_from_an_image_on_the_same_data(embedded_site, postgres_image):
    from_image = {"embedded_postgres": "image", "postgres_image": postgres_image}
    daemon = embedded_site.serve(slots=0, **from_image)
    assert embedded_site.engine.docker("ps", "--quiet", f"--filter=ancestor={postgres_image}")
    embedded_site.run("keys", "create", "kept", **from_image)
    assert daemon.process.stop() == 0
    assert not embedded_site.engine.docker("ps", "--all", "--quiet", f"--filter=ancestor={postgres_image}")
    assert "kept" in embedded_site.run("keys", "list").stdout


def test_with_neither_programs_nor_an_engine_it_says_what_to_install(embedded):
    assert "apt install postgresql" in embedded.run("migrate", embedded_postgres="image", expect=1).stderr
