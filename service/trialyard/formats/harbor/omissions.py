"""Warnings about files in an upload that look as if they were meant to be used, and are not."""

import re
from collections.abc import Iterator

from trialyard.domain.errors import Finding
from trialyard.domain.tasks.task import Task
from trialyard.formats.archives.tree import File, Folder, Link, Parts
from trialyard.formats.harbor.layout import TaskFolder, UploadLayout, is_task, is_whole_task, is_within_parts
from trialyard.formats.harbor.task_folder import COMPOSE_FILE, ENTRY_SCRIPTS, has

_ARCHIVE = re.compile(r".*\.(zip|tar|tgz|tar\.(gz|bz2|xz|zst))", re.IGNORECASE)
_SIGNS_OF_A_TASK = ("instruction.md", "tests/test.sh", "solution/solve.sh", "environment/Dockerfile")


def outside_tasks(layout: UploadLayout) -> Iterator[Finding]:
    """Yield a warning for each thing outside the tasks that might have been meant as one."""
    tasks = {each.folder for each in layout.tasks}
    is_other_kind = layout.kind is not None and not tasks

    def visit(folder: Folder, at: Parts) -> Iterator[Finding]:
        entries = folder.entries
        if is_task(folder):
            yield Finding(file="/".join(at) or None, message=f"is not run: the bundle's kind is {layout.kind}")
            return
        if not is_other_kind and (why := _why_no_task(folder)):
            yield Finding(file="/".join(at) or None, message=why)
        for name, entry in sorted(entries.items()):
            path = "/".join((*at, name))
            if isinstance(entry, Folder) and entry not in tasks:
                yield from visit(entry, (*at, name))
            elif isinstance(entry, Link) and layout.root.lookup(path) in tasks:
                yield Finding(file=path, message="is a link to a task, and does not count as another")
            elif isinstance(entry, File) and not is_other_kind and _ARCHIVE.fullmatch(name):
                yield Finding(file=path, message="is an archive inside the upload, and is not searched for tasks")

    return visit(layout.root, ())


def _why_no_task(folder: Folder) -> str | None:
    if "task.yaml" in folder.entries:
        return "has Terminal-Bench 1's task.yaml, which is not read; convert it to Harbor's format"
    if misnamed := next((name for name in folder.entries if name.lower().startswith("task.toml")), None):
        return f"is no task, because {misnamed} is not named task.toml"
    for sign in _SIGNS_OF_A_TASK:
        top, _, name = sign.partition("/")
        if (found := folder.entries.get(top)) and (not name or (isinstance(found, Folder) and name in found.entries)):
            return f"has {sign}, but is no task without a task.toml"
    return None


def inside_task(found: TaskFolder, task: Task) -> Iterator[Finding]:
    """Yield a warning for each unused part of a task, with paths from the task's folder."""
    for path, why in (*_unused_builds(found.folder, task), *_unused_parts(found.folder, task), *_misplaced(found)):
        yield Finding(file=path, message=why)


def _unused_builds(folder: Folder, task: Task) -> Iterator[tuple[str, str]]:
    built = {each.context for each in task.environments if each.image is None or each.compose}
    for at in ("environment", "tests", "verifier", *(f"steps/{stage.name}/tests" for stage in task.stages)):
        for name in ("Dockerfile", COMPOSE_FILE):
            if at in built or not has(folder, f"{at}/{name}"):
                continue
            if at == "environment":
                yield f"{at}/{name}", "is not built, as in Harbor, because docker_image is set; remove that to build it"
            elif any(work.separate for work in task.stage_specs):
                yield f"{at}/{name}", "is not used, because the verifier has another image"
            else:
                yield f"{at}/{name}", 'is not used, because verifier.environment_mode is not "separate"'
    if task.environment.compose and task.environment.image and has(folder, "environment/Dockerfile"):
        yield "environment/Dockerfile", "is built only if the Compose file says so, because docker_image is set"
    for name in ("Dockerfile", COMPOSE_FILE):
        if name in folder.entries:
            yield name, "is not used outside environment/"


def _unused_parts(folder: Folder, task: Task) -> Iterator[tuple[str, str]]:
    layouts = [work.layout for work in task.stage_specs]
    if "instruction.md" in folder.entries and layouts[0].instruction != "instruction.md":
        yield "instruction.md", f"is not shown to the agent, whose instruction is {layouts[0].instruction}"
    if "task.md" in folder.entries and not task.stages and layouts[0].instruction != "task.md":
        yield "task.md", "is not read, because task.toml is there and its front matter is not just settings"
    used = {path for layout in layouts for path in (*layout.tests, layout.solution)}
    for one, other in (("tests", "verifier"), ("verifier", "tests"), ("solution", "oracle"), ("oracle", "solution")):
        if other in used and isinstance(folder.entries.get(one), Folder) and folder.find(one) != folder.find(other):
            yield one, f"is not used, because {other}/ is"
    for name in ("solution", "oracle"):
        if not used & {"solution", "oracle"} and not task.stages and name in folder.entries:
            yield name, "is not used, because it has no solve.sh"
    if isinstance(steps := folder.entries.get("steps"), Folder):
        listed = {folder.find(f"steps/{stage.name}") for stage in task.stages}
        for name, step in steps.entries.items():
            if isinstance(step, Folder) and step not in listed:
                yield f"steps/{name}", "is not run, because no [[steps]] entry names it"


def _misplaced(found: TaskFolder) -> Iterator[tuple[str, str]]:
    if "mcp.json" in found.folder.entries and not found.is_the_upload:
        yield "mcp.json", "is read only at the top of an upload; give a task's servers in environment.mcp_servers"
    if ".harborignore" in found.folder.entries:
        yield ".harborignore", f"has no effect outside the folders {', '.join(ENTRY_SCRIPTS)}"
    for parts, entry in found.folder.walk():
        if not (isinstance(entry, Folder) and {"task.toml", "task.md"} & entry.entries.keys() and is_task(entry)):
            continue
        path, is_whole = "/".join(parts), is_whole_task(entry)
        if is_within_parts(parts):
            if is_whole:
                yield path, "is taken for files of the task around it; to run it as a task, move it out"
        elif is_whole:
            yield path, "is inside another task's folder. It is run as a task of its own, which Harbor would not do"
        else:
            yield path, "is inside another task's folder and lacks an instruction or tests, so it is not run"
