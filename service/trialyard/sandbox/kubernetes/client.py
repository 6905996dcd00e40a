"""A client of the API server, with a time limit on every call and one kind of error, and locks built on it."""

import json
import os
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import aiohttp
import anyio
from kubernetes_asyncio import config
from kubernetes_asyncio.client import ApiClient, Configuration
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_chain, wait_fixed

from trialyard.domain.errors import SetupError
from trialyard.domain.faults import unwrapped
from trialyard.domain.values import now
from trialyard.sandbox.api_errors import CONNECTION_ERRORS, BackendCallError, ignoring
from trialyard.sandbox.protocol import UnreachableError
from trialyard.settings import Settings

Object = dict[str, Any]
_Pairs = Sequence[tuple[str, str]]


_GROUPS = {
    "pods": "api/v1",
    "resourcequotas": "api/v1",
    "networkpolicies": "apis/networking.k8s.io/v1",
    "leases": "apis/coordination.k8s.io/v1",
}
_METADATA_ONLY = "application/json;as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
# The API server ends a call after a minute. A longer wait is for a connection that has died.
_LONGEST_CALL = 70
_CLOSING_BUDGET = 5
_TOKEN_SECONDS = 60
_HEARTBEAT_SECONDS = 30
_NO_ANSWER = (429, 502, 503, 504)
_RETRY_DELAYS = (0.25, 0.75, 2, 4, 8)
_REVIEWS = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
# The Helm chart's Role grants these.
_NEEDED = (
    ("", "pods", "create get list patch delete"),
    ("", "pods/exec", "create get"),
    ("", "pods/log", "get"),
    ("", "resourcequotas", "list"),
    ("networking.k8s.io", "networkpolicies", "create list patch delete"),
    ("coordination.k8s.io", "leases", "create get list patch delete"),
)
_LEASES = "leases"
_RENEWALS = 4
_RELEASE_SECONDS = 5
_ABANDONED_AFTER = timedelta(hours=24)


class ClusterError(BackendCallError):
    """A call to the API server failed."""


class ClusterTimeoutError(ClusterError, UnreachableError):
    """The API server did not answer, or is too busy."""


@asynccontextmanager
async def connect(settings: Settings) -> AsyncIterator["ClusterClient"]:
    api = ApiClient(await _configuration(settings.kubernetes_context))
    try:
        yield ClusterClient(api, settings)
    finally:
        with anyio.move_on_after(_CLOSING_BUDGET, shield=True):
            await api.close()


async def _configuration(context: str | None) -> Configuration:
    found, named = Configuration(), os.environ.get("KUBECONFIG")
    # No limit: every running step holds a connection, and a kill must never wait for one.
    found.connection_pool_maxsize = 0
    try:
        if not named and os.environ.get("KUBERNETES_SERVICE_HOST"):
            config.load_incluster_config(found)
            return found
        loader = await config.load_kube_config(named or str(Path.home() / ".kube/config"), context, found, False)
    except Exception as error:
        raise SetupError(f"Cannot find the Kubernetes cluster: {error}. Set KUBECONFIG.") from None
    fresh_until = anyio.current_time() + _TOKEN_SECONDS

    async def refresh(_: Configuration) -> None:
        nonlocal fresh_until
        if anyio.current_time() > fresh_until:
            fresh_until = anyio.current_time() + _TOKEN_SECONDS
            try:
                await loader.load_and_set(found)
            except config.ConfigException as error:
                raise ClusterTimeoutError(f"cannot renew the credentials for the cluster: {error}") from None

    found.refresh_api_key_hook = refresh
    return found


