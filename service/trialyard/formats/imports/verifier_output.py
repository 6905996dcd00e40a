"""Finds, in an imported verifier's output, that it failed to download its tools and so ran no test.

No experiment can be made on a trial that ran elsewhere. An agent must not lose its zero to a stray message, so any sign
that a test ran leaves the reward as it is.
"""

import re
from collections.abc import Mapping
from itertools import pairwise

from trialyard.domain.attempts.downloads import failed_downloads
from trialyard.formats.archives.tree import File
from trialyard.formats.transcripts.fields import count, table
from trialyard.formats.transcripts.loose_json import read_document

# Of a long output, a failed download is looked for in this much at each end.
_END_BYTES = 1024 * 1024
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_TEST_RAN = re.compile(
    "|".join(
        [
            # pytest and unittest. A test that cannot be collected has met the agent's work too.
            r"test session starts|\bcollected \d+ item|\berrors? during collection|^Ran \d+ tests? in ",
            # The totals of pytest, Jest, Vitest, Mocha, cargo, RSpec, JUnit, CTest and PHPUnit.
            r"\b\d{1,9} (passed|failed|passing|failing)(?=,|;| in | \(| \||\s*$)|^test result: |\b\d{1,9} examples?, ",
            r"\bTests( run)?: +\d|\b\d{1,9}% tests passed|\b\d{1,9}/\d{1,9} (tests |checks )?passed",
            # One test's verdict, from Go, TAP, or a script of the task's own.
            r"^\W{0,8}(PASS(ED)?|FAIL(ED)?)\b[\]:]?[ \t]+\S|^=== RUN |^(not )?ok \d",
            r"^[ \t]{0,8}[\u2713\u2714\u2717\u2718] ",
            r"\bAssertionError\b",
        ]
    ),
    re.MULTILINE,
)
_MISSING_TOOL = re.compile(r"command not found|: not found$|No module named|Unable to locate package", re.MULTILINE)
# apt and pip say so when they carry on. What stops them is on a line that starts otherwise.
_WARNING = re.compile(r"^[ \t]{0,8}(W:|WARN|warning:|npm warn).*$|^(Err|Ign):.*(\n .*)*", re.MULTILINE)


def unreached_hosts(files: Mapping[str, File], folder: str) -> list[str]:
    """Return the hosts whose failure kept every test from running, or nothing. `folder` is a stage's, or empty."""
    streams = [file for name in ("stdout", "stderr") if (file := files.get(f"{folder}verifier/test-{name}.txt"))]
    output = _plain(b"\n".join(map(_both_ends, streams)))
    # A missing tool alone may be the agent's doing, but it shows that a download that only drew a warning was needed.
    rest, missing = _MISSING_TOOL.subn("", output)
    if not failed_downloads(rest if missing else _WARNING.sub("", rest)):
        return []
    report = read_document("", files.get(f"{folder}verifier/ctrf.json", b"")).root
    if count(table(report, "results", "summary").get("tests")) or _TEST_RAN.search(output):
        return []
    # In pairs, so that a line which two chunks share is seen whole.
    pairs = (pair for file in streams if file.size > 2 * _END_BYTES for pair in pairwise(file.chunks()))
    return [] if any(_TEST_RAN.search(_plain(b"".join(pair))) for pair in pairs) else failed_downloads(rest)


def _both_ends(file: File) -> bytes:
    return file.head(file.size) if file.size <= 2 * _END_BYTES else file.head(_END_BYTES) + file.tail(_END_BYTES)


def _plain(output: bytes) -> str:
    return _COLOUR.sub("", output.decode(errors="replace")).replace("\r\n", "\n").replace("\r", "\n")
