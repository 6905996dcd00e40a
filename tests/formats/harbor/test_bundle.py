import io
import os
import tarfile
import zipfile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from tests.support.bundles import bundle
from tests.support.tasks import Link, tar, task, tree, write, zipped
from trialyard.domain.errors import InvalidError, TooLargeError
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.harbor.local_folder import pack_folder

TWO = tree({"a": task(), "café": task("echo b")})


def names(archive):
    return [each.name for each in bundle(archive).tasks]


def refusal(archive):
    with pytest.raises(InvalidError) as raised:
        bundle(archive)
    return f"{raised.value}: {[str(finding) for finding in raised.value.findings]}"


def with_member(**fields):
    buffer = io.BytesIO(tar(TWO))
    with tarfile.open(fileobj=buffer, mode="a") as archive:
        archive.addfile(_member(fields))
    return buffer.getvalue()


def _member(fields):
    member = tarfile.TarInfo("a/extra")
    for name, value in fields.items():
        setattr(member, name, value)
    return member


@pytest.mark.parametrize(
    "archive",
    [
        tar(TWO, "w:gz"),
        tar(dict(reversed(TWO.items()))),
        tar({f"./{path}": text for path, text in TWO.items()}),
        tar({f"repo/tasks/{path}": text for path, text in TWO.items()} | {"repo/.git/HEAD": "x"}),
        zipped(TWO),
        zipped({"set\\" + path.replace("/", "\\"): text for path, text in TWO.items()} | {"set\\Thumbs.db": "x"}),
        zipped(TWO | {"__MACOSX/a/._task.toml": "x", ".DS_Store": "x", "a/tests/._test.sh": "x"}),
    ],
    ids=["gzip", "order", "dot", "wrapped", "zip", "windows", "macos"],
)
def test_the_same_content_has_the_same_digest_however_it_is_packed(archive):
    assert bundle(archive).digest == bundle(tar(TWO)).digest
    assert names(archive) == ["a", "café"]


def test_a_path_a_byte_or_an_execute_bit_changes_only_that_tasks_digest():
    variants = [
        with_member(mode=0o644),
        with_member(mode=0o755),
        with_member(name="a/other"),
        tar(TWO | {"a/extra": "x"}),
    ]
    bundles = [bundle(variant) for variant in variants]
    assert len({each.digest for each in bundles}) == len({each.tasks[0].digest for each in bundles}) == 4
    assert len({each.tasks[1].digest for each in bundles}) == 1


def test_a_single_task_is_named_by_its_folder_or_else_by_the_benchmark():
    assert names(tar(tree({"solo": task()}))) == ["solo"]
    assert names(tar(task())) == ["bench"]


def test_a_repeated_folder_name_is_told_apart_by_its_parents():
    tasks = {"v1/sort": task(), "v2/sort": task(), "v2/merge": task(files={"environment/x/task.toml": "fixture"})}
    assert names(tar(tree(tasks, "tasks/") | {"README.md": ""})) == ["merge", "v1/sort", "v2/sort"]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"../out": "x"}, "leaves the archive"),
        ({"/etc/out": "x"}, "leaves the archive"),
        ({"a/link": Link("/etc/passwd")}, "points outside the archive"),
        ({"a/link": Link("../../out")}, "points outside the archive"),
        ({"a/up": Link(".."), "a/link": Link("up/../out")}, "points outside the archive"),
        ({"a/one": Link("two"), "a/two": Link("one")}, "loops"),
        ({"a/link": Link("tests"), "a/link/file": "x"}, "used as a folder"),
        ({"a/tests/other": Link("../../café/tests")}, "points outside the task"),
        ({"a/tests/self": Link(".")}, "loops"),
        ({"a/tests/gone": Link("nothing")}, "points to nothing"),
        ({"a/" + "x" * 256: ""}, "255 bytes"),
        ({"./a/task.toml": "other"}, "appears twice"),
        ({"a/\udcff": ""}, "not valid UTF-8"),
    ],
)
def test_unsafe_entries_are_refused(files, cause):
    assert cause in refusal(tar(TWO | files))


def test_devices_and_hard_links_out_of_the_archive_are_refused():
    assert "devices" in refusal(with_member(type=tarfile.CHRTYPE))
    assert "hard link" in refusal(with_member(type=tarfile.LNKTYPE, linkname="/etc/passwd"))
    assert "leaves the archive" in refusal(zipped(TWO | {"..\\out": "x"}))
    assert names(with_member(type=tarfile.LNKTYPE, linkname="a/task.toml")) == ["a", "café"]