class ClusterClient:
    """A connection to one namespace. Each call takes `what`, a phrase for errors such as `read a log`."""

    def __init__(self, api: ApiClient, settings: Settings) -> None:
        self._api = api
        self.url = str(api.configuration.host)
        self.namespace = settings.kubernetes_namespace
        self.budget = settings.housekeeping_budget_sec
        self._retry_delay = settings.retry_delay_sec

    def path(self, kind: str, *rest: str) -> str:
        return "/".join(["", _GROUPS[kind], "namespaces", self.namespace, kind, *rest])

    async def get(self, kind: str, name: str) -> Object | None:
        with ignoring(404):
            return await self.retrying(self.json, f"read {kind}/{name}", "GET", self.path(kind, name))
        return None

    async def items(self, kind: str) -> list[Object]:
        found: Object = await self.retrying(self.json, f"list {kind}", "GET", self.path(kind))
        return list(found["items"])

    async def create(self, kind: str, manifest: Object) -> Object:
        what = f"create {kind}/{manifest['metadata']['name']}"
        return await self.retrying(self.json, what, "POST", self.path(kind), body=manifest)

    async def patch(self, kind: str, name: str, changes: Object) -> Object:
        headers = [("Content-Type", "application/merge-patch+json")]
        return await self.json(f"change {kind}/{name}", "PATCH", self.path(kind, name), body=changes, headers=headers)

    async def delete(self, kind: str, name: str, **options: object) -> None:
        with ignoring(404):
            await self.json(f"remove {kind}/{name}", "DELETE", self.path(kind, name), body=options)

    async def metadata(self, kind: str, selector: str) -> list[Object]:
        """List the metadata of matching objects. It comes from the API server's cache, so it may be a moment old."""
        query = [("labelSelector", selector), ("resourceVersion", "0")]
        found = await self.json(
            f"list {kind}", "GET", self.path(kind), query=query, headers=[("Accept", _METADATA_ONLY)]
        )
        return [item["metadata"] for item in found["items"] or ()]

    @property
    def retrying(self) -> AsyncRetrying:
        """Retries a call while the API server is busy or restarting. Only for what is harmless late, and twice."""
        waits = [wait_fixed(delays * self._retry_delay) for delays in _RETRY_DELAYS]
        stop, retry = stop_after_attempt(len(waits) + 1), retry_if_exception_type(ClusterTimeoutError)
        return AsyncRetrying(anyio.sleep, stop, wait_chain(*waits), retry, reraise=True)

    async def json(self, what: str, method: str, path: str, **request: Any) -> Object:
        data = await self.call(what, method, path, **request)
        with self.errors(what):
            return dict(json.loads(data))

    async def call(
        self, what: str, method: str, path: str, *, query: _Pairs = (), body: object = None, headers: _Pairs = ()
    ) -> bytes:
        with self.bounded(what, _LONGEST_CALL):
            request = self._api.call_api(
                path,
                method,
                query_params=list(query),
                header_params=dict(headers),
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
            )
            async with await request as response:
                data: bytes = await response.read()
        if not response.ok:
            raise _status_error(what, response.status, _message(data))
        return data

    @asynccontextmanager
    async def websocket(
        self, what: str, path: str, query: _Pairs, protocol: str
    ) -> AsyncIterator[aiohttp.ClientWebSocketResponse]:
        """Open a raw WebSocket. The library's own would buffer the output, and decode it as text."""
        headers: dict[str, str] = {}
        rest = self._api.rest_client
        async with AsyncExitStack() as stack:
            with self.bounded(what, _LONGEST_CALL):
                await self._api.update_params_for_auth(headers, [], ["BearerToken"])
                opening = rest.pool_manager.ws_connect(
                    self.url + path,
                    params=query,
                    headers=headers,
                    protocols=[protocol],
                    heartbeat=_HEARTBEAT_SECONDS,
                    timeout=aiohttp.ClientWSTimeout(ws_close=0.1),
                    proxy=rest.proxy,
                    server_hostname=rest.server_hostname,
                )
                socket = await stack.enter_async_context(opening)
            yield socket

    @contextmanager
    def bounded(self, what: str, at_most: float = float("inf"), *, extra: float = 0) -> Iterator[None]:
        limit = min(self.budget, at_most) + extra
        with anyio.move_on_after(limit) as scope, self.errors(what):
            yield
        if scope.cancelled_caught:
            raise ClusterTimeoutError(f"the cluster did not {what} within {limit:g} s")

    @contextmanager
    def errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except aiohttp.WSServerHandshakeError as error:
            raise _status_error(what, error.status, f"it answered {error.status}") from None
        except (*CONNECTION_ERRORS, json.JSONDecodeError) as error:
            raise ClusterTimeoutError(f"could not {what}: no answer from the cluster at {self.url} ({error})") from None


