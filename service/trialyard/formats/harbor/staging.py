"""A task's files on a worker: unpacked from its bundle, and packed again for a sandbox."""

import posixpath
import shutil
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from trialyard.domain.text import has_crlf, is_script, mend_script
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.archives.tree import CHUNK
from trialyard.formats.harbor.task_layout import ENTRY_SCRIPTS


def unpack_task(part_of_bundle: IO[bytes], path: str, target: Path) -> None:
    """`write_bundle` wrote these entries, so their names and links are known to stay inside."""
    with tarfile.open(fileobj=part_of_bundle, mode="r:", encoding="utf-8") as tar:
        for member in tar:
            place = target / Path(member.name).relative_to(path)
            if member.issym():
                place.symlink_to(member.linkname)
                continue
            if member.isdir():
                place.mkdir(exist_ok=True)
            elif content := tar.extractfile(member):
                with place.open("xb") as file:
                    shutil.copyfileobj(content, file)
            # Modes go into images, so they must not depend on the worker's umask.
            place.chmod(member.mode)


def add_scripts_folder(tar: TarWriter, folder: Path, name: str) -> None:
    """Add tests or a solution as `name`, with links followed and shell scripts made runnable."""
    entry_script = folder / ENTRY_SCRIPTS[name]
    # One CRLF script among Unix ones may be a fixture. With a CRLF entry script, it is the checkout.
    windows_checkout = entry_script.is_file() and has_crlf(_start(entry_script))
    tar.folder(name)
    for path in _walk(folder, follow_links=True):
        place = f"{name}/{path.relative_to(folder).as_posix()}"
        if path.is_dir():
            tar.folder(place)
        elif path == entry_script or (windows_checkout and is_script(path.name, _start(path))):
            tar.data(place, mend_script(path.read_bytes()), executable=True)
        else:
            add_file(tar, path, place)


def add_contents(tar: TarWriter, folder: Path, destination: str, *, follow_links: bool = False) -> None:
    for path in _walk(folder, follow_links=follow_links):
        place = posixpath.normpath(f"/{destination}/{path.relative_to(folder).as_posix()}").lstrip("/")
        if path.is_symlink() and not follow_links:
            tar.link(place, str(path.readlink()))
        elif path.is_dir():
            tar.folder(place)
        else:
            add_file(tar, path, place)


def add_setup(tar: TarWriter, folder: Path, workdir: str) -> None:
    """Over the copy that `add_contents` made."""
    tar.data(
        posixpath.join(workdir, "setup.sh").lstrip("/"),
        mend_script((folder / "setup.sh").read_bytes()),
        executable=True,
    )


def add_file(tar: TarWriter, path: Path, place: str, *, executable: bool = False) -> None:
    status = path.stat()
    # A zip made on Windows, and many repositories, lose the execute bit.
    executable |= bool(status.st_mode & 0o100) or path.suffix == ".sh"
    with path.open("rb") as file:
        tar.file(place, status.st_size, iter(partial(file.read, CHUNK), b""), executable=executable)


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4096)


def _walk(folder: Path, *, follow_links: bool) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        yield path
        if path.is_dir() and (follow_links or not path.is_symlink()):
            yield from _walk(path, follow_links=follow_links)
