"""A lock between the workers of a cluster, held as a Lease."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import datetime, timedelta

import anyio

from trialyard.domain.faults import unwrapped
from trialyard.domain.values import now
from trialyard.sandbox.api_errors import ignoring
from trialyard.sandbox.kubernetes.client import ClusterClient, ClusterError, Object

_KIND = "leases"
_RENEWALS = 4
_RELEASE_SECONDS = 5
_ABANDONED_AFTER = timedelta(hours=24)


class LeaseLocks:
    def __init__(self, client: ClusterClient, labels: Mapping[str, str], seconds: float) -> None:
        self._client = client
        self._labels = dict(labels)
        self._seconds = seconds

    @asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[None]:
        """It only saves work, so a holder that cannot renew it goes on."""
        held = await self._take(name)
        try:
            with unwrapped():
                async with anyio.create_task_group() as renewing:
                    renewing.start_soon(self._renew, name)
                    yield
                    renewing.cancel_scope.cancel()
        finally:
            with anyio.move_on_after(_RELEASE_SECONDS, shield=True), suppress(ClusterError):
                await self._client.delete(_KIND, name, preconditions={"uid": held["metadata"]["uid"]})

    async def _take(self, name: str) -> Object:
        """One that has not changed for its whole term is dead, whatever its holder's clock said."""
        manifest = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
        version, dead_at = None, 0.0
        while True:
            with ignoring(409):
                return await self._client.create(_KIND, manifest | {"metadata": {"name": name, "labels": self._labels}})
            while found := await self._client.get(_KIND, name):
                if found["metadata"]["resourceVersion"] != version:
                    version, dead_at = found["metadata"]["resourceVersion"], anyio.current_time() + self._seconds
                elif anyio.current_time() > dead_at:
                    with ignoring(409):
                        await self._client.delete(_KIND, name, preconditions={"resourceVersion": version})
                await anyio.sleep(min(self._seconds / _RENEWALS, 1))

    async def _renew(self, name: str) -> None:
        while True:
            await anyio.sleep(self._seconds / _RENEWALS)
            with suppress(ClusterError):
                await self._client.patch(_KIND, name, {"spec": {"renewTime": f"{now():%Y-%m-%dT%H:%M:%S.%fZ}"}})

    async def remove_abandoned(self) -> None:
        selector = ",".join(f"{key}={value}" for key, value in self._labels.items())
        for found in await self._client.metadata(_KIND, selector):
            if now() - datetime.fromisoformat(found["creationTimestamp"]) > _ABANDONED_AFTER:
                await self._client.delete(_KIND, found["name"])
