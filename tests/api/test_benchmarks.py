import gzip
from uuid import uuid4

import pytest

from tests.support.tasks import Link, tar, task, tree, write, zipped

BROKEN = tree(
    {
        "fine": task(),
        "syntax": task(files={"task.toml": "[agent]\n\ntimeout_sec = = 3\n"}),
        "negative": task(toml="[verifier]\ntimeout_sec = -1"),
    }
)


def stored(api):
    return api.site.sql("SELECT count(*) FROM versions")[0][0], len(list(api.site.home.rglob("*.tar")))


def test_the_same_content_is_one_version_and_the_name_means_what_was_pushed_last(api):
    name, first, second = uuid4().hex, tree({"a": task(), "b": task()}), tree({"a": task("false")})
    created, changed = api.upload(tar(first), name), api.upload(tar(second), name)
    assert (created.status_code, changed.status_code) == (201, 201)
    assert (created.json()["kind"], created.json()["tasks"], created.json()["warnings"]) == ("harbor", ["a", "b"], [])
    assert api.get(f"benchmarks/{name}/versions/latest")["id"] == changed.json()["id"]

    again = api.upload(zipped(first), name)
    assert (again.status_code, again.json()) == (200, created.json())
    for ref in ("latest", "1", created.json()["id"], created.json()["digest"]):
        assert api.get(f"benchmarks/{name}/versions/{ref}") == created.json()
    assert [version["number"] for version in api.items(f"benchmarks/{name}/versions", limit=1)] == [2, 1]
    assert [each["name"] for each in api.items(f"benchmarks/{name}/versions/1/tasks", limit=1)] == ["a", "b"]
    assert {each["name"]: each["versions"] for each in api.items("benchmarks", limit=7)}[name] == 2


def test_every_broken_task_is_named_and_nothing_is_stored(api):
    before = stored(api)
    response = api.upload(tar(BROKEN))
    assert (response.status_code, response.headers["content-type"]) == (422, "application/problem+json")
    assert [(error["task"], error["file"], error["line"]) for error in response.json()["errors"]] == [
        ("negative", "negative/task.toml", 2),
        ("syntax", "syntax/task.toml", 3),
    ]
    assert stored(api) == before


def test_skip_invalid_records_what_was_left_out_and_does_not_excuse_the_next_upload(api):
    version = api.upload(tar(BROKEN), skip_invalid=True).json()
    assert version["tasks"] == ["fine"]
    assert [finding["task"] for finding in version["skipped"]] == ["negative", "syntax"]
    assert api.upload(tar(BROKEN), version["benchmark"]).status_code == 422


@pytest.mark.parametrize(
    ("body", "status", "cause"),
    [
        (b"", 422, "empty"),
        (b"not an archive", 422, "not a whole tar"),
        (tar(task(files={"task.toml": None})), 422, "task.toml"),
        (tar(task() | {"../x": ""}), 422, "../x"),
        (tar(task() | {"tests/x": Link("/etc/shadow")}), 422, "tests/x"),
        (bytes(3 * 2**20), 413, "2 MiB"),
        (tar(task() | {"big": bytes(9 * 2**20)}, "w:gz"), 413, "8,388,608 bytes"),
        (tar(task() | {str(n): "" for n in range(300)}), 413, "300 files"),
    ],
    ids=["empty", "junk", "no-task-toml", "path", "link", "size", "unpacked", "count"],
)
def test_a_bad_upload_is_refused_with_its_cause(api, body, status, cause):
    before = stored(api)
    response = api.upload(body)
    assert response.status_code == status
    assert cause in response.json()["detail"]
    assert stored(api) == before


def test_the_size_limit_holds_without_a_content_length(api):
    assert api.upload(bytes(2**16) for _ in range(40)).status_code == 413


def test_a_form_upload_is_told_how_to_send_the_archive(api):
    response = api.http.post("/v1/benchmarks/form/versions", files={"file": tar(task())})
    assert (response.status_code, "--data-binary" in response.text) == (415, True)


