"""Short scripts of Trialyard's own, run inside a sandbox."""

import re
from dataclasses import dataclass

from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.protocol import Sandbox, SandboxEndedError, Script
from trialyard.sandbox.script_texts import script_text

_KEPT_BYTES = 256 * 1024
_CANNOT_EXECUTE = (126, 127)
_MISSING_PROGRAM = re.compile(r"not found|no such file|permission denied|exec format error", re.IGNORECASE)


@dataclass
class Captured:
    """A sink that keeps the first 256 KiB of what a script prints."""

    data: bytes = b""

    async def write(self, chunk: bytes) -> None:
        self.data += chunk[: _KEPT_BYTES - len(self.data)]

    def __str__(self) -> str:
        return self.data.decode(errors="replace").strip()


async def run_checked(sandbox: Sandbox, script: Script, purpose: str, *, good: tuple[int, ...] = (0,)) -> int:
    """Run a script and return its exit code. One that is not `good` raises "could not PURPOSE"."""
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


async def local_names(sandbox: Sandbox) -> list[str]:
    """Return the names and addresses that the sandbox has for itself."""
    said = Captured()
    await sandbox.run(Script(script_text("local_names") + "local_names"), said.write, Captured().write)
    return str(said).split(",")[1:]
