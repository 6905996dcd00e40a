"""The reference pages that are generated from the code."""

import runpy
import subprocess
import sys

from tests.support.daemon import PROJECT

HELP = """
import sys
from trialyard.cli.main import app

app(["--help"], standalone_mode=False)
assert not [name for name in sys.modules if name.startswith(("trialyard.cli.commands", "trialyard.domain", "httpx"))]
"""


def test_the_generated_pages_are_up_to_date():
    for page, text in runpy.run_path(str(PROJECT / "docs/generate.py"))["pages"]().items():
        assert page.read_text() == text, f"{page.name} is stale: run `make docs`"


def test_the_list_of_commands_imports_none_of_them():
    assert (
        "leaderboard" in subprocess.run([sys.executable, "-c", HELP], capture_output=True, check=True).stdout.decode()
    )
