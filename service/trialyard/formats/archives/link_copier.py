"""Replaces the links in a folder of an upload with what they lead to."""

from trialyard.domain.errors import Finding, InvalidError, TooLargeError
from trialyard.domain.values import storable
from trialyard.formats.archives.reader import ArchiveLimits
from trialyard.formats.archives.tree import File, Folder, Link, LinkError

_MAX_DEPTH = 50


class LinkCopier:
    """Copies folders without their links. The limits hold for all its copies together, and `noun` names one."""

    def __init__(self, noun: str, limits: ArchiveLimits) -> None:
        self._noun, self._limits = noun, limits
        self._bytes_left, self._files_left = limits.unpacked_bytes, limits.files

    def resolve(self, top: Folder, path: str = "") -> Folder:
        """Return the copy of a folder, which no link may leave. `path` is its place in the upload, for errors."""
        return self._copy(top, "", path, ())

    def _copy(self, top: Folder, at: str, path: str, above: tuple[Folder, ...]) -> Folder:
        here, copy = top.find(at), {}
        assert isinstance(here, Folder)
        if here in above or len(above) > _MAX_DEPTH:
            raise self._invalid(path + at.rstrip("/"), "the link loops")
        for name, entry in here.entries.items():
            try:
                found = top.find(at + name)
            except LinkError as error:
                raise self._invalid(path + at + name, f"the link {error} the {self._noun}") from None
            self._files_left -= 1
            self._bytes_left -= found.size if isinstance(found, File) else 0
            if min(self._files_left, self._bytes_left) < 0:
                limits = f"{self._limits.unpacked_bytes:,} bytes or {self._limits.files:,} files"
                raise TooLargeError(f"With its links followed, the upload is past the limit of {limits}")
            if found is None:
                assert isinstance(entry, Link)
                message = f"the link to {entry.target} leads to nothing in the {self._noun}"
                raise self._invalid(path + at + name, message)
            copy[name] = found if isinstance(found, File) else self._copy(top, f"{at}{name}/", path, (*above, here))
        return Folder(copy)

    def _invalid(self, file: str, message: str) -> InvalidError:
        return InvalidError(f"The {self._noun} cannot be used", [Finding(file=file, message=storable(message))])
