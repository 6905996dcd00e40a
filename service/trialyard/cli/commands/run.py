"""`trialyard run`: push the tasks, submit a job, show its progress and print the scores."""

import math
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Literal, cast

from typer import Option

from trialyard.cli import process
from trialyard.cli.agent_code.upload import pack_code
from trialyard.cli.agent_options import as_declared
from trialyard.cli.commands.benchmarks import upload
from trialyard.cli.connection import connect
from trialyard.cli.flags import (
    SOURCE_HELP,
    Concurrency,
    Env,
    Exclude,
    Paths,
    Quiet,
    RegistryPath,
    RegistryUrl,
    RewardKey,
    Secrets,
    SkipInvalid,
    Strings,
    TimeoutMultiplier,
    choose_agent,
    finite,
    parse_options,
    parse_pairs,
    read_secrets,
    split_ref,
)
from trialyard.cli.job_folders import reserve_folder, save_job_folder
from trialyard.cli.process import GATE_FAILED, Interrupts, validating
from trialyard.cli.report import print_scores
from trialyard.cli.sources.fetch import FetchedTasks, TaskSource, choose_source, fetch, local_archive
from trialyard.cli.terminal import eprint, warn
from trialyard.cli.watch import JobWatcher
from trialyard.client.client import Client
from trialyard.domain.attempts.policy import Policy
from trialyard.domain.attempts.providers import ModelPrices
from trialyard.domain.errors import InvalidError, NotFoundError
from trialyard.domain.jobs.request import JobRequest
from trialyard.domain.statistics.metrics import Metrics
from trialyard.domain.tasks.mcp import RequestedMcpServer, merge
from trialyard.domain.values import plural
from trialyard.formats.harbor.mcp_config import read_mcp_config
from trialyard.settings import Settings

_Multiplier = Annotated[float | None, Option(help="Use this in place of --timeout-multiplier for this one time limit.")]


