"""Every static finding about an upload."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import IO

from trialyard.domain.errors import Finding, InvalidError
from trialyard.domain.evaluations.checks import Level, Remark, Rule
from trialyard.domain.tasks.compose import Compose
from trialyard.formats.archives.reader import ArchiveLimits
from trialyard.formats.harbor import omissions
from trialyard.formats.harbor.bundle import Warnings, examine_task, read_mcp_servers, require_kind
from trialyard.formats.harbor.layout import UploadLayout, find_layout
from trialyard.formats.lint.compose import compose_remarks
from trialyard.formats.lint.images import unpinned_images
from trialyard.formats.lint.leaks import leaks
from trialyard.formats.uploads import unpacked
from trialyard.system.capped_child import reading


@dataclass(frozen=True, slots=True)
class Checked:
    """What decides whether a task that is not broken can be run, and by which agents."""

    has_solution: bool
    is_supported: bool
    composes: list[Compose]


def lint_archive(
    archive: IO[bytes], limits: ArchiveLimits, benchmark: str
) -> tuple[list[str], dict[str, Checked], list[Remark]]:
    """The names of all its tasks, and what `lint` returns. It is called in a capped child process."""
    with unpacked(archive, limits) as root:
        layout = find_layout(root, benchmark)
        return sorted(each.name for each in layout.tasks), *lint(layout)


def lint(layout: UploadLayout) -> tuple[dict[str, Checked], list[Remark]]:
    """The tasks that are not broken, and the findings. Raises InvalidError if it is no kind of bundle."""
    kind = require_kind(layout)
    if not layout.tasks:
        return {}, as_broken([Finding(message=f"this is a bundle of the kind {kind}, which has no tasks to check")])
    tasks: dict[str, Checked] = {}
    remarks: list[Remark] = []
    unused = Warnings()
    unused.add(omissions.outside_tasks(layout))
    for each in layout.tasks:
        with reading("/".join(each.path)):
            task, findings = examine_task(each)
            found = [*leaks(each.folder), *unpinned_images(each.folder)]
            if task is None:
                remarks += as_broken(findings)
            else:
                tasks[each.name] = Checked(task.has_solution, not task.unsupported, task.composes)
                found += compose_remarks(each.folder, task)
                remarks += [Remark(level=Level.WARNING, rule=Rule.FORMAT, **dict(finding)) for finding in findings]
                unused.add(map(each.place, omissions.inside_task(each, task)))
        if task and not task.has_solution:
            script = "solution/solve.sh" if "task.toml" in each.folder.entries else "oracle/solve.sh"
            message = "the file is missing, so nothing shows that the task can be solved"
            found.append(Remark(level=Level.WARNING, rule=Rule.NO_SOLUTION, file=script, message=message))
        remarks += map(each.place, found)
    remarks += [Remark(level=Level.WARNING, rule=Rule.FORMAT, **dict(finding)) for finding in unused]
    try:
        read_mcp_servers(layout)
    except InvalidError as error:
        remarks += as_broken(error.findings or [Finding(message=str(error))])
    return tasks, remarks


def as_broken(findings: Iterable[Finding]) -> list[Remark]:
    return [Remark(level=Level.ERROR, rule=Rule.BROKEN, **dict(finding)) for finding in findings]
