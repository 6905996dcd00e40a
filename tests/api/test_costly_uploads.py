import gzip
import os
import signal
import socket
import sys
import tarfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.bench.meters import readers_of
from tests.bench.uploads import peak_memory, write_tasks
from tests.support.daemon import ADMIN_KEY
from tests.support.gateway import Gateway
from tests.support.tasks import staged, tar, task, tree, write
from tests.support.waiting import until
from trialyard.domain.tasks.mcp import McpServer

heavy = pytest.mark.heavy
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

DEEP_KEY = "a\t." * 15_000 + "a = 1\n"
DOUBLING = "a0: &a0 {k: v}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))
LAUGHS = "  a0: &a0 [x]\n" + "".join(f"  a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(15))
BACKTRACKING = {"tests/.harborignore": "*a" * 30 + "b", f"tests/{'a' * 100}": ""}


def markdown(front):
    return {"task.toml": None, "instruction.md": None, "task.md": f"---\n{front}\n---\nDo it.\n"}


def costly(files):
    return tar(tree({"fine": task(), "costly": task(files=files)}), "w:gz")


def refused_file(response):
    assert response.status_code == 422, response.text
    (error,) = response.json()["errors"]
    assert "CPU time" in error["message"] or "memory" in error["message"]
    return error["file"]


@pytest.mark.parametrize(
    ("files", "file"),
    [
        ({"task.toml": DEEP_KEY}, "task.toml"),
        pytest.param(markdown(f"metadata: [{('[' * 200 + ']' * 200 + ',') * 1000}]"), "task.md", marks=heavy),
        pytest.param(markdown(f"metadata:\n{LAUGHS}"), "task.md", marks=heavy),
        pytest.param({"environment/docker-compose.yaml": DOUBLING}, "environment/docker-compose.yaml", marks=heavy),
        pytest.param(BACKTRACKING, "tests/.harborignore", marks=heavy),
    ],
    ids=["key", "nesting", "aliases", "compose", "ignore"],
)
def test_a_file_that_is_too_costly_to_read_is_named(api, files, file):
    assert refused_file(api.upload(costly(files), skip_invalid=True)) == f"costly/{file}"
    assert api.upload(tar(task())).status_code == 201


@heavy
def test_many_files_that_each_stay_under_the_limit_for_one_are_refused_too(api):
    slow = task(files=markdown(f"sandbox: {{docker_image: base}}\nmetadata: {{a: [{'0,' * 5000}]}}"))
    response = api.upload(tar(tree({f"t{n}": slow for n in range(90)}), "w:gz"))
    assert refused_file(response).startswith("t")
    assert "was being read" in response.text


@heavy
def test_every_other_way_in_is_capped(api):
    assert refused_file(api.upload(tar({"pyproject.toml": DEEP_KEY}, "w:gz"))) == "pyproject.toml"
    skill = tar({"s/SKILL.md": f"---\ndescription:\n{LAUGHS}---\n"})
    assert refused_file(api.http.post("/v1/skills", content=skill)) == "s/SKILL.md"
    draft, archive = (gateway := Gateway(api)).announce("costly", task(files={"task.toml": DEEP_KEY}))
    assert gateway.keyless.put(draft["uploadUrl"], content=archive).json()["error"][0]["path"] == ["costly/task.toml"]
    folder = write(api.site.folder / "set", tree({"fine": task(), "costly": task(files={"task.toml": DEEP_KEY})}))
    assert "costly/task.toml: takes more than" in api.site.run("check", folder, expect=1).stdout


@on_linux
@pytest.mark.parametrize("route", ["benchmarks/b/versions", "imports?benchmark=b"])
def test_an_archives_own_headers_are_read_under_the_cap(api, route):
    header = tarfile.TarInfo("header")
    header.type, header.size = tarfile.XHDTYPE, 2**30
    response = api.http.post(f"/v1/{route}", content=gzip.compress(header.tobuf()))
    assert (response.status_code, "256 MiB of memory" in response.text) == (422, True)


@on_linux
def test_costly_uploads_do_not_hold_up_another_and_end_when_they_are_abandoned(site):
    api, body = site.serve(slots=0), costly(BACKTRACKING)
    head = f"POST /v1/benchmarks/b/versions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {ADMIN_KEY}\r\n"
    stopped = set()
    with ExitStack() as clients:
        for _ in range(2):
            client = clients.enter_context(socket.create_connection((api.http.base_url.host, api.http.base_url.port)))
            client.sendall(f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            (reader,) = until(lambda: readers_of(api.process.popen.pid) - stopped, "a child process")
            # It then never reaches its cap.
            os.kill(reader, signal.SIGSTOP)
            stopped.add(reader)
        assert api.upload(tar(task())).status_code == 201
    until(lambda: not any(Path(f"/proc/{pid}").exists() for pid in stopped), "the end of the children")


def test_settings_that_grow_when_they_are_written_out_are_refused(api):
    grown = staged({f"s{n}": {} for n in range(10)}, toml=f'[verifier.env]\nA = "{"x" * 250_000}"')
    assert "written out for each stage" in api.upload(tar(grown, "w:gz")).json()["detail"]


def test_tasks_with_large_settings_come_in_shorter_pages(api):
    front = f"sandbox: {{docker_image: base}}\nmetadata: {{a: &a {'x' * 2000}, b: [{'*a,' * 900}]}}"
    name = api.push({f"t{n}": task(files=markdown(front)) for n in range(7)})
    assert len(api.get(f"benchmarks/{name}/versions/1/tasks")["items"]) == 5
    assert [each["name"] for each in api.items(f"benchmarks/{name}/versions/1/tasks")] == [f"t{n}" for n in range(7)]
    assert api.post("jobs", {"benchmark": name, "agent": "nop"})["counts"]["total"] == 7


@pytest.mark.release_only
@on_linux
def test_more_than_100_000_entries_are_accepted_and_run_in_flat_memory(site):
    api, peaks = site.serve(slots=0), []
    api.http.timeout = None
    for count in (1_200, 12_000):
        with (site.folder / "tasks.tar").open("w+b") as archive, peak_memory(api.process.popen.pid) as peak:
            write_tasks(archive, count)
            assert api.upload(archive, "large").json()["task_count"] == count
            assert api.post("jobs", {"benchmark": "large", "agent": "nop"})["counts"]["total"] == count
        peaks += peak
    assert peaks[1] - peaks[0] < 60


def test_unclosed_templates_in_a_servers_url_are_searched_in_linear_time():
    assert McpServer(name="s", url="${HOST}/${B:-$1}/" + "${A:-" * 400_000).required_names == {"HOST"}


def test_a_finding_does_not_repeat_a_huge_value(api):
    quoted = task(files={"environment/docker-compose.yaml": f"include: [{'s' * 100_000}]\n"})
    response = api.upload(tar(tree({"fine": task(), "broken": quoted}), "w:gz"), skip_invalid=True)
    assert [each["task"] for each in response.json()["skipped"]] == ["broken"]
    assert len(response.content) < 5000
