"""The JSON files of a job folder."""

import json
from contextlib import suppress

from trialyard.domain.errors import Finding
from trialyard.domain.text import UndecodableError, decode, decode_chunks
from trialyard.formats.archives.tree import File
from trialyard.formats.transcripts.json_stream import JsonStream
from trialyard.formats.transcripts.loose_json import Object, pieces_of

# A result can hold every token id of its rollout.
MAX_DOCUMENT_BYTES = 64 * 1024 * 1024
_TOKEN_IDS = "rollout_details"
_MAX_WEIGHT = 5 * MAX_DOCUMENT_BYTES // 2
_MAX_EXPLAINED_BYTES = 1024 * 1024


def read_object(file: File, path: str) -> Object | Finding:
    """Or why it cannot be read."""
    if file.size > MAX_DOCUMENT_BYTES:
        return Finding(file=path, message=f"is past the limit of {MAX_DOCUMENT_BYTES:,} bytes")
    stream = JsonStream(decode_chunks(pieces_of(file)), ignored=_TOKEN_IDS)
    with suppress(UnicodeError):
        document = stream.read(_MAX_WEIGHT)
        if stream.lost_members:
            return Finding(file=path, message="holds too many values")
        if isinstance(document, dict) and not stream.broken and not stream.peek():
            return document
    fault = _fault(file.head(file.size), path) if file.size <= _MAX_EXPLAINED_BYTES else None
    return fault or Finding(file=path, message="is not a JSON object")


def _fault(data: bytes, path: str) -> Finding | None:
    try:
        if not (text := decode(data)).strip():
            return Finding(file=path, message="is empty")
        json.loads(text)
    except UndecodableError as error:
        return Finding(file=path, line=error.line, message="is not valid UTF-8")
    except json.JSONDecodeError as error:
        return Finding(file=path, line=error.lineno, message=f"is not valid JSON: {error.msg}")
    except (ValueError, RecursionError):
        pass
    return None
