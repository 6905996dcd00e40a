"""Makes a verifier differ from every other process, so that only it can reach its private logs.

`scripts/private_logs.sh` says how Linux tells them apart.
"""

import re
from dataclasses import replace
from enum import IntEnum

from trialyard.sandbox.exec.housekeeping import Captured, run_checked
from trialyard.sandbox.protocol import ROOT, Sandbox, Script, script_text

GROUP = "3"
"""`sys`, which every distribution names and none gives to a user or a file."""

_SETPRIV = "/usr/bin/setpriv"
_WITH_CAPABILITY = ("--inh-caps=+setpcap", "--ambient-caps=+setpcap")
_IDENTIFY = f"""{_SETPRIV} --help 2>&1 | while read -r line; do
  [[ $line == --regid* ]] && IFS=, && printf '%s %s %s' "$UID" "${{GROUPS[*]}}" "$HOME"
done"""


class OtherProcesses(IntEnum):
    """What runs in a sandbox besides Trialyard's own processes. The values are the exit codes of `others.sh`."""

    NONE = 0
    CONFINED = 3
    UNCONFINED = 4


async def find_others(sandbox: Sandbox) -> OtherProcesses:
    script = Script(script_text("others"))
    return OtherProcesses(
        await run_checked(sandbox, script, "list the sandbox's processes", good=tuple(OtherProcesses))
    )


async def can_lend_capability(sandbox: Sandbox) -> bool:
    """Whether the image can start a user that is not root with CAP_SETPCAP, which by itself allows nothing."""
    script = Script('"$@" /bin/true || exit 3', [_SETPRIV, "--reuid=1", *_WITH_CAPABILITY])
    return await run_checked(sandbox, script, "try setpriv", good=(0, 3)) == 0


async def as_user(sandbox: Sandbox, script: Script, user: str, *, group: bool) -> Script:
    """Return the script for a user that is not root: with `GROUP` as its primary group, or else with the capability.

    An engine that is given a group for a user drops the user's own groups, which `setpriv` can keep.
    """
    await sandbox.run(Script(_IDENTIFY, user=user), (said := Captured()).write, Captured().write)
    if not (found := re.fullmatch(r"(\d+) ((\d+)[\d,]*) (.*)", str(said))):
        return script
    uid, groups, own_group, home = found.groups()
    wrapper = [_SETPRIV, f"--reuid={uid}", f"--regid={GROUP if group else own_group}", f"--groups={groups},{GROUP}"]
    wrapper += () if group else _WITH_CAPABILITY
    return replace(script, user=ROOT, env={"HOME": home, **script.env}, wrapper=wrapper)
