"""A client of the Engine API: aiodocker, with a time limit on every call and one kind of error.

It finds the engine and the user's registry credentials by the rules of the docker program.
"""

import base64
import hashlib
import json
import os
import shutil
import ssl
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiodocker
import aiohttp
import anyio
from packaging.version import Version

from trialyard.domain.errors import SetupError
from trialyard.domain.faults import InfrastructureError
from trialyard.sandbox.api_errors import CONNECTION_ERRORS, BackendCallError, ignoring
from trialyard.sandbox.protocol import UnreachableError
from trialyard.system import host

_DEFAULT_SOCKET = "/var/run/docker.sock"
_DEFAULT_REGISTRY = "docker.io"
_DEFAULT_REGISTRY_KEY = "https://index.docker.io/v1/"
_HELPER_BUDGET = 60
# What credential helpers and the docker client need to find their own configuration.
_CLIENT_VARIABLES = (
    *("PATH", "HOME", "USER", "TMPDIR", "LANG", "SSL_CERT_FILE", "SSL_CERT_DIR"),
    *("XDG_CONFIG_HOME", "XDG_RUNTIME_DIR", "DBUS_SESSION_BUS_ADDRESS", "GNUPGHOME", "PASSWORD_STORE_DIR"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy", "DOCKER_CONFIG"),
)
_CLOUD_PREFIXES = ("AWS_", "AZURE_", "CLOUDSDK_", "GOOGLE_")
# The newest API that the calls here were written against. An engine that has dropped it gets its oldest.
_PREFERRED_API = Version("1.47")
# A gateway in front of the engine, and aiodocker's own code for a failed connection.
_NO_ANSWER = (502, 503, 504, 900)


@dataclass(frozen=True)
class EngineAddress:
    """An engine's URL, and the folder of its TLS certificates if it has any."""

    url: str
    certificates: Path | None = None

    @property
    def client_env(self) -> dict[str, str]:
        """The environment for a docker program that must reach this same engine."""
        tls = {"DOCKER_TLS_VERIFY": "1", "DOCKER_CERT_PATH": str(self.certificates)}
        return _client_env() | {"DOCKER_HOST": self.url} | (tls if self.certificates else {})


def find_engine() -> EngineAddress:
    if url := os.environ.get("DOCKER_HOST"):
        certificates = Path(os.environ.get("DOCKER_CERT_PATH") or _config_folder())
        return EngineAddress(url, certificates if os.environ.get("DOCKER_TLS_VERIFY") else None)
    context = os.environ.get("DOCKER_CONTEXT") or _read_config().get("currentContext") or "default"
    if context != "default":
        contexts, key = _config_folder() / "contexts", hashlib.sha256(context.encode()).hexdigest()
        try:
            url = json.loads((contexts / "meta" / key / "meta.json").read_bytes())["Endpoints"]["docker"]["Host"]
        except (OSError, ValueError, KeyError) as error:
            raise SetupError(f"Cannot read the Docker context {context}: {error}") from None
        certificates = contexts / "tls" / key / "docker"
        return EngineAddress(str(url), certificates if certificates.is_dir() else None)
    rootless = Path(os.environ.get("XDG_RUNTIME_DIR", "/nonexistent"), "docker.sock")
    use_rootless = not Path(_DEFAULT_SOCKET).exists() and rootless.exists()
    return EngineAddress(f"unix://{rootless if use_rootless else _DEFAULT_SOCKET}")


def qualify(image: str) -> tuple[str, str]:
    """Split an image's name into its repository, with the registry, and its tag or digest."""
    name, _, digest = image.partition("@")
    repository, colon, tag = name.rpartition(":")
    if not colon or "/" in tag:
        repository, tag = name, "latest"
    first, slash, _ = repository.partition("/")
    if not slash:
        repository = f"{_DEFAULT_REGISTRY}/library/{repository}"
    elif "." not in first and ":" not in first and first != "localhost":
        repository = f"{_DEFAULT_REGISTRY}/{repository}"
    return repository, digest or tag


async def registry_credentials(repository: str) -> dict[str, str] | None:
    """Return the user's login for a repository. The engine keeps none, so each pull must bring its own."""
    registry = repository.partition("/")[0]
    key = _DEFAULT_REGISTRY_KEY if registry in (_DEFAULT_REGISTRY, "index.docker.io") else registry
    config = _read_config()
    helper = config.get("credHelpers", {}).get(key) or config.get("credsStore")
    if helper and (found := await _ask_helper(helper, key)):
        return found
    for server, entry in config.get("auths", {}).items():
        if _host_of(server) != _host_of(key):
            continue
        if token := entry.get("identitytoken"):
            return {"identitytoken": token}
        if entry.get("auth"):
            username, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
            return {"username": username, "password": password}
    return None


async def _ask_helper(helper: str, server: str) -> dict[str, str] | None:
    program = shutil.which(f"docker-credential-{helper}")
    if program is None:
        return None
    answer = await host.run([program, "get"], budget=_HELPER_BUDGET, env=_client_env(), stdin=server.encode())
    if answer.exit_code is None:
        raise InfrastructureError(f"docker-credential-{helper} did not answer in {_HELPER_BUDGET} s")
    try:
        found = json.loads(answer.stdout)
        username, secret = found["Username"], found["Secret"]
    except (ValueError, KeyError, TypeError):
        # A helper fails for every registry that it has nothing for, and most images are public.
        return None
    return {"identitytoken": secret} if username == "<token>" else {"username": username, "password": secret}


def _host_of(server: str) -> str:
    return server.split("://")[-1].partition("/")[0]


def _client_env() -> dict[str, str]:
    return host.inherited(*_CLIENT_VARIABLES, *(name for name in os.environ if name.startswith(_CLOUD_PREFIXES)))


def _config_folder() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker")


def _read_config() -> dict[str, Any]:
    path = _config_folder() / "config.json"
    try:
        return dict(json.loads(path.read_bytes().strip() or b"{}"))
    except (FileNotFoundError, PermissionError, NotADirectoryError):
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"Cannot read {path}: {error}") from None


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

    async def labelled(self, kind: str, *labels: str) -> list[dict[str, Any]]:
        """List the containers, networks or volumes that have all these labels, each given as NAME or NAME=VALUE."""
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
