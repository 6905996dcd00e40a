"""Reads the programs in `scripts/`, which run in containers."""

from functools import cache
from importlib.resources import files


@cache
def script_text(name: str, suffix: str = "sh") -> str:
    return files(__package__).joinpath("scripts", f"{name}.{suffix}").read_text()
