"""The `task_checksum` in Harbor's results: the dirhash standard with SHA-256."""

import hashlib

from trialyard.formats.archives.tree import File, Folder, Link, LinkError, Parts


def harbor_checksum(task: Folder) -> str | None:
    """None if its links lead in a circle."""
    places: dict[Folder, Parts] = {entry: parts for parts, entry in task.walk() if isinstance(entry, Folder)}
    hashes: dict[Folder, str | None] = {}

    def of_folder(folder: Folder) -> str | None:
        if folder not in hashes:
            entries = []
            for name, entry in folder.entries.items():
                found = task.find("/".join((*places.get(folder, ()), name))) if isinstance(entry, Link) else entry
                if isinstance(found, File):
                    entries.append(f"data:{found.sha256}\0name:{name}")
                elif found and (inner := of_folder(found)):
                    entries.append(f"dirhash:{inner}\0name:{name}")
            hashes[folder] = hashlib.sha256("\0\0".join(sorted(entries)).encode()).hexdigest() if entries else None
        return hashes[folder]

    try:
        return of_folder(task)
    except (LinkError, RecursionError):
        return None
