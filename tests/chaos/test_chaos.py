import os
import shutil
import subprocess

import pytest

from tests.chaos.run import run
from tests.support.tools import skip_without


@pytest.mark.heavy
@pytest.mark.alone
@pytest.mark.timeout(500)
def test_a_job_comes_through_one_fault_of_every_kind(tmp_path, postgres):
    is_root = os.getuid() == 0 or (
        shutil.which("sudo") and subprocess.run(["sudo", "-n", "true"], check=False).returncode == 0
    )
    if not (is_root and shutil.which("apt-get")):
        skip_without("private engines, which take Debian or Ubuntu with root or sudo")
    assert len(run(tmp_path, seed=1, trials=30, faults=13)) == 13
