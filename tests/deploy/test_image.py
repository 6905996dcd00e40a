import json
import re

import pytest

from tests.support.daemon import PROJECT
from trialyard import __version__

pytestmark = pytest.mark.release_only


@pytest.fixture
def inside(engine, image):
    return lambda *command: engine.docker("run", "--rm", "--network=none", "--entrypoint=", image, *command)


def test_it_runs_as_a_user_who_can_write_the_home_but_not_the_program(engine, image, inside):
    assert engine.docker("run", "--rm", "--network=none", image, "--version") == f"trialyard {__version__}"
    assert inside("id") == "uid=10001(trialyard) gid=10001(trialyard) groups=10001(trialyard)"
    writable = inside("find", "/opt", "/usr/local", "/var/lib/trialyard", "-writable", "-not", "-type", "l")
    assert writable.split() == ["/var/lib/trialyard", "/var/lib/trialyard/blobs"]


def test_it_has_what_a_worker_runs(inside):
    script = """docker buildx version; docker compose version; git --version; echo npm $(npm --version); uv --version
        python -c 'import trialyard.sandbox.kubernetes.backend as backend; print(backend.__name__)'"""
    said = inside("bash", "-ec", script).splitlines()
    expected = ["buildx", "Compose version", "git version", r"npm \d", r"uv \d", "kubernetes"]
    assert all(re.search(*pair) for pair in zip(expected, said, strict=True)), said


def test_its_libraries_are_the_locked_ones_and_none_is_for_development(inside):
    locked = set(re.findall(r"^(\S+)==(\S+)", (PROJECT / "requirements.lock").read_text(), re.MULTILINE))
    listed = json.loads(inside("uv", "pip", "list", "--python=/opt/trialyard/bin/python", "--format=json"))
    installed = {each["name"]: each["version"] for each in listed}
    assert installed.pop("trialyard") == __version__
    assert installed.items() <= locked
    assert not installed.keys() & {"pytest", "mypy", "hatchling"}
