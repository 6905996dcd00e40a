import io
import tarfile

from trialyard.formats.outputs import workdir


def test_what_goes_to_the_host_and_back_keeps_its_owner_and_the_mode_that_was_not_changed(tmp_path):
    entries = {"app": (5, 0o755), "app/shared": (6, 0o1777), "app/shared/a": (7, 0o666), "app/shared/b": (7, 0o666)}
    with tarfile.open(fileobj=(out := io.BytesIO()), mode="w") as tar:
        for name, (uid, mode) in entries.items():
            member = tarfile.TarInfo(name)
            member.type, member.uid, member.mode = tarfile.DIRTYPE if mode & 1 else tarfile.REGTYPE, uid, mode
            tar.addfile(member)
    copied = workdir.unpack(io.BytesIO(out.getvalue()), tmp_path)
    (tmp_path / "shared/b").chmod(0o700)
    (tmp_path / "new").touch(0o600)
    with tarfile.open(fileobj=io.BytesIO(), mode="w") as tar:
        workdir.pack(tmp_path, tar, "/app", copied)
        back = {member.name: (member.uid, member.mode & 0o7777) for member in tar.getmembers()}
    assert back == {
        "app/shared": (6, 0o1777),
        "app/shared/a": (7, 0o666),
        "app/shared/b": (7, 0o700),
        "app/new": (5, 0o600),
    }
