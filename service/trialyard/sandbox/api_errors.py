"""The errors that a Docker engine or a Kubernetes API server answers with."""

from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp

from trialyard.domain.faults import InfrastructureError

CONNECTION_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ConnectionError)


class BackendCallError(InfrastructureError):
    """A failed call. `status` is the HTTP status, 0 for an error inside a stream, and None if nothing answered."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


@contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    """Suppress a BackendCallError that has one of these statuses."""
    try:
        yield
    except BackendCallError as error:
        if error.status not in statuses:
            raise
