"""The uploaded code of a Python agent, and what can be known about its modules without running them."""

from pydantic import Field

from trialyard.domain.errors import Finding
from trialyard.domain.values import Value

MAX_CODE_BYTES = 16 * 1024 * 1024
MAX_CODE_FILES = 5000
REQUIREMENTS_FILE = "requirements.txt"
HARBOR = "harbor"
"""The name of Harbor's package and of its distribution. The driver brings it, so it is never part of an upload."""


class AgentCode(Value):
    """An upload of a Python agent's code. A job names it by its digest."""

    digest: str
    files: int
    size: int = Field(description="The bytes of its files.")
    modules: list[str] = Field(description="The modules and packages at its root.")
    requirements: list[str] = Field(description="What will be installed besides Harbor.")
    warnings: list[Finding]


class ModuleOutline(Value):
    """What a module defines and imports."""

    file: str
    names: list[str] | None = None
    """The names that it may bind, or None if only running it would tell."""
    classes: list[str] = Field(default_factory=list)
    imports: dict[str, int] = Field(default_factory=dict)
    """The modules that it cannot be imported without, each with the line that imports it."""
    members: list[str] = Field(default_factory=list)
    """What it takes from those modules, by full name. An upload keeps only those that are its modules."""
    error: Finding | None = None


class CodeOutline(Value):
    """The modules of an upload by their full names, and its requirements."""

    modules: dict[str, ModuleOutline] = Field(default_factory=dict)
    requirements: list[str] = Field(default_factory=list)
