"""Finds the folders that sit beside the source in a checkout and inside the package in a wheel."""

from functools import cache
from pathlib import Path
from typing import Literal


def shipped(name: Literal["config", "migrations"]) -> Path:
    package = Path(__file__).parent
    in_wheel = package / "_shipped" / name
    return in_wheel if in_wheel.is_dir() else package.parent.parent / name


@cache
def known_revisions() -> tuple[str, ...]:
    """Of the schema. From the file names, because importing Alembic would slow every start."""
    return tuple(sorted(path.name.partition("_")[0] for path in (shipped("migrations") / "versions").glob("[0-9]*.py")))
