"""An agent that exits with an error is graded, and its exit code is shown."""

import csv
import io

import pytest

from tests.support.tasks import staged, task

pytestmark = pytest.mark.contract


def test_an_agents_failure_shows_in_the_table_and_the_csv(daemon):
    tasks = {"calm": task(), "crashes": task("exit 7"), "early": staged({"a": {"solve": "exit 3"}, "b": {}})}
    job = daemon.finish(daemon.submit(tasks))
    lines = daemon.site.run("jobs", "show", job["id"], url=daemon.url).stdout.splitlines()
    shown = {line.split()[0]: line.partition("exited with code ")[2].strip() for line in lines if "1/1" in line}
    assert shown == {"calm": "", "crashes": "7", "early": "3"}
    table = daemon.http.get(f"/v1/evaluations/{job['evaluation_id']}/export", params={"format": "csv"}).text
    assert {row["task"]: (row["reward"], row["exit_code"]) for row in csv.DictReader(io.StringIO(table))} == {
        "calm": ("1.0", "0"),
        "crashes": ("1.0", "7"),
        "early": ("1.0", "3"),
    }
