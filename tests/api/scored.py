"""Evaluations with chosen rewards, filed straight into a daemon's database."""

import asyncio
from uuid import uuid4

from tests.support.tasks import task
from trialyard.domain.evaluations.evaluation import EvaluationState, Origin, Sample, SampleInfo
from trialyard.domain.jobs.pins import EvaluationPin
from trialyard.store.evaluations.ingest import NewEvaluation, add_samples, finalize, open_evaluation
from trialyard.store.postgres.database import LONG, Database

OUTAGE = {"state": "ungraded", "fault": {"kind": "infrastructure", "step": "start", "message": "down"}}
CANCELLED = {"state": "cancelled"}


def push(api, tasks, name=None):
    """`tasks` is a number of them, or their files by name."""
    tasks = {named(number): task() for number in range(tasks)} if isinstance(tasks, int) else tasks
    return api.get(f"benchmarks/{api.push(tasks, name)}/versions/latest")


def named(number):
    return f"t{number:03}"


def each_once(rewards):
    return {named(number): [reward] for number, reward in enumerate(rewards)}


def _sample(position, name, rollout, given):
    """From a reward, None for an outage, or a sample's `info` with its `rewards`."""
    given = OUTAGE if given is None else given if isinstance(given, dict) else {"rewards": {"reward": given}}
    rewards = given.get("rewards")
    info = SampleInfo(**{"state": "graded"} | given)
    reward = rewards and rewards["reward"]
    return Sample(position=position, task=name, rollout=rollout, reward=reward, rewards=rewards, info=info)


def file(api, rollouts_by_task, version=None, *, state="completed", agent="codex", **pin):
    benchmark = {"name": "elsewhere"}
    if version:
        benchmark = {"name": version["benchmark"], "version_id": version["id"], "digest": version["digest"]}
    selection = {"count": len(rollouts_by_task), "digest": "any"}
    pin = EvaluationPin(benchmark=benchmark, tasks=selection, rollouts=1, agent={"name": agent, "version": "1"}, **pin)
    flat = [(name, *each) for name, rollouts in rollouts_by_task.items() for each in enumerate(rollouts)]
    samples = [_sample(position, *each) for position, each in enumerate(flat)]
    return str(asyncio.run(_file(api.site.database_url, pin, samples, EvaluationState(state))))


async def _file(url, pin, samples, state):
    database = Database(url)
    try:
        async with database.transaction(LONG) as session:
            evaluation_id = await open_evaluation(session, NewEvaluation(uuid4(), Origin.IMPORT, pin))
            await add_samples(session, evaluation_id, samples)
            if state is not EvaluationState.RUNNING:
                await finalize(session, evaluation_id, state)
        return evaluation_id
    finally:
        await database.aclose()
