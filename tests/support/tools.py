"""Other projects' programs that tests need, and what happens when one is missing."""

import json
import os
import subprocess
from pathlib import Path

import pytest


def skip_without(what):
    """Skips the test, or in CI fails it."""
    if os.environ.get("CI"):
        pytest.fail(f"CI may skip no test, and this one needs {what}")
    pytest.skip(f"needs {what}")


def tool(path):
    """A program that deploy/dev/install-tools has put in place."""
    found = Path(__file__).parents[2] / ".venv/tools" / path
    if not found.exists():
        skip_without(f"{path}, which the make target that runs this test installs where it can")
    return found


def load_with_harbor(*paths):
    command = [tool("harbor/bin/python"), Path(__file__).with_name("load_with_harbor.py"), *paths]
    return json.loads(subprocess.check_output(command, env={"HARBOR_TELEMETRY": "0"}))
