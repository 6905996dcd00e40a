"""A whole run at a glance."""

from typing import Annotated
from uuid import UUID

from fastapi import Query

from trialyard.api.context import Ctx, Cursor, Limit, guarded_router
from trialyard.domain.evaluations.overviews import Failure, Grid, Shown
from trialyard.domain.jobs.request import MAX_TRIALS
from trialyard.domain.resources import Page
from trialyard.domain.values import Text
from trialyard.store.evaluations.overviews import Window

router = guarded_router("evaluations")


@router.get("/evaluations/{evaluation_id}/grid")
async def get_grid(
    evaluation_id: UUID,
    context: Ctx,
    show: Annotated[Shown, Query(description="Only the tasks that have such a trial.")] = Shown.ALL,
    search: Annotated[Text, Query(max_length=1024, description="Part of a task's name.")] = "",
    first_rollout: Annotated[int, Query(ge=0, le=MAX_TRIALS)] = 0,
    rollouts: Annotated[int, Query(ge=1, le=100, description="Cells in a row, at most.")] = 20,
    limit: Limit = 100,
    cursor: Cursor = None,
) -> Grid:
    """A row for each task and a cell for each rollout. A job's has its queued and running trials too."""
    window = Window(show, search, cursor or 0, limit, range(first_rollout, first_rollout + rollouts))
    return await context.store.overviews.grid(evaluation_id, window)


@router.get("/evaluations/{evaluation_id}/failures")
async def list_failures(evaluation_id: UUID, context: Ctx, limit: Limit = 100, cursor: Cursor = None) -> Page[Failure]:
    """The samples that are not correct, by cause: the ungraded first, and then the commonest."""
    return await context.store.overviews.failures(evaluation_id, cursor or 0, limit)