@pytest.mark.parametrize(
    "archive",
    [
        tar(TWO | {"a/big": bytes(2**20)}, "w:gz"),
        zipped(TWO | {"a/big": bytes(2**20)}),
        tar({f"f{n}": "" for n in range(101)}),
        zipped({f"f{n}": "" for n in range(101)}),
    ],
    ids=["tar-size", "zip-size", "tar-count", "zip-count"],
)
def test_archives_past_a_limit_are_refused(archive):
    with pytest.raises(TooLargeError):
        bundle(archive)


@pytest.mark.parametrize("limit", [zipfile.ZIP64_LIMIT, 300, 1])
def test_a_zip_with_wide_numbers_modes_links_and_a_comment_is_read(monkeypatch, limit):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", limit)
    buffer = io.BytesIO(zipped(TWO))
    with zipfile.ZipFile(buffer, "a") as archive:
        for name, mode in (("a/extra", 0o100755), ("a/link", 0o120777), ("a/empty/", 0o40755)):
            member = zipfile.ZipInfo(name)
            member.external_attr, member.extra = mode << 16, b"UT\x05\0\x01\0\0\0\0"
            archive.writestr(member, "extra" * (name != "a/empty/"))
        archive.comment = b"a commit's id"
    with tarfile.open(fileobj=io.BytesIO(bundle(buffer.getvalue()).tar)) as read:
        extra, link, empty = map(read.getmember, ("a/extra", "a/link", "a/empty"))
        assert (read.extractfile(extra).read(), extra.mode, link.linkname) == (b"extra", 0o755, "extra")
        assert empty.isdir()
    assert names(buffer.getvalue()) == ["a", "café"]


def test_an_archive_that_is_cut_between_two_tasks_is_not_taken_for_one_task():
    assert "not a whole" in refusal(tar(TWO)[: 4 * 1024])


@given(st.sampled_from([tar(TWO, "w:gz"), zipped(TWO)]), st.data())
def test_a_damaged_archive_is_refused_or_read_right(archive, data):
    at = data.draw(st.integers(0, len(archive) - 1))
    damaged = archive[:at] + data.draw(st.binary(max_size=2)) + archive[at + 1 :]
    try:
        read = bundle(damaged)
    except InvalidError:
        return
    assert [each.task for each in read.tasks] == [each.task for each in bundle(archive).tasks]


def test_each_missing_part_is_named():
    lacking = ["task.toml", "instruction.md", "tests/test.sh", "environment/Dockerfile"]
    tasks = {f"t{n}": task(dockerfile="", files={path: None}) for n, path in enumerate(lacking)}
    found = bundle(tar(tree(tasks | {"fine": task()})), skip_invalid=True)
    assert [finding.file for finding in found.skipped] == [f"t{n}/{path}" for n, path in enumerate(lacking)]
    assert [each.name for each in found.tasks] == ["fine"]


def test_a_local_folder_packs_linked_tasks_and_leaves_out_what_is_not_the_benchmarks(tmp_path):
    write(tmp_path / "elsewhere", tree({"café": task("echo b")}))
    clutter = {
        ".git/HEAD": "x",
        ".venv/pyvenv.cfg": "",
        ".venv/bin/python": Link("/usr/bin/python3"),
        "results/anything": "x",
        "café": Link("../elsewhere/café"),
        "again": Link("."),
    }
    folder = write(tmp_path / "set", tree({"a": task()}) | clutter)
    packed = io.BytesIO()
    pack_folder(folder, packed, leave_out=folder / "results")
    assert bundle(packed.getvalue()).digest == bundle(tar(TWO)).digest


def test_a_local_folder_follows_a_link_to_a_file_and_names_what_it_cannot_pack(tmp_path):
    write(tmp_path, {"servers.json": '{"mcpServers": {"notes": {"command": "notes"}}}'})
    folder = write(tmp_path / "set", TWO | {"mcp.json": Link("../servers.json"), "moved": Link("../gone")})
    os.mkfifo(folder / "a/pipe")
    packed = io.BytesIO()
    assert [each.file for each in pack_folder(folder, packed)] == ["set/a/pipe", "set/moved"]
    assert [server.name for server in bundle(packed.getvalue()).mcp_servers] == ["notes"]


@given(st.text(min_size=1, max_size=110), st.binary(max_size=600), st.booleans(), st.integers(0, 2**34))
@example("a" * 100, b"", True, 0)
def test_a_file_is_written_as_tarfile_would(path, data, executable, mtime):
    written, member = io.BytesIO(), tarfile.TarInfo(path)
    TarWriter(written, mtime).data(path, data, executable=executable)
    member.size, member.mode, member.mtime = len(data), 0o755 if executable else 0o644, mtime
    assert written.getvalue() == member.tobuf(tarfile.PAX_FORMAT, "utf-8") + data + bytes(-len(data) % 512)