def _status_error(what: str, status: int, message: str) -> ClusterError:
    said = f"the cluster could not {what}: {message}"
    return ClusterTimeoutError(said) if status in _NO_ANSWER else ClusterError(said, status)


def _message(data: bytes) -> str:
    try:
        return str(json.loads(data)["message"])
    except (ValueError, KeyError, TypeError):
        return data[:500].decode(errors="replace")


async def missing_permissions(client: ClusterClient) -> list[str]:
    """Return the rights that the worker lacks. Most would otherwise show only in the middle of a trial."""
    found = []
    for group, kind, verbs in _NEEDED:
        if denied := [verb for verb in verbs.split() if not await _may(client, verb, group, kind)]:
            found.append(f"{kind} ({', '.join(denied)})")
    return found


async def _may(client: ClusterClient, verb: str, group: str, kind: str) -> bool:
    resource, _, part = kind.partition("/")
    access = {"namespace": client.namespace, "verb": verb, "group": group, "resource": resource, "subresource": part}
    body = {"spec": {"resourceAttributes": access}}
    review = await client.json("review the worker's rights", "POST", _REVIEWS, body=body)
    return bool(review["status"]["allowed"])


class LeaseLocks:
    """Named locks between the workers of a cluster, each held as a Lease."""

    def __init__(self, client: ClusterClient, labels: Mapping[str, str], seconds: float) -> None:
        self._client = client
        self._labels = dict(labels)
        self._seconds = seconds

    @asynccontextmanager
    async def holding(self, name: str) -> AsyncIterator[None]:
        """Hold a lock. It only saves duplicate work, so a holder that cannot renew it carries on."""
        held = await self._acquire(name)
        try:
            with unwrapped():
                async with anyio.create_task_group() as renewing:
                    renewing.start_soon(self._renew, name)
                    yield
                    renewing.cancel_scope.cancel()
        finally:
            with anyio.move_on_after(_RELEASE_SECONDS, shield=True), suppress(ClusterError):
                await self._client.delete(_LEASES, name, preconditions={"uid": held["metadata"]["uid"]})

    async def _acquire(self, name: str) -> Object:
        """Wait for a lock. A Lease that is unchanged for its whole term is dead, whatever its holder's clock said."""
        manifest = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease"}
        version, dead_at = None, 0.0
        while True:
            with ignoring(409):
                return await self._client.create(
                    _LEASES, manifest | {"metadata": {"name": name, "labels": self._labels}}
                )
            while found := await self._client.get(_LEASES, name):
                if found["metadata"]["resourceVersion"] != version:
                    version, dead_at = found["metadata"]["resourceVersion"], anyio.current_time() + self._seconds
                elif anyio.current_time() > dead_at:
                    with ignoring(409):
                        await self._client.delete(_LEASES, name, preconditions={"resourceVersion": version})
                await anyio.sleep(min(self._seconds / _RENEWALS, 1))

    async def _renew(self, name: str) -> None:
        while True:
            await anyio.sleep(self._seconds / _RENEWALS)
            with suppress(ClusterError):
                await self._client.patch(_LEASES, name, {"spec": {"renewTime": f"{now():%Y-%m-%dT%H:%M:%S.%fZ}"}})

    async def remove_abandoned(self) -> None:
        selector = ",".join(f"{key}={value}" for key, value in self._labels.items())
        for found in await self._client.metadata(_LEASES, selector):
            if now() - datetime.fromisoformat(found["creationTimestamp"]) > _ABANDONED_AFTER:
                await self._client.delete(_LEASES, found["name"])
