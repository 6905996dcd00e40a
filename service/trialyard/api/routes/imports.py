"""Imports of job folders."""

from functools import partial
from typing import Annotated

from fastapi import Query, Request, Response

from trialyard.api.context import ARCHIVE_BODY, Ctx, Traceparent, guarded_router, require_scope
from trialyard.api.uploads import read_upload, receive, spool
from trialyard.domain.attempts.rewards import RewardKey
from trialyard.domain.evaluations.evaluation import Evaluation
from trialyard.domain.jobs.request import BENCHMARK_NAME
from trialyard.domain.resources import Page, Scope
from trialyard.domain.tasks.versions import REF
from trialyard.domain.values import Text
from trialyard.formats.archives.reader import ArchiveLimits
from trialyard.formats.imports.upload import ExtractedJob, extract
from trialyard.settings import MIB

router = guarded_router("evaluations")

_MAX_FILES = 2_000_000
_Benchmark = Annotated[
    str,
    Query(
        pattern=f"{BENCHMARK_NAME[:-1]}(@{REF[1:-1]})?$",
        description="`name@ref` pins it. A bare `name` is pinned only if the tasks' checksums show the version.",
    ),
]
_Label = Annotated[Text | None, Query(min_length=1, max_length=200, description="Default: the job's name.")]


@router.post(
    "/imports",
    status_code=201,
    dependencies=[require_scope(Scope.SUBMIT)],
    responses={200: {"model": Page[Evaluation], "description": "This had been imported before"}},
    openapi_extra=ARCHIVE_BODY,
)
async def import_job_folder(
    benchmark: _Benchmark,
    request: Request,
    response: Response,
    context: Ctx,
    traceparent: Traceparent,
    name: _Label = None,
    ignore_checksums: Annotated[bool, Query(description="Pin it even if the tasks' checksums differ.")] = False,
    reward_key: Annotated[RewardKey | None, Query(description="The key of the rewards that is the score.")] = None,
) -> Page[Evaluation]:
    """Upload a tar, tar.gz or zip of a Harbor or Pier job folder. Each agent and model in it is one evaluation."""
    from trialyard.harvest.importer import ImportRequest, import_job

    store, (benchmark, _, ref) = context.store, benchmark.partition("@")
    version = await store.versions.resolve(benchmark, ref) if ref else None
    wanted = ImportRequest(benchmark, version, ignore_checksums, reward_key, name, traceparent)
    settings = context.settings
    with spool(settings) as upload, spool(settings) as files, spool(settings) as listing:
        await receive(request, upload)
        extracted, limits = ExtractedJob(files, listing), ArchiveLimits(settings.max_import_mb * MIB, _MAX_FILES)
        await read_upload(request, context, upload, partial(extract, upload, limits, extracted))
        async with context.importing:
            imported = await import_job(extracted, wanted, store, settings)
    response.status_code = 201 if any(created for _, created in imported) else 200
    return Page(items=[await store.evaluations.get(evaluation_id) for evaluation_id, _ in imported], next=None)
