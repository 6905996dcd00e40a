import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.daemon import PROJECT
from tests.support.tools import skip_without

UNIT = (PROJECT / "deploy/systemd/trialyard-worker.service").read_text().replace("/opt/trialyard", sys.prefix)


def command(key):
    return shlex.split(re.search(rf"^{key}=(.*)", UNIT, re.MULTILINE)[1].replace("$$", "$"))


@pytest.mark.heavy
def test_systemd_finds_nothing_to_say_of_the_unit(tmp_path):
    if not shutil.which("systemd-analyze"):
        skip_without("systemd-analyze")
    (path := tmp_path / "trialyard-worker.service").write_text(UNIT)
    done = subprocess.run(["systemd-analyze", "verify", path], capture_output=True, text=True)
    # An unknown key is only a warning.
    assert (done.returncode, [line for line in done.stderr.splitlines() if path.name in line]) == (0, [])


def test_its_commands_start_a_worker_only_once_the_shared_settings_are_filled_in(site):
    example = dict(re.findall(r"^(\w+)=(.*)", (PROJECT / "deploy/systemd/worker.env").read_text(), re.MULTILINE))
    filled = example | site.environment(blob_url=site.folder / "blobs", secret_key="k" * 32)
    for name in ("TRIALYARD_DATABASE_URL", "TRIALYARD_BLOB_URL", "TRIALYARD_SECRET_KEY"):
        done = subprocess.run(command("ExecStartPre"), env=filled | {name: example[name]}, capture_output=True)
        assert done.returncode
        assert name.encode() in done.stderr
    subprocess.run(command("ExecStartPre"), env=filled, check=True)
    worker = site.start(*command("ExecStart")[1:], env=filled)
    worker.await_event("worker.ready")
    assert worker.stop() == 0
