"""A task's files on a worker: unpacks them, packs them for a sandbox, and reads what the tests need."""

import posixpath
import re
import shutil
import tarfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import IO

from trialyard.domain.tasks.task import Layout
from trialyard.domain.text import has_crlf, is_script, normalize_script
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.formats.archives.tree import CHUNK
from trialyard.formats.harbor.task_folder import ENTRY_SCRIPTS

_MAX_FILES = 200
_MAX_FILE_BYTES = 256 * 1024
_MAX_NAMES = 100
_SCRIPTS = ("", ".sh", ".bash", ".py", ".js", ".ts")
# A line of a hosts file, also where a script spells a tab as \t.
_HOSTS_ENTRY = re.compile(r"(?:\b127\.\d+\.\d+\.\d+|\b0\.0\.0\.0|::1)((?:(?:[ \t]|\\t)+\w[\w.-]*)+)", re.ASCII)
_NAMES_THE_LOGS = re.compile(r"""\b(\w{1,60})=["']?(?:\$\{\w{1,60}:-)?/logs\b""")
_SEES_A_LINK = r"""\b(find|stat|du|mountpoint)( +-\S{1,20}( %\S{1,20})?){0,4} +["']?(LOGS)(/verifier)?["']?[\s;)]"""
_CHANGES_USER = r"\b(su|runuser|gosu|sudo -u) .{0,500}(LOGS)"
_NEEDS_ITS_GROUP = re.compile(
    r"\b(lsof|fuser|psutil)\b|\b(ss|netstat)\b\W{1,9}\w{0,9}p|/proc/|%U:%G|%u:%g|\bid -g|st_gid|getgid"
)


def unpack_task(part_of_bundle: IO[bytes], path: str, target: Path) -> None:
    """Unpack one task of a bundle. `write_bundle` has checked that its names and links stay inside."""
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
            tar.data(place, normalize_script(path.read_bytes()), executable=True)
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
    """Add a runnable `setup.sh`, over the copy that `add_contents` made."""
    script = normalize_script((folder / "setup.sh").read_bytes())
    tar.data(posixpath.join(workdir, "setup.sh").lstrip("/"), script, executable=True)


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


def read_tests(folder: Path, layout: Layout) -> str:
    """Return the text of the scripts among the tests, or of as many as can be read at once."""
    found = (path for tests in layout.tests for path in (folder / tests).rglob("*") if path.suffix in _SCRIPTS)
    texts = []
    for path in sorted(filter(Path.is_file, found), key=lambda path: len(path.parts))[:_MAX_FILES]:
        with path.open(encoding="utf-8", errors="replace") as file:
            texts.append(file.read(_MAX_FILE_BYTES))
    return "\n".join(texts)


def loopback_names(text: str) -> list[str]:
    """Return the names that a script may add to /etc/hosts for the sandbox itself."""
    entries = _HOSTS_ENTRY.findall(text) if "/etc/hosts" in text else []
    names = dict.fromkeys(name[:255] for entry in entries for name in entry.replace("\\t", " ").split())
    return list(names)[:_MAX_NAMES]


def may_detect_link(text: str) -> bool:
    """Whether a script may notice that /logs/verifier is a link which only its own user can follow."""
    variables = dict.fromkeys(_NAMES_THE_LOGS.findall(text)[:_MAX_NAMES])
    logs = "|".join(["/logs/?", *(rf"\$\{{?{name}\b\}}?" for name in variables)])
    return any(re.search(pattern.replace("LOGS", logs), f"{text}\n") for pattern in (_SEES_A_LINK, _CHANGES_USER))


def may_depend_on_group(text: str) -> bool:
    """Whether a script may look at the open files of other processes, or at the group of files that it has made."""
    return bool(_NEEDS_ITS_GROUP.search(text))
