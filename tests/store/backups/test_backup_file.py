"""Files that a restore must refuse, before it writes anything."""

import shutil
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.store.backups.first_release import BACKUP
from tests.store.staging import rewritten
from tests.support.daemon import Site
from tests.support.tasks import zipped
from trialyard.domain.errors import InvalidError
from trialyard.formats.backup import read_backup
from trialyard.store.backups.restoring import verify


def edited(entries=None, **how):
    return lambda path: rewritten(BACKUP, path, entries, **how)


def with_bytes(change):
    return lambda path: path.write_bytes(change(BACKUP.read_bytes()))


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0x55]) + content[at + 1 :]


def with_a_second(path):
    with zipfile.ZipFile(rewritten(BACKUP, path), "a") as archive, pytest.warns(UserWarning, match="Duplicate"):
        archive.writestr("tables/jobs", "")


FAULTS = {
    "absent": (lambda _: None, "No such file"),
    "empty": (with_bytes(lambda _: b""), "cut short"),
    "truncated": (with_bytes(lambda content: content[:-30]), "cut short"),
    "other-file": (with_bytes(lambda _: b"-- PostgreSQL database dump"), "not a Trialyard backup"),
    "other-zip": (with_bytes(lambda _: zipped({"a": "b"})), "not a Trialyard backup"),
    "flipped": (with_bytes(lambda content: flipped(content, len(content) // 3)), "damaged"),
    "replaced": (edited({"home/secret.key": b"k" * 43 + b"\n"}, resign=False), "secret.key has the wrong checksum"),
    "grown": (edited({"tables/skills": bytes(10**6)}, resign=False), "tables/skills has the wrong size"),
    "missing": (edited({"tables/jobs": None}, resign=False), "tables/jobs is missing"),
    "unlisted": (edited({"tables/jobs": None}), "the table jobs is not complete"),
    "twice": (with_a_second, "two entries"),
    "short-key": (edited({"home/secret.key": b"short"}), "no usable secret.key"),
    "upwards": (edited({"blobs/../../escaped": b"x"}), "unsafe path 'blobs/../../escaped'"),
    "absolute": (edited({"blobs//escaped": b"x"}), "unsafe path"),
    "backslash": (edited({"home/agents/..\\escaped.toml": b"x"}), "unsafe path"),
    "into-the-cluster": (edited({"home/postgres/data/postgresql.auto.conf": b"x"}), "no file that a backup holds"),
    "manifest": (edited(taken_at="then"), "manifest is damaged: taken_at"),
    "newer-schema": (edited(revision="9999", release="9.0"), "Trialyard 9.0 wrote it at schema 9999.*Upgrade"),
    "newer-format": (edited(format=99, tables=None), "format, 99, is newer.*Upgrade"),
}


async def check(path):
    with read_backup(path) as backup:
        await verify(backup)
        return backup.manifest


@pytest.mark.parametrize(("make", "cause"), FAULTS.values(), ids=FAULTS)
async def test_a_bad_file_is_refused_with_its_cause(tmp_path, make, cause):
    make(tmp_path / "backup.zip")
    with pytest.raises(InvalidError, match=cause):
        await check(tmp_path / "backup.zip")


async def test_one_that_has_been_unpacked_and_zipped_again_is_whole(tmp_path):
    shutil.unpack_archive(BACKUP, tmp_path / "unpacked")
    assert await check(Path(shutil.make_archive(tmp_path / "again", "zip", tmp_path / "unpacked"))) == await check(
        BACKUP
    )


@pytest.mark.heavy
async def test_a_changed_byte_is_either_refused_or_changes_nothing(tmp_path):
    content, whole = BACKUP.read_bytes(), await check(BACKUP)
    for at in [*range(0, len(content), 97), *range(len(content) - 400, len(content))]:
        (tmp_path / "backup.zip").write_bytes(flipped(content, at))
        with suppress(InvalidError):
            assert await check(tmp_path / "backup.zip") == whole


def test_the_command_checks_first_and_makes_no_home(tmp_path):
    bad = rewritten(BACKUP, tmp_path / "bad.zip", {"blobs/../../escaped": b"x"})
    with Site(tmp_path, None) as site:
        assert "unsafe path" in site.run("restore", bad, expect=2).stderr
        assert "is whole" in site.run("restore", "--check", BACKUP).stderr
        assert "no installation" in site.run("backup", tmp_path / "new.zip", expect=1).stderr
    assert [name for name in ("home", "escaped", "new.zip") if (tmp_path / name).exists()] == []
