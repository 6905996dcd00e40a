"""The provider's real credential: how a request carries it, and how it is kept out of a response."""

import hashlib
import hmac
import re
import time
from urllib.parse import SplitResult, quote

from ..commands import ModelConfig
from ..connections import Dialer, Headers
from .documents import parse_object
from .google_tokens import GoogleTokens
from .routing import ModelRequest

_MIN_LENGTH = 6
_ALGORITHM = "AWS4-HMAC-SHA256"


def secret_parts(key: str) -> list[str]:
    """Return the pieces of a model's key that must be found nowhere, as they are spelled where the key came from."""
    key_file = parse_object(key)
    # The first line of a private key in PEM is much the same in all of them.
    lines = re.findall(r".{16,64}", str(key_file.get("private_key", "")))[1:]
    others = [str(key_file[name]) for name in ("client_secret", "refresh_token") if name in key_file]
    return lines + others or key.splitlines()


class Credential:
    """A provider's API key or access token, an AWS access key, or a Google key file."""

    def __init__(self, model: ModelConfig, dialer: Dialer) -> None:
        self._model = model
        self._parts = model["key"].splitlines()
        key_file, token_url = parse_object(model["key"]), model.get("token_url")
        self._tokens = GoogleTokens(key_file, token_url, dialer) if key_file and token_url else None
        self._masked: list[bytes] = []
        self._add_masks(*secret_parts(model["key"]))

    def _add_masks(self, *secrets: str) -> None:
        # JSON may escape the slashes that AWS's secrets have.
        spellings = {each.encode() for part in secrets for each in (part, part.replace("/", "\\/"))}
        long_enough = {each for each in spellings if len(each) >= _MIN_LENGTH}
        self._masked = sorted({*self._masked, *long_enough}, key=len, reverse=True)

    async def headers(self, request: ModelRequest, url: SplitResult) -> Headers:
        """Raises what `GoogleTokens.current` does."""
        if self._tokens:
            self._add_masks(token := await self._tokens.current())
            return [(b"authorization", f"Bearer {token}".encode())]
        if len(self._parts) > 1:
            return sign(request.method, url, request.body, self._model["region"], *self._parts)
        # A provider's copy of OpenAI's API takes the key as OpenAI does.
        name = "authorization" if request.route.startswith("/openai/") else self._model["key_header"]
        return [(name.encode(), b"Bearer " * (name == "authorization") + key.encode()) for key in self._parts]

    def mask(self, data: bytes) -> bytes:
        """Redact the credential, which providers quote when they refuse it."""
        for secret in self._masked:
            data = data.replace(secret, b"[REDACTED]")
        return data

    def split(self, data: bytes) -> tuple[bytes, bytes]:
        """Return what can be sent now, and the end that the next chunk could complete to a secret."""
        at = min((_start_of_prefix(data, secret) for secret in self._masked), default=len(data))
        return data[:at], data[at:]


def _start_of_prefix(data: bytes, secret: bytes) -> int:
    at = data.find(secret[:1], max(len(data) - len(secret) + 1, 0))
    while at >= 0 and not secret.startswith(data[at:]):
        at = data.find(secret[:1], at + 1)
    return len(data) if at < 0 else at


def sign(
    method: bytes, url: SplitResult, body: bytes, region: str, key_id: str, secret: str, session_token: str = ""
) -> Headers:
    """Return the headers that sign a request to Bedrock with AWS Signature Version 4. `url` has no query."""
    moment = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    added = {"x-amz-date": moment} | ({"x-amz-security-token": session_token} if session_token else {})
    signed = {"host": url.netloc} | added
    names, scope = ";".join(signed), f"{moment[:8]}/{region}/bedrock/aws4_request"
    lines = "".join(f"{name}:{value}\n" for name, value in signed.items())
    # Every service but S3 wants the path escaped a second time.
    canonical = "\n".join([method.decode(), quote(url.path), "", lines, names, hashlib.sha256(body).hexdigest()])
    statement = "\n".join([_ALGORITHM, moment, scope, hashlib.sha256(canonical.encode()).hexdigest()])
    digest = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), statement):
        digest = hmac.digest(digest, part.encode(), "sha256")
    authorization = f"{_ALGORITHM} Credential={key_id}/{scope}, SignedHeaders={names}, Signature={digest.hex()}"
    return [(name.encode(), value.encode()) for name, value in (added | {"authorization": authorization}).items()]
