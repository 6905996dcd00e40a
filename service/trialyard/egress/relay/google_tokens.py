"""Google's access tokens, which the relay gets for a key file and renews before they expire."""

import asyncio
import base64
import hashlib
import json
import re
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode, urlsplit

import h11

from ..connections import Dialer
from .documents import amount, parse_object

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_ASSERTION_SECONDS = 3600
_RENEWAL_MARGIN_SECONDS = 300
_REQUEST_SECONDS = 60
_MAX_ANSWER_BYTES = 64 * 1024
# What names SHA-256 in a signature, from section 9.2 of RFC 8017.
_SHA256_PREFIX = bytes.fromhex("3031300d060960864801650304020105000420")


class TokenRefusedError(Exception):
    """Google gave no access token. `status` is what a model call would have got for the same cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class GoogleTokens:
    """Keeps a valid access token for a service account's key, or for a user's refresh token."""

    def __init__(self, key_file: dict[str, Any], url: str, dialer: Dialer) -> None:
        self._key_file = key_file
        self._url = url
        self._dialer = dialer
        self._lock = asyncio.Lock()
        self._token = ""
        # By the wall clock, which goes on while a machine sleeps.
        self._renew_at = 0.0

    async def current(self) -> str:
        """Raises TokenRefusedError, or one of CONNECTION_ERRORS."""
        async with asyncio.timeout(_REQUEST_SECONDS), self._lock:
            if (now := time.time()) >= self._renew_at:
                self._token, lifetime = _read_answer(*await self._post(self._grant(int(now))))
                self._renew_at = now + lifetime - _RENEWAL_MARGIN_SECONDS
            return self._token

    def _grant(self, now: int) -> dict[str, str]:
        key = self._key_file
        if "refresh_token" in key:
            fields = ("client_id", "client_secret", "refresh_token")
            return {"grant_type": "refresh_token"} | {name: key[name] for name in fields}
        head = {"alg": "RS256", "typ": "JWT"}
        claims = {"iss": key["client_email"], "scope": _SCOPE, "aud": self._url}
        claims |= {"iat": now, "exp": now + _ASSERTION_SECONDS}
        signed = ".".join(_encode(json.dumps(part).encode()) for part in (head, claims))
        signature = _sign(signed.encode(), base64.b64decode(key["private_key"]))
        return {
            "grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer",
            "assertion": f"{signed}.{_encode(signature)}",
        }

    async def _post(self, form: dict[str, str]) -> tuple[int, dict[str, Any]]:
        body, answer = urlencode(form).encode(), b""
        headers = [(b"content-type", b"application/x-www-form-urlencoded"), (b"content-length", b"%d" % len(body))]
        with await self._dialer.request(urlsplit(self._url), b"POST", headers) as server:
            await server.send(h11.Data(body), h11.EndOfMessage())
            status = (await server.response()).status_code
            async for chunk in server.body():
                if len(answer := answer + chunk) > _MAX_ANSWER_BYTES:
                    raise EOFError("the answer to a request for an access token is too long")
        return status, parse_object(answer)


def _read_answer(status: int, answer: dict[str, Any]) -> tuple[str, float]:
    """Return the token and its lifetime in seconds."""
    token = answer.get("access_token")
    if status == 200 and isinstance(token, str) and re.fullmatch(r"[!-~]+", token):
        return token, amount(answer.get("expires_in")) or 0
    said = ": ".join(str(answer[name]) for name in ("error", "error_description") if name in answer)
    # OAuth answers a key that was deleted or has expired with a 400.
    meaning = 401 if status in (400, 401, 403) else status if status == 429 else 503
    raise TokenRefusedError(meaning, f"Google gave no access token for the key file: {said or f'status {status}'}")


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _sign(message: bytes, private_key: bytes) -> bytes:
    """Return an RS256 signature, which the standard library cannot make. The key is PKCS #8 in DER."""
    (whole,) = _der_values(private_key)
    _version, _algorithm, wrapped, *_ = _der_values(whole)
    (numbers,) = _der_values(wrapped)
    _, modulus, _, exponent, *_ = map(int.from_bytes, _der_values(numbers))
    size, digest = (modulus.bit_length() + 7) // 8, _SHA256_PREFIX + hashlib.sha256(message).digest()
    padded = b"\0\1" + (b"\0" + digest).rjust(size - 2, b"\xff")
    return pow(int.from_bytes(padded), exponent, modulus).to_bytes(size)


def _der_values(data: bytes) -> Iterator[bytes]:
    """Yield the content of each value in a series. Each has a tag, and a length that may itself have a length."""
    while data:
        start = 2 + (data[1] & 0x7F if data[1] & 0x80 else 0)
        end = start + (int.from_bytes(data[2:start]) if start > 2 else data[1])
        yield data[start:end]
        data = data[end:]
