"""`trialyard check`: what is wrong with a benchmark's files and, with --run, with its scores."""

import io
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any
from uuid import UUID

from trialyard.cli.client import connect
from trialyard.cli.process import INTERRUPTED, Interrupts
from trialyard.cli.sources.fetch import Fetched, TaskSource, fetch
from trialyard.cli.terminal import printable
from trialyard.cli.watch import JobWatcher
from trialyard.domain.errors import InvalidError
from trialyard.domain.evaluations.checks import CheckFinding, Level, Report, Rule, judge
from trialyard.domain.evaluations.evaluation import Sample
from trialyard.domain.jobs.request import JobState
from trialyard.domain.tasks.compose import describe_refused
from trialyard.domain.values import plural
from trialyard.formats.archives.reader import ArchiveLimits
from trialyard.formats.lint import CheckedTask, as_broken, lint_archive
from trialyard.formats.uploads import read_capped
from trialyard.settings import MIB, Settings


@dataclass
class Check:
    source: TaskSource
    request: dict[str, Any] | None
    """What both jobs ask for. None without --run."""
    as_json: bool
    quiet: bool
    _jobs: dict[str, UUID] = field(default_factory=dict)
    _interrupted: bool = False

    async def __call__(self, settings: Settings, interrupts: Interrupts) -> int:
        async with fetch(self.source, skip_invalid=True, quiet=self.quiet) as fetched:
            names, tasks, findings = await _read(fetched, settings)
            findings = as_broken(fetched.missing) + findings
            # A broken mcp.json belongs to no task, and the upload would be refused for it.
            if self.request is not None and all(each.task for each in findings if each.rule is Rule.BROKEN):
                findings += await self._try(settings, JobWatcher(interrupts, quiet=self.quiet), fetched, tasks)
        report = Report(
            benchmark=fetched.name, tasks=names, findings=findings, jobs=self._jobs, interrupted=self._interrupted
        )
        print(report.model_dump_json(indent=2) if self.as_json else printable(_describe(report)))
        return INTERRUPTED if report.interrupted else 0 if report.ok else 1

    async def _try(
        self, settings: Settings, watch: JobWatcher, fetched: Fetched, tasks: dict[str, CheckedTask]
    ) -> list[CheckFinding]:
        assert self.request is not None
        runnable = [name for name, task in tasks.items() if task.is_supported and _is_allowed(task, settings)]
        chosen = {"oracle": [name for name in runnable if tasks[name].has_solution], "nop": runnable}
        samples: defaultdict[tuple[str, str], list[Sample]] = defaultdict(list)
        findings, version = [], None
        for agent, names in chosen.items():
            if not names or watch.interrupted:
                continue
            # Once for each job, because a private daemon works on only one.
            async with connect(settings, worker=True) as client:
                # Under a name of its own, so that the benchmark's `latest` does not move to a draft.
                version = version or await client.push(
                    f"{fetched.name[:122]}.check", fetched.archive, skip_invalid=True
                )
                request = {"benchmark": f"{version.benchmark}@{version.id}", "agent": agent, "name": f"check {agent}"}
                selection = {"tasks": None if len(names) == len(tasks) else names}
                job = await watch.run(client, partial(client.submit, self.request | request | selection))
                self._jobs[agent] = job.id
                async for sample in client.samples(job.evaluation_id):
                    # A lone task with no folder is named after the benchmark, whose name differs here.
                    samples[sample.task if len(tasks) > 1 else names[0], agent].append(sample)
            if job.state is JobState.CANCELLED and not watch.interrupted:
                message = f"job {job.id} was cancelled, so the {agent} trials are not all there"
                findings.append(CheckFinding(level=Level.ERROR, rule=Rule.UNGRADED, message=message))
        self._interrupted = watch.interrupted
        for name in runnable:
            findings += judge(name, samples[name, "oracle"], samples[name, "nop"])
        return findings


def _is_allowed(task: CheckedTask, settings: Settings) -> bool:
    """One task that the daemon would refuse must not keep the others from being checked."""
    return not any(describe_refused(compose.needs, settings.compose_allow) for compose in task.composes)


async def _read(fetched: Fetched, settings: Settings) -> tuple[list[str], dict[str, CheckedTask], list[CheckFinding]]:
    """As the daemon would read the upload."""
    limits = ArchiveLimits(settings.max_unpacked_mb * MIB, settings.max_upload_files)
    read = partial(lint_archive, fetched.archive, limits, fetched.name)
    try:
        return await read_capped(read, fetched.archive.seek(0, io.SEEK_END), Path(tempfile.gettempdir()))
    except InvalidError as error:
        if not error.findings:
            raise
        return [], {}, as_broken(error.findings)


def _describe(report: Report) -> str:
    lines = [
        f"{level}: {finding} [{finding.rule}]"
        for level in (Level.ERROR, Level.WARNING)
        for finding in report.findings
        if finding.level is level
    ]
    # Most benchmarks would repeat one note for every task.
    notes: defaultdict[str, list[CheckFinding]] = defaultdict(list)
    for finding in report.findings:
        if finding.level is Level.NOTE:
            notes[finding.message].append(finding)
    for first, *others in notes.values():
        lines.append(f"note: {first}{f' (and {len(others):,} more)' if others else ''} [{first.rule}]")
    lines += [f"The {agent} trials are in job {job_id}" for agent, job_id in report.jobs.items()]
    levels = Counter(finding.level for finding in report.findings)
    counts = ", ".join(plural(levels[level], level) for level in Level)
    ending = "; interrupted, so some trials did not run" if report.interrupted else ""
    return "\n".join([*lines, f"{plural(len(report.tasks), 'task')} of {report.benchmark}: {counts}{ending}"])
