"""Uploads read in this process, with no cap."""

import io
from dataclasses import dataclass

from pydantic import TypeAdapter

from trialyard.formats.archives.reader import ArchiveLimits, read_archive
from trialyard.formats.harbor.bundle import Bundle, BundledTask, BundleFiles, write_bundle

_ROW = TypeAdapter(BundledTask)


@dataclass(frozen=True)
class UnpackedBundle(Bundle):
    tasks: list[BundledTask]
    tar: bytes


def unpacked(archive):
    return read_archive(io.BytesIO(archive), io.BytesIO(), ArchiveLimits(unpacked_bytes=2**20, files=100))


def bundle(archive, *, benchmark="bench", skip_invalid=False):
    files = BundleFiles(io.BytesIO(), io.BytesIO())
    made = write_bundle(unpacked(archive), files, benchmark=benchmark, skip_invalid=skip_invalid)
    tasks = list(map(_ROW.validate_json, files.tasks.getvalue().splitlines()))
    return UnpackedBundle(**vars(made), tasks=tasks, tar=files.tar.getvalue())
