"""Finds out whether an engine has room again. The API reports no free space, so this writes some."""

import gzip
import io
from functools import cache
from uuid import uuid4

import anyio

from trialyard.domain.attempts.record import Image
from trialyard.formats.archives.tar_writer import TarWriter
from trialyard.sandbox.docker.built_images import BuiltImages
from trialyard.sandbox.docker.calls import create_for_files, remove_container
from trialyard.sandbox.docker.client import EngineClient, ignoring
from trialyard.sandbox.labels import ATTEMPT_LABEL
from trialyard.settings import MIB

_NEEDED_MB = 64


@cache
def _ballast() -> bytes:
    packed = io.BytesIO()
    with gzip.open(packed, "wb", compresslevel=1) as file:
        tar = TarWriter(file)  # type: ignore[arg-type]
        tar.file("ballast", _NEEDED_MB * MIB, [bytes(MIB)] * _NEEDED_MB)
        tar.end()
    return packed.getvalue()


async def check_disk(client: EngineClient, built: BuiltImages) -> None:
    # The labels let the sweeper have both, should this worker be killed in between.
    probe = uuid4()
    name, labels = f"{built.repository}:probe-{probe.hex}", built.labels | {ATTEMPT_LABEL: str(probe)}
    changes = "LABEL " + " ".join(f"{key}={value}" for key, value in built.labels.items())
    ballast = await anyio.to_thread.run_sync(_ballast)
    importing = {"fromSrc": "-", "repo": name, "changes": changes}
    await client.json("store an image", "images/create", importing, "POST", ballast)
    try:
        await remove_container(client, await create_for_files(client, Image(id=name), labels))
    finally:
        with ignoring(404, 409):
            await client.json(f"remove {name}", f"images/{name}", {}, "DELETE")
