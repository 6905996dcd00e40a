"""The Retry-After header."""

from contextlib import suppress
from email.utils import parsedate_to_datetime

from trialyard.domain.values import now


def retry_after(header: str, at_most: float) -> float | None:
    """From seconds or a date. Anything else counts as none."""
    with suppress(ValueError, TypeError, OverflowError):
        seconds = int(header) if header.isdecimal() else (parsedate_to_datetime(header) - now()).total_seconds()
        return min(max(seconds, 0), at_most)
    return None
