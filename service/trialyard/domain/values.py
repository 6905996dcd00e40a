"""The base class of domain values, and small helpers for their text."""

import re
from datetime import UTC, datetime
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


class Value(BaseModel):
    """An immutable model. Unknown fields are ignored, so that what a newer release wrote still loads."""

    model_config = ConfigDict(frozen=True)


def now() -> datetime:
    return datetime.now(UTC)


def storable(text: str) -> str:
    """Replace the characters that Postgres text and UTF-8 cannot hold."""
    return _UNSTORABLE.sub("\ufffd", text)


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _require_storable(text: str) -> str:
    if _UNSTORABLE.search(text):
        raise ValueError("must not hold a NUL character or a lone surrogate")
    return text


Text = Annotated[str, AfterValidator(_require_storable)]
