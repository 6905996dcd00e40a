"""A client of the Engine API: aiodocker, with a time limit on every call and one kind of error."""

import json
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from typing import Any, Literal

import aiodocker
import aiohttp
import anyio
from packaging.version import Version

from trialyard.domain.errors import SetupError
from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.api_errors import CONNECTION_ERRORS, BackendCallError, ignoring
from trialyard.sandbox.docker.address import EngineAddress
from trialyard.sandbox.protocol import UnreachableError

# The newest API that the calls here were written against. An engine that has dropped it gets its oldest.
_PREFERRED_API = Version("1.47")
# A gateway in front of the engine, and aiodocker's own code for a failed connection.
_NO_ANSWER = (502, 503, 504, 900)


class EngineError(BackendCallError):
    """A call to the Docker engine failed."""


class EngineTimeoutError(EngineError, UnreachableError):
    """The engine did not answer."""


class UnsuitableEngineError(InfrastructureError):
    """The engine answers, but trials must not run on it. The message has the remedy."""


class EngineClient:
    """A connection to one engine. Each call takes `what`, a phrase for errors such as `remove a volume`."""

    def __init__(self, address: EngineAddress, budget: float) -> None:
        self.address = address
        self.budget = budget
        self.api_version = ""
        self.architecture = ""
        """The engine's own, such as amd64. Like `api_version`, it is known after the first call."""
        self._docker: aiodocker.Docker | None = None
        # No limit: every running step holds a connection, and a kill must never wait for one.
        scheme, _, rest = address.url.partition("://")
        self._connector: aiohttp.BaseConnector
        if scheme == "unix":
            self._url, self._connector = "unix://localhost", aiohttp.UnixConnector(rest, limit=0)
        elif scheme in ("tcp", "http", "https"):
            tls = _tls(address)
            self._url = f"{'https' if tls or scheme == 'https' else 'http'}://{rest}"
            self._connector = aiohttp.TCPConnector(limit=0, ssl=tls or True)
        else:
            raise SetupError(f"DOCKER_HOST must start with unix:// or tcp://, not {scheme}://")
        self._session = aiohttp.ClientSession(connector=self._connector, timeout=aiohttp.ClientTimeout())

    async def aclose(self) -> None:
        await self._session.close()

    @asynccontextmanager
    async def call(self, what: str, budget: float | None = None) -> AsyncIterator[aiodocker.Docker]:
        limit = budget or self.budget
        with anyio.move_on_after(limit) as scope, self.errors(what):
            yield self._docker or await self._negotiate()
        if scope.cancelled_caught:
            raise EngineTimeoutError(f"the engine did not {what} within {limit:g} s")

    @contextmanager
    def errors(self, what: str) -> Iterator[None]:
        try:
            yield
        except aiodocker.DockerError as error:
            if error.status not in _NO_ANSWER:
                raise EngineError(f"the engine could not {what}: {error.message}", error.status) from None
            raise self._unreachable(what, error.__cause__ or error.message) from None
        except aiohttp.ClientResponseError as error:
            raise EngineError(f"the engine could not {what}: {error.message}", error.status) from None
        # aiodocker asserts that a connection it has just upgraded is still open.
        except (*CONNECTION_ERRORS, AssertionError, json.JSONDecodeError) as error:
            raise self._unreachable(what, error) from None

    @asynccontextmanager
    async def stream(
        self, what: str, path: str, params: Mapping[str, Any], method: str = "GET", body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a raw response, for what aiodocker would buffer or has no method for. The caller bounds the reading."""
        async with AsyncExitStack() as stack:
            async with self.call(what) as docker:
                request = docker._query(path, method, params=params, data=body)
                response = await stack.enter_async_context(request)
            try:
                with self.errors(what):
                    yield response
            finally:
                if not response.content.at_eof():
                    response.close()

    async def json(
        self, what: str, path: str, params: Mapping[str, Any], method: str = "GET", body: object = None
    ) -> Any:
        """Return the last JSON document of the response, which for a progress stream is its result."""
        async with self.call(what), self.stream(what, path, params, method, body) as response:
            last = (await response.read()).strip().rpartition(b"\n")[2]
        document = json.loads(last) if last else None
        if isinstance(document, dict) and "error" in document:
            raise EngineError(f"the engine could not {what}: {document['error']}", 0)
        return document

    async def post(self, what: str, path: str, body: object, **params: str) -> Any:
        return await self.json(what, path, params, "POST", json.dumps(body))

    async def delete(self, what: str, path: str) -> None:
        """Delete an object, unless it is gone or in use."""
        with ignoring(404, 409):
            await self.json(what, path, {}, "DELETE")

    async def labelled(self, kind: Literal["containers", "networks", "volumes"], *labels: str) -> list[dict[str, Any]]:
        """List the objects that have all these labels, each given as NAME or NAME=VALUE."""
        path = "containers/json" if kind == "containers" else kind
        found = await self.json(f"list {kind}", path, {"all": True, "filters": json.dumps({"label": labels})})
        return list((found["Volumes"] if kind == "volumes" else found) or ())

    def _unreachable(self, what: str, cause: object) -> EngineError:
        # It may come back as another version.
        self._docker = None
        return EngineTimeoutError(f"could not {what}: no answer from the engine at {self.address.url} ({cause})")

    async def _negotiate(self) -> aiodocker.Docker:
        async with self._session.get(f"{self._url}/version") as response:
            if not response.ok:
                raise aiodocker.DockerError(response.status, (await response.text(errors="replace"))[:500])
            version = await response.json()
        if any("podman" in part["Name"].lower() for part in version.get("Components") or ()):
            raise UnsuitableEngineError(
                f"the engine at {self.address.url} is Podman, which Trialyard does not support, because it ignores the "
                "options that isolate sandboxes; set DOCKER_HOST to a Docker engine"
            )
        self.architecture = version["Arch"]
        newest = Version(version["ApiVersion"])
        oldest = Version(version.get("MinAPIVersion") or "1.24")
        self.api_version = str(max(min(_PREFERRED_API, newest), oldest))
        self._docker = aiodocker.Docker(self._url, self._connector, self._session, api_version=f"v{self.api_version}")
        return self._docker


def _tls(address: EngineAddress) -> ssl.SSLContext | None:
    if address.certificates is None:
        return None
    try:
        context = ssl.create_default_context(cafile=address.certificates / "ca.pem")
        if (address.certificates / "cert.pem").exists():
            context.load_cert_chain(address.certificates / "cert.pem", address.certificates / "key.pem")
    except OSError as error:
        raise SetupError(f"Cannot load the engine's certificates from {address.certificates}: {error}") from None
    return context
