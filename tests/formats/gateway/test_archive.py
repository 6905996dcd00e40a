import base64
import hashlib
import io
import tarfile

import pytest

from trialyard.domain.errors import TooLargeError
from trialyard.formats.archives.tree import File, Folder, Link
from trialyard.formats.gateway.archive import content_hash, manifest, write_archive


def file(data, executable=False):
    return File(io.BytesIO(data), 0, len(data), hashlib.sha256(data).hexdigest(), executable)


def test_the_hash_takes_whole_paths_in_order():
    root = Folder({"a": Folder({"z": file(b"2")}), "a-b": file(b"1")})
    assert content_hash(root) == hashlib.sha256(b"file:a-b1file:a/z2").hexdigest()


def test_an_archive_has_every_file_and_no_link():
    task = {".env": file(b"A=1"), "build": Folder({"run": file(b"#!", executable=True)}), "empty": Folder()}
    links = {"env": Link(".env"), "copy": Link("build"), "up": Link(".."), "nowhere": Link("missing")}
    root, target = Folder({"task": Folder(task | links)}), io.BytesIO()
    archive = write_archive(root, target)
    with tarfile.open(fileobj=target) as tar:
        found = {each.name: (each.mode, each.isreg() and tar.extractfile(each).read()) for each in tar}
    assert found == {
        "task/.env": (0o644, b"A=1"),
        "task/build/run": (0o755, b"#!"),
        "task/copy/run": (0o755, b"#!"),
        "task/empty": (0o755, False),
        "task/env": (0o644, b"A=1"),
    }
    assert [each["path"] for each in manifest(root)] == [name for name in found if name != "task/empty"]
    assert base64.b64decode(archive.sha256) == hashlib.sha256(target.getvalue()).digest()
    assert (archive.size, archive.content_hash) == (len(target.getvalue()), content_hash(root))
    assert write_archive(root, io.BytesIO()) == archive


def test_links_that_would_multiply_a_tree_are_refused():
    large = File(io.BytesIO(), 0, 2**30, "", False)
    levels = {f"d{n}": Folder({"a": Link(f"../d{n + 1}"), "b": Link(f"../d{n + 1}")}) for n in range(30)}
    with pytest.raises(TooLargeError, match="past the limit"):
        content_hash(Folder(levels | {"d30": Folder({"large": large})}))
