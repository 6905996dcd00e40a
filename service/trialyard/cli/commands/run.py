"""The flags of `trialyard run`."""

import math
from pathlib import Path
from typing import Annotated, Literal

from typer import BadParameter, Option

from trialyard.cli.commands.flags import (
    SOURCE_HELP,
    Concurrency,
    Env,
    Pairs,
    Paths,
    Quiet,
    RegistryPath,
    RegistryUrl,
    RewardKey,
    Secrets,
    SkipInvalid,
    TimeoutMultiplier,
    choose_source,
)

_Multiplier = Annotated[float | None, Option(help="In place of --timeout-multiplier, for this budget.")]


def run(
    path: Annotated[str | None, Option("--path", "-p", metavar="SOURCE", help=SOURCE_HELP)] = None,
    dataset: Annotated[
        str | None, Option("--dataset", "-d", metavar="NAME[@REF]", help="A pushed version, or a registry's entry.")
    ] = None,
    registry_path: RegistryPath = None,
    registry_url: RegistryUrl = None,
    agent: Annotated[str | None, Option("--agent", "-a", help="See `agents list`.  [default: mini-swe-agent]")] = None,
    model: Annotated[str | None, Option("--model", "-m", help="PROVIDER/MODEL.")] = None,
    rollouts: Annotated[int, Option("--n-attempts", "--rollouts", "-k", min=1, help="Trials of each task.")] = 1,
    concurrency: Concurrency = None,
    limit: Annotated[int | None, Option("--n-tasks", "-l", min=1, help="Run only the first N tasks.")] = None,
    output: Annotated[Path | None, Option("--jobs-dir", "-o", help="Write DIR/NAME/ in Harbor's layout.")] = None,
    job_name: Annotated[str | None, Option(help="NAME.  [default: the local time]")] = None,
    policy: Annotated[Literal["standard", "strict"], Option(help="The scoring rules.")] = "standard",
    reward_key: RewardKey = None,
    include: Annotated[Pairs, Option("--include-task-name", "-i", metavar="GLOB", help="Repeatable.")] = None,
    exclude: Annotated[Pairs, Option("--exclude-task-name", "-x", metavar="GLOB", help="Repeatable.")] = None,
    timeout_multiplier: TimeoutMultiplier = 1.0,
    agent_timeout_multiplier: _Multiplier = None,
    verifier_timeout_multiplier: _Multiplier = None,
    environment_build_timeout_multiplier: _Multiplier = None,
    override_cpus: Annotated[float | None, Option(help="In place of each task's own.")] = None,
    override_memory_mb: Annotated[int | None, Option(help="Likewise.")] = None,
    override_storage_mb: Annotated[int | None, Option(help="Likewise.")] = None,
    override_gpus: Annotated[int | None, Option(help="Likewise.")] = None,
    agent_options: Annotated[Pairs, Option("--agent-kwarg", "--ak", metavar="K=V", help="An agent option.")] = None,
    env: Env = None,
    secrets: Secrets = None,
    secret_refs: Annotated[Pairs, Option("--secret-ref", metavar="VAR=NAME", help="Pass a stored secret.")] = None,
    agent_command: Annotated[str | None, Option(metavar="BASH", help="Run this as the agent.")] = None,
    base_url: Annotated[str | None, Option(metavar="URL", help="Another server with the provider's API.")] = None,
    max_trial_cost: Annotated[float | None, Option(metavar="USD", help="End an agent that has spent this.")] = None,
    max_cost: Annotated[float | None, Option(metavar="USD", help="End the job when it has spent this.")] = None,
    prices: Annotated[
        Pairs, Option("--price", metavar="KIND=USD", help="For a million input or output tokens.")
    ] = None,
    mcp_config: Annotated[Paths, Option(exists=True, dir_okay=False, help="A file of MCP servers.")] = None,
    skills: Annotated[Paths, Option("--skill", exists=True, help="A skill, or a folder of skills.")] = None,
    allowed_hosts: Annotated[Pairs, Option("--allow-host", metavar="HOST", help="The agent may reach it.")] = None,
    rebuild: Annotated[Pairs, Option(metavar="BASH", help="Run this before grading.")] = None,
    keep_workdir: Annotated[bool, Option("--keep-workdir", help="Keep the agent's working directory.")] = False,
    environment: Annotated[
        Literal["docker", "kubernetes"] | None, Option("--env", "-e", help="Where sandboxes run, with no daemon.")
    ] = None,
    min_reward: Annotated[float | None, Option(metavar="X", help="Exit 3 if the mean reward is below X.")] = None,
    skip_invalid: SkipInvalid = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Push and check, but start nothing.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Accepted for Harbor's sake; nothing is ever asked.")] = False,
    quiet: Quiet = False,
) -> None:
    """Push tasks, run them, and print the scores. Without --min-reward, any job that completes exits 0."""
    from trialyard.cli import process
    from trialyard.cli.run import RunCommand, parse_options, parse_pairs, read_secrets

    if min_reward is not None and not math.isfinite(min_reward):
        raise BadParameter("must be a finite number", param_hint="--min-reward")
    request = {
        "agent": agent,
        "agent_command": agent_command,
        "model": model,
        "base_url": base_url,
        "model_prices": parse_options(prices or [], "--price") or None,
        "max_trial_cost_usd": max_trial_cost,
        "max_cost_usd": max_cost,
        "rollouts": rollouts,
        "tasks": include or None,
        "exclude_tasks": exclude or [],
        "limit": limit,
        "concurrency": concurrency,
        "policy": policy,
        "reward_key": reward_key,
        "timeout_multiplier": timeout_multiplier,
        "agent_timeout_multiplier": agent_timeout_multiplier,
        "verifier_timeout_multiplier": verifier_timeout_multiplier,
        "build_timeout_multiplier": environment_build_timeout_multiplier,
        "cpus": override_cpus,
        "memory_mb": override_memory_mb,
        "storage_mb": override_storage_mb,
        "gpus": override_gpus,
        "agent_options": parse_options(agent_options or [], "--ak"),
        "env": parse_pairs(env or [], "--ae"),
        "secrets": read_secrets(secrets or []),
        "secret_refs": parse_pairs(secret_refs or [], "--secret-ref"),
        "allowed_hosts": allowed_hosts or [],
        "rebuild": rebuild or None,
        "keep_workdir": keep_workdir,
        "dry_run": dry_run,
    }
    source = choose_source(path, dataset, registry_path, registry_url, may_be_pushed=True)
    command = RunCommand(
        source, request, mcp_config or [], skills or [], output, job_name, skip_invalid, quiet, min_reward
    )
    process.run(command, slots=concurrency, backend=environment)
