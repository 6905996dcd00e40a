"""Tasks and archives, made in memory."""

import io
import tarfile
import zipfile
from dataclasses import dataclass

from tests.support.engine import BASE_IMAGE

WAIT = "echo working; until test -e /go; do sleep 0.2; done"
SERVE = "python3 -m http.server 8000 >/dev/null 2>&1 & until curl -s localhost:8000 >/dev/null; do sleep 0.1; done"
# Makes a trial's logs come out through the engine, and not with its verifier's end.
LEAVE_ARTIFACT = "touch /logs/artifacts/made"
# Gives the seal, the upload of the tests and the verifier a call each.
LARGE_TESTS = {"tests/large": bytes(100_000)}


@dataclass
class Link:
    target: str


def task(solve="true", passes_if="true", *, test=None, toml="", environment="", dockerfile=None, files=None):
    """Without `dockerfile`, the base image is used as it is. A file set to None is left out."""
    if test is None:
        test = f"if {{ {passes_if}; }} >&2; then echo 1; else echo 0; fi >/logs/verifier/reward.txt"
    image = f'docker_image = "{BASE_IMAGE}"\nworkdir = "/app"\n' if dockerfile is None else ""
    made = {
        "task.toml": f"{toml}\n[environment]\n{image}{environment}\n",
        "instruction.md": "Do it.\n",
        "solution/solve.sh": f"#!/bin/bash\n{solve}\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\n",
        "environment/Dockerfile": None if dockerfile is None else f"FROM {BASE_IMAGE}\nWORKDIR /app\n{dockerfile}\n",
    } | (files or {})
    return {path: content for path, content in made.items() if content is not None}


def agent_budget(seconds):
    return f"[agent]\ntimeout_sec = {seconds}\n"


def tree(tasks, prefix=""):
    return {f"{prefix}{name}/{path}": content for name, files in tasks.items() for path, content in files.items()}


def tar(files, mode="w"):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            if isinstance(content, Link):
                member.type, member.linkname = tarfile.SYMTYPE, content.target
                archive.addfile(member)
            else:
                member.size = len(_bytes(content))
                archive.addfile(member, io.BytesIO(_bytes(content)))
    return buffer.getvalue()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            archive.writestr(path, _bytes(content))
    return buffer.getvalue()


def write(root, files):
    for path, content in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, Link):
            (root / path).symlink_to(content.target)
        else:
            (root / path).write_bytes(_bytes(content))
    return root


def _bytes(content):
    return content.encode() if isinstance(content, str) else content


def staged(stages, toml="", **how):
    """`stages` has, by name, the arguments of `task` for each. Its `toml` goes under that [[steps]] entry."""
    files, entries = {}, ""
    for name, given in stages.items():
        own = task(**given | {"toml": ""})
        files |= {f"steps/{name}/{path}": content for path, content in own.items() if path != "task.toml"}
        entries += f'[[steps]]\nname = "{name}"\n{given.get("toml", "")}\n'
    absent = dict.fromkeys(["instruction.md", "solution/solve.sh", "tests/test.sh"])
    return task(**how | {"toml": f"{toml}\n{entries}", "files": absent | files | how.get("files", {})})


def replacing_rm(first):
    """For `task`: an agent that has every rm do that first."""
    solve = "mkdir /real; cp /usr/bin/rm /real; cat /solution/rm >/usr/bin/rm"
    return {"solve": solve, "files": {"solution/rm": f'#!/bin/sh\n{first}; exec /real/rm "$@"\n'}}
