"""The provider's real credential: how a request carries it, and how it is kept out of an answer."""

from urllib.parse import SplitResult

from ..commands import ModelConfig
from ..wire import Headers
from .routing import Request
from .sigv4 import sign

_MIN_LENGTH = 6


class Credential:
    def __init__(self, model: ModelConfig) -> None:
        self._model = model
        self._parts = model["key"].splitlines()
        # JSON may escape the slashes that AWS's secrets have.
        spellings = {each.encode() for part in self._parts for each in (part, part.replace("/", "\\/"))}
        self._masked = sorted((each for each in spellings if len(each) >= _MIN_LENGTH), key=len, reverse=True)

    def headers(self, request: Request, url: SplitResult) -> Headers:
        if len(self._parts) > 1:
            return sign(request.method, url, request.body, self._model["region"], *self._parts)
        # A provider's copy of OpenAI's API takes the key as OpenAI does.
        name = "authorization" if request.route.startswith("/openai/") else self._model["key_header"]
        return [(name.encode(), b"Bearer " * (name == "authorization") + key.encode()) for key in self._parts]

    def mask(self, data: bytes) -> bytes:
        """Providers quote a credential that they refuse."""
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
