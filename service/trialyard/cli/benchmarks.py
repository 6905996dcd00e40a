"""`trialyard push` and `trialyard benchmarks`."""

import re
from collections.abc import Sequence
from pathlib import Path
from uuid import uuid4

from trialyard.cli.client import Client, connect
from trialyard.cli.sources.fetch import Fetched, TaskSource, fetch
from trialyard.cli.terminal import print_table, printable, tell, warn
from trialyard.domain.errors import InvalidError
from trialyard.domain.jobs.request import BENCHMARK_NAME
from trialyard.domain.resources import Page
from trialyard.domain.tasks.versions import REF, Benchmark, Version, VersionSummary, check_tags
from trialyard.domain.values import plural
from trialyard.settings import Settings

_SHORT_DIGEST = 19


def split_ref(text: str) -> tuple[str, str]:
    name, at, ref = text.partition("@")
    if not re.fullmatch(BENCHMARK_NAME, name) or (at and not re.fullmatch(REF, ref)):
        raise InvalidError("Name a version as NAME or NAME@REF, with a tag, a number, an id or a digest for REF")
    return name, ref or "latest"


def _check_name(name: str) -> None:
    if not re.fullmatch(BENCHMARK_NAME, name):
        raise InvalidError("A benchmark's name is up to 128 letters, digits and ._- that start with a letter or digit")


async def upload(
    client: Client, fetched: Fetched, *, skip_invalid: bool, name: str | None = None, tags: Sequence[str] = ()
) -> Version:
    tags = [*fetched.tags, *tags]
    version = await client.push(name or fetched.name, fetched.archive, skip_invalid=skip_invalid, tags=tags)
    for finding in fetched.missing + version.skipped:
        tell(f"skipped: {finding}")
    return version


async def push(
    settings: Settings, source: TaskSource, name: str | None, tags: list[str], *, skip_invalid: bool, as_json: bool
) -> None:
    check_tags(tags)
    if name is not None:
        _check_name(name)
    async with fetch(source, skip_invalid=skip_invalid) as fetched, connect(settings) as client:
        version = await upload(client, fetched, skip_invalid=skip_invalid, name=name, tags=tags)
    warn(version.warnings)
    print(version.model_dump_json(indent=2) if as_json else _describe(version))


async def list_benchmarks(settings: Settings, *, as_json: bool) -> None:
    async with connect(settings) as client:
        benchmarks = [benchmark async for benchmark in client.benchmarks()]
    if as_json:
        print(Page[Benchmark](items=benchmarks, next=None).model_dump_json(indent=2))
    elif benchmarks:
        rows = [(each.name, each.versions, f"{each.created_at.astimezone():%Y-%m-%d %H:%M}") for each in benchmarks]
        print_table(("Benchmark", "Versions", "Created"), rows, numbers=("Versions",))
    else:
        print("No benchmarks yet. Add one with `trialyard push TASKS`.")


async def list_versions(settings: Settings, name: str, *, as_json: bool) -> None:
    _check_name(name)
    async with connect(settings) as client:
        versions = [version async for version in client.versions(name)]
        latest = await client.version(name, "latest")
    if as_json:
        print(Page[VersionSummary](items=versions, next=None).model_dump_json(indent=2))
        return
    rows = [
        (
            each.number,
            each.digest[:_SHORT_DIGEST],
            each.kind,
            each.task_count,
            f"{each.created_at.astimezone():%Y-%m-%d %H:%M}",
            ", ".join(["latest"] * (each.id == latest.id) + each.tags),
        )
        for each in versions
    ]
    print_table(("Version", "Digest", "Kind", "Tasks", "Created", "Tags"), rows, numbers=("Version", "Tasks"))


async def tag_version(settings: Settings, version: str, tag: str, *, delete: bool) -> None:
    name, ref = split_ref(version)
    check_tags([tag])
    if delete and "@" in version:
        raise InvalidError("To delete a tag, give the benchmark's name alone")
    async with connect(settings) as client:
        if delete:
            await client.delete_tag(name, tag)
            print(f"The tag {tag} of {name} is deleted")
        else:
            print(_describe(await client.put_tag(name, tag, ref)))


async def diff_versions(settings: Settings, name: str, base: str, head: str, *, as_json: bool) -> None:
    _check_name(name)
    (_, base), (_, head) = (split_ref(f"{name}@{ref}") for ref in (base, head))
    async with connect(settings) as client:
        diff = await client.diff(name, base, head)
    if as_json:
        print(diff.model_dump_json(indent=2))
        return
    changes = {"added": diff.added, "removed": diff.removed, "changed": diff.changed}
    for change, tasks in changes.items():
        for task in tasks:
            print(printable(f"{change:8} {task}"))
    counts = ", ".join(f"{len(tasks):,} {change}" for change, tasks in changes.items())
    elsewhere = "; files outside the tasks differ" if diff.base.id != diff.head.id and not any(changes.values()) else ""
    print(f"From {name}@{diff.base.number} to {diff.head.number}: {counts}, {diff.unchanged:,} unchanged{elsewhere}")


async def pull_version(settings: Settings, wanted: str, output: Path | None) -> None:
    name, ref = split_ref(wanted)
    async with connect(settings) as client:
        version = await client.version(name, ref)
        target = output or Path()
        target = target / f"{name}.tar" if target.is_dir() else target
        if target.exists():
            raise InvalidError(f"{target} exists; name another file with -o")
        # A cut download must not be left under the real name.
        partial = target.with_name(f".{uuid4().hex}.partial")
        try:
            await client.save_version(name, version.id, partial)
            # Another pull may have taken the name meanwhile.
            target.touch(exist_ok=False)
            partial.rename(target)
        except OSError as error:
            raise InvalidError(f"Cannot write {target}: {error.strerror}") from None
        finally:
            if partial.exists():
                partial.unlink()
    print(printable(f"{name}@{version.number} is in {target}"))


def _describe(version: VersionSummary) -> str:
    content = plural(version.task_count, "task") if version.task_count else f"a {version.kind} bundle, which cannot run"
    tags = f", tagged {', '.join(version.tags)}" if version.tags else ""
    return printable(f"{version.benchmark}@{version.number}: {content}, {version.digest}{tags}")
