"""Pulls or builds each image once, however many trials wait for it."""

import re
from collections.abc import Awaitable, Callable
from itertools import count
from typing import Any, Generic, TypeVar
from uuid import UUID
from weakref import WeakValueDictionary

import anyio

from trialyard.domain.attempts.policy import backoff
from trialyard.domain.attempts.record import Image
from trialyard.domain.faults import InfrastructureError, TaskError
from trialyard.sandbox.protocol import Begin, ImageSpec, Sink

RATE_LIMITED = re.compile(r"too ?many ?requests|\b429\b", re.IGNORECASE)

_REMEMBERED = 1000
_LONGEST_DELAY = 30

K = TypeVar("K")
V = TypeVar("V")


class BoundedCache(Generic[K, V]):
    """Forgets the oldest past a count."""

    def __init__(self) -> None:
        self._values: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        return self._values.get(key)

    def put(self, key: K, value: V) -> None:
        self._values[key] = value
        if len(self._values) > _REMEMBERED:
            del self._values[next(iter(self._values))]


class Fetcher:
    def __init__(self, retry_delay: float) -> None:
        self._retry_delay = retry_delay
        self._turns: WeakValueDictionary[str, anyio.Lock] = WeakValueDictionary()
        self._failures: BoundedCache[tuple[UUID, str], str] = BoundedCache()

    async def get(
        self,
        spec: ImageSpec,
        name: str,
        find: Callable[[], Awaitable[Image | None]],
        fetch: Callable[[], Awaitable[None]],
        output: Sink,
        begin: Begin,
    ) -> Image:
        """For an image that `find` has not found."""
        begin()
        turn = self._turns.setdefault(name, anyio.Lock())
        async with turn:
            if failure := self._failures.get((spec.scope, name)):
                raise TaskError(failure)
            if image := await find():
                return image
            begin()
            try:
                await self._patiently(fetch, spec.patience, output, begin)
            except TaskError as error:
                self._failures.put((spec.scope, name), str(error))
                raise
        if image := await find():
            return image
        # A stream that was cut looks like one that ended well.
        raise InfrastructureError(f"the engine does not have {name} after fetching it")

    async def _patiently(
        self, fetch: Callable[[], Awaitable[None]], patience: float, output: Sink, begin: Begin
    ) -> None:
        """Waits out a rate limit here, where one caller does it for all and no attempt is used up."""
        give_up_at = anyio.current_time() + patience
        for refusals in count(1):
            try:
                await fetch()
            except InfrastructureError as error:
                delay = min(backoff(refusals, self._retry_delay), _LONGEST_DELAY)
                if not RATE_LIMITED.search(str(error)) or anyio.current_time() + delay > give_up_at:
                    raise
            else:
                return
            await output(f"The registry is limiting requests; trying again in {delay:.1f} s\n".encode())
            await anyio.sleep(delay)
            begin()


def describe_image(image_id: str, name: str, architecture: str, digests: list[str], config: dict[str, Any]) -> Image:
    return Image(
        id=image_id,
        name=name,
        architecture=architecture,
        repo_digests=digests,
        user=config.get("User") or "",
        workdir=config.get("WorkingDir") or "",
        has_entrypoint=bool(config.get("Entrypoint")),
        has_healthcheck=((config.get("Healthcheck") or {}).get("Test") or ["NONE"])[0] != "NONE",
    )
