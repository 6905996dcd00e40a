"""What tests of Python agents share: the driver's base image, and a way to upload a class."""

import fcntl

from tests.support.engine import BASE_IMAGE
from tests.support.tasks import tar
from tests.support.tools import tool

DRIVER_IMAGE = "trialyard-tests:python-1"
_DOCKERFILE = f"""FROM {BASE_IMAGE}
COPY . /
RUN rm -rf /etc/apt/sources.list.d/* && echo 'deb [trusted=yes] file:/packages ./' >/etc/apt/sources.list
"""


def driver_settings(engine):
    """Settings with which a worker can build drivers. As python:3.13-slim does, the image leaves tmux to apt."""
    folder = tool("driver")
    with (folder / "image.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not engine.docker("images", "--quiet", DRIVER_IMAGE):
            engine.docker("build", "--tag", DRIVER_IMAGE, "--file=-", str(folder / "root"), stdin=_DOCKERFILE.encode())
    return {"driver_image": DRIVER_IMAGE, "agent_files": folder}


def push_code(daemon, files):
    """Uploads a Python agent's files, and returns their digest."""
    response = daemon.http.post("/v1/agent-code", content=tar(files))
    assert response.is_success, response.text
    return response.json()["digest"]
