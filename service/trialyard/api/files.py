"""Responses that carry files which an agent or a task wrote."""

from collections.abc import AsyncIterator, Sequence
from typing import Any
from urllib.parse import quote

from fastapi.responses import StreamingResponse

from trialyard.api.streams import streamed
from trialyard.domain.attempts.record import TRANSCRIPT_FILE, StoredFile
from trialyard.domain.attempts.stages import StageResult, stage_folder
from trialyard.domain.resources import Page, TrialFile

TEXT = "text/plain; charset=utf-8"
# A browser must never run it.
NO_SCRIPTS = {"Content-Security-Policy": "sandbox; default-src 'none'"}
BYTES: dict[int | str, dict[str, Any]] = {200: {"content": {"text/plain": {}, "application/octet-stream": {}}}}
JSON: dict[int | str, dict[str, Any]] = {200: {"content": {"application/json": {}}}}
_TEXT_SUFFIXES = (".txt", ".log", ".md", ".json", ".jsonl", ".csv")


def file_page(files: Sequence[StoredFile], cursor: int | None, limit: int) -> Page[TrialFile]:
    end = (cursor or 0) + limit
    items = [TrialFile(**dict(file)) for file in files[cursor:end]]
    return Page(items=items, next=str(end) if end < len(files) else None)


async def file_response(file: StoredFile, chunks: AsyncIterator[bytes]) -> StreamingResponse:
    media_type = TEXT if file.path.endswith(_TEXT_SUFFIXES) else "application/octet-stream"
    headers = attachment(file.path.rpartition("/")[2]) | {"Content-Length": str(file.size)}
    headers |= {"X-Trialyard-Cut": "true"} if file.cut else {}
    return await streamed(chunks, media_type, headers)


def attachment(name: str) -> dict[str, str]:
    return NO_SCRIPTS | {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}"}


def transcript_path(stage: str | None, stages: Sequence[StageResult]) -> str:
    name = stage or (stages[-1].name if stages else None)
    return stage_folder(name) + TRANSCRIPT_FILE
