"""Breakdowns, comparisons and leaderboards."""

from typing import Annotated
from uuid import UUID

from fastapi import Path, Query

from trialyard.api.context import MAX_PAGE, Ctx, Cursor, Limit, guarded_router
from trialyard.domain.attempts.policy import Policy
from trialyard.domain.attempts.rewards import RewardKey
from trialyard.domain.evaluations.breakdowns import Group, TaskScore
from trialyard.domain.evaluations.comparison import Comparison
from trialyard.domain.evaluations.leaderboard import Leaderboard, RankingRules
from trialyard.domain.jobs.request import BENCHMARK_NAME
from trialyard.domain.resources import Page
from trialyard.domain.tasks.versions import REF
from trialyard.domain.values import Text

router = guarded_router("evaluations")


@router.get("/evaluations/{evaluation_id}/tasks")
async def list_task_scores(
    evaluation_id: UUID, context: Ctx, limit: Limit = 100, cursor: Cursor = None
) -> Page[TaskScore]:
    """By name."""
    return await context.store.rankings.tasks(evaluation_id, cursor, limit)


@router.get("/evaluations/{evaluation_id}/breakdown")
async def break_down(
    evaluation_id: UUID,
    context: Ctx,
    by: Annotated[Text | None, Query(max_length=1000, description="A key of the tasks' `[metadata]`.")] = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Page[Group]:
    """A group for each value of the key. Without `by`, the groups of each key that is useful to group by."""
    return await context.store.rankings.groups(evaluation_id, by, cursor or 0, limit)


@router.get("/evaluations/{a}/compare/{b}")
async def compare_evaluations(
    a: UUID,
    b: UUID,
    context: Ctx,
    limit: Annotated[int, Query(ge=1, le=MAX_PAGE, description="Of each list of tasks.")] = 100,
) -> Comparison:
    """B minus A, paired by task."""
    store = context.store
    return await store.rankings.compare(await store.evaluations.get(a), await store.evaluations.get(b), limit)


@router.get("/benchmarks/{name}/versions/{ref}/leaderboard")
async def get_leaderboard(
    name: Annotated[str, Path(pattern=BENCHMARK_NAME)],
    ref: Annotated[str, Path(pattern=REF)],
    context: Ctx,
    policy: Policy = Policy.STANDARD,
    min_coverage: Annotated[float, Query(ge=0, le=1, description="The share of trials that must be graded.")] = 1,
    reward_key: Annotated[RewardKey | None, Query(description="Rank the runs that were scored by this key.")] = None,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Leaderboard:
    """Ranks the version's complete, comparable evaluations, and says why each other one is not."""
    rules = RankingRules(await context.store.versions.resolve(name, ref), policy, min_coverage, reward_key)
    return await context.store.rankings.leaderboard(rules, cursor or 0, limit)
