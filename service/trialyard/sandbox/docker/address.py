"""Finds the engine and the user's registry credentials, by the docker client's rules."""

import base64
import hashlib
import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trialyard.domain.errors import SetupError
from trialyard.domain.faults import InfrastructureError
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
