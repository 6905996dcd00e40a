"""Evaluations, and their exports."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Literal
from uuid import UUID

from fastapi import Query
from fastapi.responses import StreamingResponse

from trialyard.api.context import Ctx, Cursor, Limit, guarded_router, require_scope
from trialyard.api.files import attachment
from trialyard.api.streams import streamed
from trialyard.domain.errors import Finding, InvalidError
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.jobs.request import BENCHMARK_NAME
from trialyard.domain.resources import Page, Scope
from trialyard.domain.values import Text
from trialyard.formats.exports.job_folder import FolderPaths
from trialyard.formats.exports.tables import csv_heading, csv_rows, json_lines
from trialyard.harvest.exporter import export_job_folder, export_table

_MEDIA_TYPES = {"harbor": "application/x-tar", "jsonl": "application/jsonl", "csv": "text/csv"}

router = guarded_router("evaluations")

_Benchmark = Annotated[str | None, Query(pattern=BENCHMARK_NAME)]
_Format = Annotated[Literal["harbor", "jsonl", "csv"], Query(alias="format")]
_Folder = Annotated[Text | None, Query(max_length=4096, description="For `harbor`: the path it will be unpacked to.")]
_Tasks = Annotated[Text | None, Query(max_length=4096, description="For `harbor`: where the tasks are.")]


@router.get("/evaluations")
async def list_evaluations(
    context: Ctx, benchmark: _Benchmark = None, limit: Limit = 100, cursor: Cursor = None
) -> Page[Evaluation]:
    """List evaluations, newest first."""
    return await context.store.evaluations.page(cursor, limit, benchmark)


@router.get("/evaluations/{evaluation_id}")
async def get_evaluation(evaluation_id: UUID, context: Ctx) -> Evaluation:
    """Get an evaluation. While it is `running`, its metrics cover the samples recorded so far."""
    return await context.store.evaluations.get(evaluation_id)


@router.delete("/evaluations/{evaluation_id}", status_code=204, dependencies=[require_scope(Scope.ADMIN)])
async def delete_evaluation(evaluation_id: UUID, context: Ctx) -> None:
    """Delete an evaluation that has no job."""
    await context.store.removal.delete_evaluation(evaluation_id)


@router.get(
    "/evaluations/{evaluation_id}/export",
    response_class=StreamingResponse,
    responses={200: {"content": {media_type: {} for media_type in _MEDIA_TYPES.values()}}},
)
async def export_evaluation(
    evaluation_id: UUID, context: Ctx, form: _Format = "harbor", folder: _Folder = None, tasks: _Tasks = None
) -> StreamingResponse:
    """Download an evaluation: as a tar of a job folder that `harbor view` opens, or with a row for each sample."""
    store = context.store
    evaluation = await store.evaluations.get(evaluation_id)
    name = re.sub(r"[^\w.-]+", "-", evaluation.name or "")[:60].strip(".-") or str(evaluation.id)
    if form == "harbor":
        paths = FolderPaths(
            PurePosixPath(folder or f"jobs/{name}"), PurePosixPath(tasks or evaluation.pin.benchmark.name)
        )
        if paths.folder.name in ("", ".."):
            raise InvalidError("The request is not valid", [Finding(field="folder", message="must end in a name")])
        chunks = export_job_folder(store, evaluation, paths, context.parsing)
    elif form == "csv":
        chunks = export_table(store, evaluation, csv_heading(evaluation), csv_rows)
    else:
        chunks = export_table(store, evaluation, b"", json_lines)
    headers = attachment(f"{name}.{'tar' if form == 'harbor' else form}")
    return await streamed(chunks, _MEDIA_TYPES[form], headers)