def run(
    path: Annotated[str | None, Option("--path", "-p", metavar="SOURCE", help=SOURCE_HELP)] = None,
    dataset: Annotated[
        str | None,
        Option("--dataset", "-d", metavar="NAME[@REF]", help="Run a pushed version, or a Harbor registry's dataset."),
    ] = None,
    registry_path: RegistryPath = None,
    registry_url: RegistryUrl = None,
    agent: Annotated[
        str | None,
        Option("--agent", "-a", help="Run this agent, or upload and run module:Class.  [default: mini-swe-agent]"),
    ] = None,
    agent_import_path: Annotated[
        str | None, Option(metavar="MODULE:CLASS", help="Upload and run this class, as -a does.")
    ] = None,
    model: Annotated[str | None, Option("--model", "-m", help="Give the agent this model, as PROVIDER/MODEL.")] = None,
    rollouts: Annotated[
        int, Option("--n-attempts", "--rollouts", "-k", min=1, help="Run this many trials of each task.")
    ] = 1,
    concurrency: Concurrency = None,
    limit: Annotated[int | None, Option("--n-tasks", "-l", min=1, help="Run only the first N tasks.")] = None,
    output: Annotated[
        Path | None, Option("--jobs-dir", "-o", help="Write the results as a Harbor job folder inside this folder.")
    ] = None,
    job_name: Annotated[str | None, Option(help="Name the job and its folder.  [default: the local time]")] = None,
    policy: Annotated[Literal["standard", "strict"], Option(help="Score the trials by these rules.")] = "standard",
    reward_key: RewardKey = None,
    include: Annotated[
        Strings, Option("--include-task-name", "-i", metavar="GLOB", help="Run only the tasks that match.")
    ] = None,
    exclude: Exclude = None,
    timeout_multiplier: TimeoutMultiplier = 1.0,
    agent_timeout_multiplier: _Multiplier = None,
    verifier_timeout_multiplier: _Multiplier = None,
    environment_build_timeout_multiplier: _Multiplier = None,
    override_cpus: Annotated[float | None, Option(help="Give every task this many CPUs.")] = None,
    override_memory_mb: Annotated[int | None, Option(help="Give every task this much memory.")] = None,
    override_storage_mb: Annotated[int | None, Option(help="Give every task this much storage.")] = None,
    override_gpus: Annotated[int | None, Option(help="Give every task this many GPUs.")] = None,
    agent_options: Annotated[
        Strings,
        Option("--agent-kwarg", "--ak", metavar="K=V", help="Set an agent option to text, JSON or a file's path."),
    ] = None,
    env: Env = None,
    secrets: Secrets = None,
    secret_refs: Annotated[
        Strings, Option("--secret-ref", metavar="VAR=NAME", help="Pass the stored secret NAME as the variable VAR.")
    ] = None,
    agent_command: Annotated[str | None, Option(metavar="BASH", help="Run this command as the agent.")] = None,
    base_url: Annotated[
        str | None, Option(metavar="URL", help="Send model calls to this server, which speaks the provider's API.")
    ] = None,
    max_trial_cost: Annotated[float | None, Option(metavar="USD", help="Stop an agent that has spent this.")] = None,
    max_cost: Annotated[float | None, Option(metavar="USD", help="Stop the job when it has spent this.")] = None,
    prices: Annotated[
        Strings, Option("--price", metavar="KIND=USD", help="Set the price of a million tokens, such as input=3.")
    ] = None,
    mcp_config: Annotated[Paths, Option(exists=True, dir_okay=False, help="Add the MCP servers in this file.")] = None,
    skills: Annotated[Paths, Option("--skill", exists=True, help="Add this skill, or folder of skills.")] = None,
    allowed_hosts: Annotated[
        Strings, Option("--allow-host", metavar="HOST", help="Let the agent reach this host from a restricted network.")
    ] = None,
    rebuild: Annotated[Strings, Option(metavar="BASH", help="Run this after the agent and before grading.")] = None,
    keep_workdir: Annotated[bool, Option("--keep-workdir", help="Keep the agent's working directory.")] = False,
    environment: Annotated[
        Literal["docker", "kubernetes"] | None,
        Option("--env", "-e", help="Run sandboxes on this back end. It is ignored if TRIALYARD_URL is set."),
    ] = None,
    min_reward: Annotated[
        float | None, Option(metavar="X", callback=finite, help="Exit with 3 if the mean reward is below X.")
    ] = None,
    skip_invalid: SkipInvalid = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Push the tasks and check the job, but run nothing.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Has no effect. It is accepted because Harbor has it.")] = False,
    quiet: Quiet = False,
) -> None:
    """Push tasks, run an agent on them, and print the scores.

    Without --min-reward, a job that completes exits with 0 whatever its score.
    """
    with validating(known_keys=ModelPrices.model_fields):
        request = JobRequest(
            benchmark="not-pushed-yet",
            agent=choose_agent(agent, agent_import_path),
            agent_command=agent_command,
            model=model,
            base_url=base_url,
            # Converted by the request, so that an error names the field.
            model_prices=cast(ModelPrices | None, parse_options(prices, "--price") or None),
            max_trial_cost_usd=max_trial_cost,
            max_cost_usd=max_cost,
            rollouts=rollouts,
            tasks=include or None,
            exclude_tasks=exclude or [],
            limit=limit,
            concurrency=concurrency,
            policy=Policy(policy),
            reward_key=reward_key,
            timeout_multiplier=timeout_multiplier,
            agent_timeout_multiplier=agent_timeout_multiplier,
            verifier_timeout_multiplier=verifier_timeout_multiplier,
            build_timeout_multiplier=environment_build_timeout_multiplier,
            cpus=override_cpus,
            memory_mb=override_memory_mb,
            storage_mb=override_storage_mb,
            gpus=override_gpus,
            agent_options=parse_options(agent_options, "--ak"),
            env=parse_pairs(env, "--ae"),
            secrets=read_secrets(secrets),
            secret_refs=parse_pairs(secret_refs, "--secret-ref"),
            allowed_hosts=allowed_hosts or [],
            rebuild=rebuild or None,
            keep_workdir=keep_workdir,
            dry_run=dry_run,
        )
    source = choose_source(path, dataset, registry_path, registry_url, may_be_pushed=True)
    typed = parse_pairs(agent_options, "--ak")
    command = _Run(
        source, request, typed, mcp_config or [], skills or [], output, job_name, skip_invalid, quiet, min_reward
    )
    process.run(command, slots=concurrency, backend=environment)