def test_another_kind_is_stored_and_a_job_on_it_is_refused_by_name(api):
    version = api.upload(tar({"gateway-env.toml": "", "tools/mail.py": ""})).json()
    assert (version["kind"], version["tasks"], version["warnings"]) == ("mock-tools", [], [])
    response = api.http.post("/v1/jobs", json={"benchmark": version["benchmark"], "agent": "nop"})
    assert (response.status_code, "mock-tools" in response.json()["detail"]) == (422, True)


def test_an_upload_with_no_task_stores_nothing_and_leaves_the_name_as_it_was(api):
    name, nothing = api.push({"a": task()}), {"notes.txt": "", "photos/resize.py": ""}
    before = api.site.everything_stored()
    assert [api.upload(tar(nothing), each).status_code for each in (name, "new-name")] == [422, 422]
    done = api.site.run("run", "-p", write(api.site.folder / "holiday", nothing), "-a", "nop", url=api.url, expect=2)
    assert "no folder has a task.toml" in done.stderr
    assert api.site.everything_stored() == before


def test_a_tag_moves_is_a_ref_and_goes_with_its_version(api):
    name = uuid4().hex
    first = api.upload(tar(task()), name, tag=["stable", "1.0"]).json()
    second = api.upload(tar(task("false")), name, tag="stable").json()
    assert (first["tags"], second["tags"]) == (["1.0", "stable"], ["stable"])
    assert api.upload(tar(task()), name, tag="again").json()["tags"] == ["1.0", "again"]
    assert api.upload(tar(task()), tag="stable").json()["tags"] == ["stable"]
    plan = api.post("jobs", {"benchmark": f"{name}@stable", "agent": "nop"}, dry_run=True)
    assert plan["pin"]["benchmark"]["version_id"] == second["id"]

    assert api.put(f"benchmarks/{name}/tags/1.0", {"ref": "stable"})["id"] == second["id"]
    assert api.http.put(f"/v1/benchmarks/{name}/tags/x", json={"ref": "9"}).status_code == 404
    assert [api.http.delete(f"/v1/benchmarks/{name}/tags/again").status_code for _ in range(2)] == [204, 404]
    assert api.http.delete(f"/v1/benchmarks/{name}/versions/1.0").status_code == 204
    assert api.http.get(f"/v1/benchmarks/{name}/versions/stable").status_code == 404
    assert [version["tags"] for version in api.items(f"benchmarks/{name}/versions")] == [[]]


def test_a_tag_cannot_shadow_another_ref(api):
    name, before = api.push({"a": task()}), stored(api)
    for tag in ("latest", "7", "v7", str(uuid4()), "ab" * 32, "sha256:ab", "a b", "-a", "a" * 81):
        assert api.upload(tar(task()), name, tag=tag).status_code == 422, tag
        assert api.http.put(f"/v1/benchmarks/{name}/tags/{tag}", json={"ref": "1"}).status_code == 422, tag
    assert stored(api) == before


def test_a_download_gives_the_same_digest_and_a_diff_names_the_tasks(api):
    kept = task(files={"tests/link": Link("test.sh"), "tests/big": bytes(5 * 2**20)})
    name = uuid4().hex
    api.upload(tar(tree({"kept": kept, "edited": task(), "gone": task()}), "w:gz"), name)
    api.upload(tar(tree({"kept": kept, "edited": task("false"), "new": task()}), "w:gz"), name)
    diff = api.get(f"benchmarks/{name}/versions/latest/diff", base=1)
    assert [diff[key] for key in ("added", "removed", "changed", "unchanged")] == [["new"], ["gone"], ["edited"], 1]

    download = api.http.get(f"/v1/benchmarks/{name}/versions/1/download").content
    assert len(download) == diff["base"]["size"]
    assert api.upload(gzip.compress(download)).json()["digest"] == diff["base"]["digest"]
