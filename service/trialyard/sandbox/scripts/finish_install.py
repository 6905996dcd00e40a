"""Makes unpacked agent files ready for any image. It runs once, in the proxy's image: FOLDER PATH_GLOB...

It prints the files' digest. A Python agent gets a copy of this interpreter with its libraries and its
loader, so that it needs nothing from a task's image, not even the same C library.
"""

import hashlib
import os
import re
import shutil
import sys
import sysconfig
from pathlib import Path

_LAUNCHER = """#!/bin/sh
here=${{0%/*}}/runtime
exec "$here/libraries/{loader}" --library-path "$here/libraries" "$here/bin/python3" -I -X utf8 "$@"
"""
_SITE = """import site, sys
sys.executable = {launcher!r}
sys.path[:] = [path for path in sys.path if path.startswith({runtime!r})]
site.addsitedir({site!r})
"""
# Wheels may count on these without bringing them.
_ASSUMED = re.compile(
    r"(ld-linux[\w.-]*|lib(c|m|dl|rt|pthread|util|z|stdc\+\+|gcc_s|resolv|nss_files|nss_dns|crypt|expat)|libpython3[\d.]*)"
    r"\.so\.[\d.]+"
)


def bundle_python(folder: Path) -> None:
    runtime = folder / "runtime"
    standard = runtime / "lib" / "python{}.{}".format(*sys.version_info)
    unwanted = shutil.ignore_patterns("site-packages", "test", "idlelib", "tkinter", "config-*", "sitecustomize.py")
    shutil.copytree(sysconfig.get_path("stdlib"), standard, ignore=unwanted, ignore_dangling_symlinks=True)
    for name in ("bin", "libraries"):
        (runtime / name).mkdir()
    shutil.copy(Path(sys.executable).resolve(), runtime / "bin/python3")
    libraries = _libraries([runtime / "bin/python3", *standard.glob("lib-dynload/*.so")])
    for name, path in libraries.items():
        shutil.copy(path, runtime / "libraries" / name)
    loader = next(name for name in libraries if name.startswith("ld-linux"))
    (folder / "python").write_text(_LAUNCHER.format(loader=loader))
    (folder / "python").chmod(0o755)
    places = {"launcher": folder / "python", "runtime": runtime, "site": folder / "site"}
    (standard / "sitecustomize.py").write_text(_SITE.format_map({key: str(path) for key, path in places.items()}))


def _libraries(programs: list[Path]) -> dict[str, Path]:
    """Find the libraries that wheels assume, those that the programs name, and those that these name in turn."""
    mapped = {
        Path(line.split()[-1]).parent for line in Path("/proc/self/maps").read_text().splitlines() if ".so" in line
    }
    available = {path.name: path for folder in sorted(mapped) for path in folder.glob("*.so*") if path.is_file()}
    wanted = {name: path for name, path in available.items() if _ASSUMED.fullmatch(name)}
    pending = [*programs, *wanted.values()]
    while pending:
        for found in re.findall(rb"(?<=\0)lib[\w.+-]+\.so[\d.]*(?=\0)", pending.pop().read_bytes()):
            if (name := found.decode()) in available and name not in wanted:
                wanted[name] = available[name]
                pending.append(available[name])
    return wanted


def _digest(folder: Path) -> str:
    """Hash the files, less the scripts and records that name the machine that fetched them."""
    digest = hashlib.sha256()
    for path in sorted(folder.rglob("*")):
        if path.is_file() and path.name != "RECORD" and path.parent != folder / "site/bin":
            with path.open("rb") as file:
                digest.update(os.fsencode(path) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return f"sha256:{digest.hexdigest()}"


def main(folder: Path, program_globs: list[str]) -> None:
    if not any(folder.iterdir()):
        sys.exit("its archive has nothing under package/")
    print(_digest(folder))
    if (folder / "site").is_dir():
        bundle_python(folder)
    programs = {path for pattern in program_globs for path in folder.glob(f"{pattern}/*".removeprefix("./"))}
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(0o755 if path in programs or path.is_dir() or os.access(path, os.X_OK) else 0o644)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
