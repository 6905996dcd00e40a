"""The images that take the place of what Harbor would download."""

import hashlib
from pathlib import Path

from tests.support.engine import BASE_IMAGE
from tests.support.harbor_command import TOOLS
from tests.support.python_agents import TMUX_IN_APT, driver_settings
from tests.support.tasks import tar

_SIDECAR = """FROM scratch
ADD root.tar /
ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin
COPY gost.py /usr/bin/gost
COPY entrypoint.sh /opt/egress-sidecar/
COPY network-policy /usr/local/bin/
RUN chmod 755 /usr/bin/gost /opt/egress-sidecar/entrypoint.sh /usr/local/bin/network-policy
"""
# Harbor would otherwise wait 10 s for each container to stop.
_STOP_AT_ONCE = "STOPSIGNAL SIGKILL\n"


def _build(engine, name, dockerfile, paths):
    """Builds the image unless the engine has it from the same inputs, and returns its tag."""
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime) for path in paths]
    tag = f"trialyard-parity:{name}-{hashlib.sha256(repr((dockerfile, stamps)).encode()).hexdigest()[:12]}"
    if not engine.docker("images", "--quiet", tag):
        files = {"Dockerfile": dockerfile + _STOP_AT_ONCE} | {path.name: path.read_bytes() for path in paths}
        engine.docker("build", "--tag", tag, "-", stdin=tar(files))
    return tag


def task_image(engine, agent):
    """The base of every task under both harnesses. It has the package that Trialyard installs, for Harbor to run."""
    if not agent.is_real:
        return _build(engine, agent.name, f"FROM {BASE_IMAGE}\n", [])
    if agent.is_terminus:
        # Harbor installs tmux with apt in each trial, and Trialyard brings its own.
        driver_settings(engine)
        return _build(engine, agent.name, f"FROM {BASE_IMAGE}\n{TMUX_IN_APT}", [])
    (package,) = (TOOLS / "agents" / agent.name / agent.version).iterdir()
    dockerfile = f"FROM {BASE_IMAGE}\nADD {package.name} /opt/agent/\nRUN cd /opt/agent/package && {agent.setup}\n"
    return _build(engine, agent.name, dockerfile, [package])


def sidecar_image(engine):
    """Harbor's own scripts and firewall rules, on Debian and with a stand-in for their proxy."""
    (harbors,) = TOOLS.glob("whole_harbor/lib/*/site-packages/harbor/environments/docker/*-sidecar")
    ours = [TOOLS / "harbor_sidecar/root.tar", Path(__file__).with_name("sidecar") / "gost.py"]
    return _build(engine, "sidecar", _SIDECAR, [*ours, harbors / "entrypoint.sh", harbors / "bin/network-policy"])
