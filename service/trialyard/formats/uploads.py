"""What is made from an uploaded or a stored archive. These functions are called in a capped child process."""

import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import IO

from trialyard.domain.errors import UnavailableError
from trialyard.formats.archives.reader import ArchiveLimits, read_archive
from trialyard.formats.archives.tree import Folder
from trialyard.formats.gateway import archive as gateway_archive
from trialyard.formats.harbor.bundle import Bundle, BundleFiles, write_bundle
from trialyard.formats.skills import MAX_SKILLS_BYTES, MAX_SKILLS_FILES, PackedSkill, read_skills

# A stored bundle met the limits of its day, and has gained an entry for each folder.
_NO_LIMITS = ArchiveLimits(2**62, 2**31)


@contextmanager
def unpacked(archive: IO[bytes], limits: ArchiveLimits) -> Iterator[Folder]:
    try:
        with tempfile.TemporaryFile() as spool:
            yield read_archive(archive, spool, limits)
    except sqlite3.OperationalError as error:
        raise UnavailableError(f"The archive could not be written to disk: {error}") from None


def make_bundle(
    archive: IO[bytes], limits: ArchiveLimits, files: BundleFiles, *, benchmark: str, skip_invalid: bool
) -> Bundle:
    with unpacked(archive, limits) as root:
        return write_bundle(root, files, benchmark=benchmark, skip_invalid=skip_invalid)


def make_gateway_bundle(
    archive: IO[bytes], limits: ArchiveLimits, files: BundleFiles, *, benchmark: str, claimed_hash: str
) -> Bundle:
    with unpacked(archive, limits) as root:
        gateway_archive.check_upload(root, archive, claimed_hash)
        return write_bundle(root, files, benchmark=benchmark, skip_invalid=False)


def pack_skills(archive: IO[bytes]) -> list[PackedSkill]:
    with unpacked(archive, ArchiveLimits(MAX_SKILLS_BYTES, MAX_SKILLS_FILES)) as root:
        return read_skills(root)


def gateway_hash(stored: IO[bytes]) -> str:
    with unpacked(stored, _NO_LIMITS) as root:
        return gateway_archive.content_hash(root)


def pack_for_gateway(stored: IO[bytes], target: IO[bytes], *, with_manifest: bool = False) -> gateway_archive.Archive:
    with unpacked(stored, _NO_LIMITS) as root:
        archive = gateway_archive.write_archive(root, target)
        return replace(archive, manifest=gateway_archive.manifest(root)) if with_manifest else archive
