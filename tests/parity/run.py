"""Runs tasks under Harbor and Trialyard, and fails unless they differ just as docs/reference/harbor.md says."""

import argparse
import shutil
import sys
import tempfile
import time
from fnmatch import fnmatchcase
from pathlib import Path

from rich.console import Console
from rich.table import Column, Table

from tests.parity.agents import AGENTS
from tests.parity.comparison import compare
from tests.parity.harnesses import Harnesses
from tests.parity.images import task_image
from tests.parity.listed import Listed
from tests.parity.workload import all_tasks
from tests.support.daemon import PROJECT
from tests.support.engine import Engine, find_test_engine
from tests.support.models import scripted_models


def _parser():
    parser = argparse.ArgumentParser(prog="make parity ARGS=", description=__doc__)
    parser.add_argument("--cases", nargs="+", default=["*"], metavar="GLOB", help="names of cases or of their groups")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=["oracle", "claude-code", "terminus-2"])
    parser.add_argument("--concurrency", type=int, default=4, metavar="N", help="trials at once")
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="DIR",
        help="keep the job folders here; a later run takes Harbor's trials of unchanged tasks from it",
    )
    return parser


def _check(harnesses, agent, tasks, listed, folder):
    """Prints how the harnesses differ with one agent, and returns the number of problems."""
    image, sides = task_image(harnesses.engine, agent), []
    files = {name: task.files_for(agent, image) for name, task in tasks.items()}
    for harness, run in (("Harbor", harnesses.harbor), ("Trialyard", harnesses.trialyard)):
        print(f"{agent.name} under {harness}: {len(tasks)} tasks", end="", file=sys.stderr, flush=True)
        began = time.monotonic()
        sides.append(run(agent, files, folder))
        print(f" in {time.monotonic() - began:.0f} s", file=sys.stderr)
    findings = list(compare(agent, tasks, *sides, listed))
    table = Table(*(Column(title, overflow="fold") for title in (agent.name, "Harbor", "Trialyard", "")), box=None)
    for *cells, problem in findings:
        table.add_row(*map(str, cells), f"FAILED: {problem}" if problem else "listed")
    if findings:
        Console(width=150, markup=False).print(table)
    return sum(finding.problem is not None for finding in findings)


def main():
    options, known = (parser := _parser()).parse_args(), all_tasks()
    listed = Listed.read((PROJECT / "docs/reference/harbor.md").read_text())
    if unknown := {entry.name for entry in listed.cases} - known.keys():
        sys.exit(f"docs/reference/harbor.md lists cases that are not run: {', '.join(sorted(unknown))}")
    chosen = {}
    for glob in options.cases:
        if not (found := {name: task for name, task in known.items() if fnmatchcase(name, glob) or task.group == glob}):
            parser.error(f"no case or group is named {glob}")
        chosen |= found
    agents = [AGENTS[name] for name in options.agents]
    plan = {agent: {name: task for name, task in chosen.items() if task.suits(agent)} for agent in agents}
    if not any(plan.values()):
        parser.error("the oracle cannot run a case that has no solution")

    folder = (options.keep or Path(tempfile.mkdtemp(prefix="trialyard-parity-"))).resolve()
    with scripted_models(Engine.prepare(find_test_engine())) as models:
        harnesses = Harnesses(models, options.concurrency)
        problems = sum(
            _check(harnesses, agent, tasks, listed, folder / agent.name) for agent, tasks in plan.items() if tasks
        )
    if problems:
        sys.exit(f"{problems} problems. The job folders are in {folder}")
    if not options.keep:
        shutil.rmtree(folder)
    print(f"{sum(map(len, plan.values()))} pairs of trials differ only as docs/reference/harbor.md says.")


if __name__ == "__main__":
    main()
