"""Image platforms, such as linux/amd64."""

import re

from trialyard.domain.faults import TaskError
from trialyard.formats.parsers.dockerfile import instructions

_PLATFORM = re.compile(r"(?:linux/)?(?!windows|darwin|linux)([a-z0-9_]+)(?:/v?[\d.]+)?")
_ALIASES = {"x86_64": "amd64", "aarch64": "arm64", "i386": "386"}
_FROM = re.compile(r"(?:--platform=(\S+)\s+)?(\S+)(?:\s+as\s+(\S+))?", re.IGNORECASE)


class NoSuchImageError(TaskError):
    """An image, or the base of a build, cannot be found."""


class NoSuchPlatformError(NoSuchImageError):
    """It exists, but not for the platform that was asked for."""


def architecture_of(platform: str) -> str:
    """Return it as an image's configuration names it. Raises TaskError."""
    if not (found := _PLATFORM.fullmatch(platform.lower())):
        raise TaskError(f"{platform} is not a Linux platform, such as linux/amd64")
    return _ALIASES.get(found[1], found[1])


def stated_platform(dockerfile: str, target: str | None) -> str:
    """Return the platform that `FROM --platform` fixes for the stage that is built, or "" if there is none."""
    stages: dict[str, str] = {}
    platform = ""
    for instruction in instructions(dockerfile):
        if instruction.keyword == "FROM" and (found := _FROM.match(instruction.arguments.lower())):
            platform = stages[found[3] or ""] = stages.get(found[2], found[1] or "")
    platform = stages.get(target.lower(), "") if target else platform
    return "" if "$" in platform else platform.strip("\"'")


def cannot_emulate(what: str) -> str:
    return (
        f"{what}, which the engine cannot run; turn on emulation on its machine (Rosetta or QEMU's binfmt handlers), "
        "or use a worker of that architecture"
    )
