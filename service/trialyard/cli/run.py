"""`trialyard run`: push, submit, show progress, print the result."""

import json
import math
import os
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

import typer

from trialyard.cli.benchmarks import split_ref, upload
from trialyard.cli.client import Client, connect
from trialyard.cli.exports import save_job_folder
from trialyard.cli.folders import reserve_folder
from trialyard.cli.process import GATE_FAILED, Interrupts
from trialyard.cli.report import print_scores
from trialyard.cli.sources.fetch import Fetched, TaskSource, fetch, local_archive
from trialyard.cli.terminal import tell, warn
from trialyard.cli.watch import JobWatcher
from trialyard.domain.errors import InvalidError, NotFoundError
from trialyard.domain.statistics.metrics import Metrics
from trialyard.domain.tasks.mcp import merge
from trialyard.domain.values import plural
from trialyard.formats.harbor.mcp_config import read_mcp_config
from trialyard.settings import Settings


def parse_pairs(pairs: list[str], flag: str) -> dict[str, str]:
    if any("=" not in pair for pair in pairs):
        raise typer.BadParameter("must be KEY=VALUE", param_hint=flag)
    return dict(pair.split("=", 1) for pair in pairs)


def parse_options(pairs: list[str], flag: str) -> dict[str, object]:
    """A value that reads as JSON is taken as JSON."""
    options: dict[str, object] = {}
    for key, text in parse_pairs(pairs, flag).items():
        try:
            options[key] = json.loads(text, parse_constant=str)
        except ValueError:
            options[key] = text
    return options


def read_secrets(names: list[str]) -> dict[str, str]:
    """By name only: a value on a command line can be read by everyone on the machine."""
    for name in names:
        if name not in os.environ:
            raise typer.BadParameter(
                f"give the name of a variable that is set, not {name.partition('=')[0]}", param_hint="--secret"
            )
    return {name: os.environ[name] for name in names}


@dataclass
class RunCommand:
    source: TaskSource
    request: dict[str, Any]
    mcp_configs: list[Path]
    skills: list[Path]
    output: Path | None
    job_name: str | None
    skip_invalid: bool
    quiet: bool
    min_reward: float | None

    async def __call__(self, settings: Settings, interrupts: Interrupts) -> int:
        name = self.job_name or time.strftime("%Y-%m-%d__%H-%M-%S")
        if self.output is None or self.request["dry_run"]:
            return await self._run(settings, interrupts, name, None)
        if "/" in name or name in (".", ".."):
            raise InvalidError("--job-name names a folder, so it cannot be a path")
        names = [name] if self.job_name else chain([name], (f"{name}__{number}" for number in count(2)))
        # Before the run, so that no run ends with nowhere to put its results.
        with reserve_folder(map(self.output.joinpath, names), "choose another --job-name") as folder:
            return await self._run(settings, interrupts, folder.name, folder)

    async def _run(self, settings: Settings, interrupts: Interrupts, name: str, folder: Path | None) -> int:
        dry_run = self.request["dry_run"]
        request = self.request | {"name": name, "mcp_servers": self._read_mcp_servers()}
        watch = JobWatcher(interrupts, quiet=self.quiet)
        async with AsyncExitStack() as stack:
            fetching = fetch(self.source, skip_invalid=self.skip_invalid, quiet=self.quiet, leave_out=self.output)
            fetched = None if self.source.pushed else await stack.enter_async_context(fetching)
            client = await stack.enter_async_context(connect(settings, worker=not dry_run))
            request |= {"skills": await self._push_skills(client), "benchmark": await self._version(client, fetched)}
            if dry_run:
                plan = await client.plan(request)
                warn(plan.warnings)
                print(f"{plural(plan.trials, 'trial')} of {plural(len(plan.tasks), 'task')} would run")
                return 0
            job = await watch.run(client, partial(client.submit, request))
            await print_scores(client, job)
            if folder:
                await save_job_folder(client, job.evaluation_id, folder, fetched.local_path if fetched else None)
                print(f"Results are in {folder}")
            if self.min_reward is None or watch.exit_code(job):
                return watch.exit_code(job)
            return _judge((await client.evaluation(job.evaluation_id)).metrics, self.min_reward)

    async def _version(self, client: Client, fetched: Fetched | None) -> str:
        if fetched:
            version = await upload(client, fetched, skip_invalid=self.skip_invalid)
        else:
            try:
                version = await client.version(*split_ref(self.source.pushed or ""))
            except NotFoundError as error:
                hint = "For a dataset of a Harbor registry, add --registry-path or --registry-url"
                raise InvalidError(f"{error}\n{hint}") from None
        if not self.quiet:
            warn(version.warnings)
        return f"{version.benchmark}@{version.id}"

    async def _push_skills(self, client: Client) -> list[str]:
        digests = []
        for path in self.skills:
            with local_archive(path.parent if path.name == "SKILL.md" else path) as archive:
                archive.seek(0)
                digests += [skill.digest for skill in await client.push_skills(archive.read())]
        return digests

    def _read_mcp_servers(self) -> list[dict[str, Any]]:
        try:
            servers = merge(*(read_mcp_config(path.read_bytes(), str(path)) for path in self.mcp_configs))
        except OSError as error:
            raise InvalidError(f"Cannot read {error.filename}: {error.strerror}") from None
        return [server.model_dump(mode="json") for server in servers]


def _judge(metrics: Metrics, least: float) -> int:
    """An outage neither passes the bar nor counts as missing it."""
    assert metrics.bounds is not None
    low, high = metrics.bounds.low, metrics.bounds.high
    # A mean of decimals can fall short of itself by a rounding error.
    if low >= least or math.isclose(low, least, rel_tol=1e-12):
        return 0
    if high >= least:
        ungraded = plural(metrics.n - metrics.graded, "trial")
        tell(f"error: with {ungraded} not graded, the mean is between {low:g} and {high:g}, on both sides of {least:g}")
        return 1
    tell(f"The mean reward is {'at most ' * (low < high)}{high:g}, below --min-reward {least:g}")
    return GATE_FAILED
