"""Reads how long a server asks a client to wait before it retries."""

from contextlib import suppress
from email.utils import parsedate_to_datetime

from trialyard.domain.values import now


def retry_after(header: str, at_most: float) -> float | None:
    """Return the seconds in a Retry-After header, which has a number or a date. Anything else gives None."""
    with suppress(ValueError, TypeError, OverflowError):
        seconds = int(header) if header.isdecimal() else (parsedate_to_datetime(header) - now()).total_seconds()
        return min(max(seconds, 0), at_most)
    return None
