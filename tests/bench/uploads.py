"""CPU time and memory of an upload of many tasks, of listing them, and of a job on them."""

import resource
import threading
from contextlib import contextmanager

from tests.bench.context import Row
from tests.bench.meters import cpu_seconds, resident_mb
from tests.support.tasks import task
from trialyard.formats.archives.tar_writer import TarWriter

_CAP_BYTES = 1024**3
_SETTINGS = '[metadata]\ncategory = "arithmetic"\ntags = ["sum", "easy"]\n[agent]\ntimeout_sec = 600\n'


def large_uploads(context, counts=(5_000, 50_000), **settings):
    for count in counts:
        with context.site() as (site, _), (site.folder / "tasks.tar").open("w+b") as archive:
            write_tasks(archive, count)
            api = site.serve(slots=0, **settings)
            api.http.timeout, pid = None, api.process.popen.pid
            resource.prlimit(pid, resource.RLIMIT_DATA, (_CAP_BYTES, _CAP_BYTES))
            yield Row("The idle daemon", f"{resident_mb(pid):.0f} MB")
            for measure, action in (("Upload", _upload), ("List", _list), ("Accept a job on", _submit)):
                began = cpu_seconds(pid)
                with peak_memory(pid) as peak:
                    assert action(api, archive) == count
                seconds = cpu_seconds(pid) - began
                yield Row(f"{measure} {count:,} tasks", f"{seconds:.1f} s of CPU, {peak[0]:.0f} MB")


def write_tasks(archive, count):
    """Five files in four folders each."""
    tar = TarWriter(archive)
    for number in range(count):
        instruction = {"instruction.md": f"Write the sum of {number} and 1 to /app/sum.\n" * 10}
        files = task(f"echo {number + 1} >sum", f"grep -x {number + 1} sum", toml=_SETTINGS, dockerfile="")
        for folder in ("", "/environment", "/solution", "/tests"):
            tar.folder(f"sum-{number}{folder}")
        for path, text in (files | instruction).items():
            tar.data(f"sum-{number}/{path}", text.encode())
    tar.end()
    archive.seek(0)


def _upload(api, archive):
    response = api.upload(archive, "large")
    assert response.is_success, response.text
    return response.json()["task_count"]


def _list(api, _):
    return len(api.items("benchmarks/large/versions/latest/tasks", limit=1000))


def _submit(api, _):
    return api.post("jobs", {"benchmark": "large", "agent": "oracle"})["counts"]["total"]


@contextmanager
def peak_memory(pid):
    peak, ended = [resident_mb(pid)], threading.Event()

    def watch():
        while not ended.wait(0.1):
            peak[0] = max(peak[0], resident_mb(pid))

    threading.Thread(target=watch).start()
    try:
        yield peak
    finally:
        ended.set()