@dataclass
class _Run:
    """Does the work of `run`. It fills in the request's name, and all that is read or uploaded, as it goes."""

    source: TaskSource
    request: JobRequest
    typed_options: dict[str, str]
    mcp_configs: list[Path]
    skills: list[Path]
    output: Path | None
    job_name: str | None
    skip_invalid: bool
    quiet: bool
    min_reward: float | None

    async def __call__(self, settings: Settings, interrupts: Interrupts) -> int:
        name = self.job_name or time.strftime("%Y-%m-%d__%H-%M-%S")
        if self.output is None or self.request.dry_run:
            return await self._run(settings, interrupts, name, None)
        if "/" in name or name in (".", ".."):
            raise InvalidError("--job-name names a folder, so it cannot be a path")
        names = [name] if self.job_name else chain([name], (f"{name}__{number}" for number in count(2)))
        # Before the run, so that no run ends with nowhere to put its results.
        with reserve_folder(map(self.output.joinpath, names), "choose another --job-name") as folder:
            return await self._run(settings, interrupts, folder.name, folder)

    async def _run(self, settings: Settings, interrupts: Interrupts, name: str, folder: Path | None) -> int:
        request = self.request
        request.name, request.mcp_servers = name, self._read_mcp_servers()
        code = pack_code(request.agent, self.output)
        watch = JobWatcher(interrupts, quiet=self.quiet)
        async with AsyncExitStack() as stack:
            fetching = fetch(self.source, skip_invalid=self.skip_invalid, quiet=self.quiet, leave_out=self.output)
            fetched = None if self.source.pushed else await stack.enter_async_context(fetching)
            client = await stack.enter_async_context(connect(settings, worker=not request.dry_run))
            request.agent_options = await as_declared(client, request.agent, request.agent_options, self.typed_options)
            if code:
                request.agent_code = await code.upload(client, quiet=self.quiet)
            request.skills = await self._push_skills(client)
            request.benchmark = await self._push_tasks(client, fetched)
            if request.dry_run:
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
            return _min_reward_exit_code((await client.evaluation(job.evaluation_id)).metrics, self.min_reward)

    async def _push_tasks(self, client: Client, fetched: FetchedTasks | None) -> str:
        """Push the fetched tasks, or look up the pushed version that -d names, and return it as NAME@ID."""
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
                digests += [skill.digest for skill in await client.push_skills(archive)]
        return digests

    def _read_mcp_servers(self) -> list[RequestedMcpServer]:
        try:
            servers = merge(*(read_mcp_config(path.read_bytes(), str(path)) for path in self.mcp_configs))
        except OSError as error:
            raise InvalidError(f"Cannot read {error.filename}: {error.strerror}") from None
        return [RequestedMcpServer(**dict(server)) for server in servers]


def _min_reward_exit_code(metrics: Metrics, least: float) -> int:
    """Apply --min-reward. If the ungraded trials could decide it either way, that is an error, not a pass or a miss."""
    assert metrics.bounds is not None
    low, high = metrics.bounds.low, metrics.bounds.high
    # A mean of decimals can fall short of itself by a rounding error.
    if low >= least or math.isclose(low, least, rel_tol=1e-12):
        return 0
    if high >= least:
        ungraded = plural(metrics.n - metrics.graded, "trial")
        eprint(
            f"error: with {ungraded} not graded, the mean is between {low:g} and {high:g}, on both sides of {least:g}"
        )
        return 1
    eprint(f"The mean reward is {'at most ' * (low < high)}{high:g}, below --min-reward {least:g}")
    return GATE_FAILED
