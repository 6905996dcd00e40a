"""Short scripts of Trialyard's own, run inside a sandbox."""

import re
from dataclasses import dataclass
from typing import IO

from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.exec import inline
from trialyard.sandbox.protocol import Sandbox, SandboxEndedError, Script
from trialyard.sandbox.script_texts import script_text

_KEPT_BYTES = 256 * 1024
_UNPLACED = 75
_PLACED_BEFORE = 76
_CANNOT_EXECUTE = (126, 127)
_MISSING_PROGRAM = re.compile(r"not found|no such file|permission denied|exec format error", re.IGNORECASE)


@dataclass
class Captured:
    """The start of what a script printed."""

    data: bytes = b""

    async def write(self, chunk: bytes) -> None:
        self.data += chunk[: _KEPT_BYTES - len(self.data)]

    def __str__(self) -> str:
        return self.data.decode(errors="replace").strip()


async def run_checked(sandbox: Sandbox, script: Script, purpose: str, *, good: tuple[int, ...] = (0,)) -> int:
    output = Captured()
    exit_code = await sandbox.run(script, output.write, output.write)
    if exit_code not in good:
        raise await explain_failure(sandbox, purpose, exit_code, str(output))
    return exit_code


async def explain_failure(sandbox: Sandbox, purpose: str, exit_code: int, output: str) -> InfrastructureError:
    await sandbox.check()
    # The code alone proves nothing: Docker also reports 126 for a command whose client went away.
    if exit_code in _CANNOT_EXECUTE and _MISSING_PROGRAM.search(output):
        return SandboxEndedError(f"the sandbox cannot run bash, mkdir or rm: {output}", from_inside=True)
    return InfrastructureError(f"could not {purpose} (exit code {exit_code}): {output}".removesuffix(": "))


async def empty_folders(sandbox: Sandbox, folders: list[str], *, receipt: str) -> None:
    """At most once for each `receipt`, a path that the agent cannot have known."""
    await run_checked(sandbox, Script(script_text("empty"), [receipt, *folders]), f"empty {', '.join(folders)}")


def refilling(folders: list[str], tar: IO[bytes], *, receipt: str) -> Script:
    return inline.carrying(Script(script_text("empty"), [receipt, *folders]), tar)


async def refill_folders(sandbox: Sandbox, folders: list[str], tar: IO[bytes], *, receipt: str) -> None:
    """`empty_folders` and then an upload, in one call if the files are small."""
    script, purpose = refilling(folders, tar, receipt=receipt), f"empty {', '.join(folders)}"
    if await run_checked(sandbox, script, purpose, good=(0, _UNPLACED, _PLACED_BEFORE)) == _UNPLACED:
        await sandbox.upload(tar)
