"""No two commands write to one job folder."""

import json
import signal
from datetime import UTC, datetime, timedelta

from tests.support.tasks import task, write
from tests.support.waiting import until


def start_run(api, output, *flags):
    """Its job stays queued, because that daemon has no worker."""
    write(api.site.folder / "tasks", task())
    process = api.site.start("run", "-p", "tasks", "-a", "nop", "-o", output, *flags, url=api.url, env={"TZ": "UTC"})
    until(lambda: "Job " in process.stderr or process.popen.poll() is not None)
    return process


def test_runs_that_start_in_the_same_second_each_get_a_folder(api, tmp_path):
    # For whichever second they start in, another run has been there first.
    now = datetime.now(UTC)
    taken = {f"{now + timedelta(seconds=seconds):%Y-%m-%d__%H-%M-%S}" for seconds in range(300)}
    write(tmp_path, {f"{name}/result.json": "{}" for name in taken})
    runs = [start_run(api, tmp_path) for _ in range(2)]
    assert [run.stop(signal.SIGINT) for run in runs] == [130, 130]
    folders = [folder for folder in tmp_path.iterdir() if folder.name not in taken]
    names = [json.loads((folder / "config.json").read_text())["job_name"] for folder in folders]
    assert (len(folders), names) == (2, [folder.name for folder in folders])


def test_a_folder_is_refused_while_another_command_holds_it_and_free_once_that_is_killed(api, tmp_path):
    first = start_run(api, tmp_path, "--job-name", "it")
    evaluation = api.get("jobs", limit=1)["items"][0]["evaluation_id"]
    second = start_run(api, tmp_path, "--job-name", "it")
    export = api.site.start("export", evaluation, "-o", tmp_path / "it", url=api.url)
    for refused in (second, export):
        assert "is being written by another command" in until(lambda refused=refused: refused.stderr)
        assert refused.code == 2
    first.stop(signal.SIGKILL)
    assert start_run(api, tmp_path, "--job-name", "it").stop(signal.SIGINT) == 130
    assert {path.name for path in (tmp_path / "it").iterdir() if path.is_file()} >= {"result.json"}
    assert not list((tmp_path / "it").glob(".*"))


def test_a_run_that_is_refused_leaves_no_folder(api, tmp_path):
    assert start_run(api, tmp_path, "--ak", "unknown=1").code == 2
    assert list(tmp_path.iterdir()) == []
