"""Reads a Google key file: a service account's key, or the credentials that gcloud saves for a user."""

import base64
import json
from dataclasses import dataclass, field
from typing import Any

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.rsa import RSAPrivateKey

from trialyard.domain.errors import refusal
from trialyard.egress.relay.documents import parse_object

_FIELDS = {
    "service_account": ("client_email", "private_key"),
    "authorized_user": ("client_id", "client_secret", "refresh_token"),
}
_GOOGLES_TOKEN_URLS = ("https://oauth2.googleapis.com/token", "https://accounts.google.com/o/oauth2/token")
# The relay signs in plain Python, and serves nothing else meanwhile.
_KEY_BITS = range(1024, 4096 + 1)


@dataclass(frozen=True)
class GoogleKey:
    """What a job needs of a key file."""

    line: str = field(repr=False)
    """For the relay: one line of JSON, with a private key as PKCS #8 in base64."""
    project: str


def looks_like_key_file(text: str) -> bool:
    return _trimmed(text).startswith("{")


def read_google_key(text: str, variable: str) -> GoogleKey:
    """Raises InvalidError, whose message quotes nothing of the file."""
    if not looks_like_key_file(text):
        raise refusal(
            variable,
            f'must be the content of a JSON key file, as from {variable}="$(cat key.json)". '
            "It can be a path only in the daemon's own environment, to a file that the daemon can read",
        )
    if not (document := parse_object(_trimmed(text))):
        raise refusal(variable, "is not valid JSON; give the whole key file, as Google wrote it")
    if (names := _FIELDS.get(str(document.get("type")))) is None:
        raise refusal(
            variable, f"must be a key file whose type is {' or '.join(_FIELDS)}, or else give an access token"
        )
    if missing := [name for name in names if not isinstance(document.get(name), str) or not document[name]]:
        raise refusal(variable, f"the key file has no {missing[0]}")
    # The relay asks only Google for tokens, whatever a file says.
    if document.get("token_uri", _GOOGLES_TOKEN_URLS[0]) not in _GOOGLES_TOKEN_URLS:
        raise refusal(variable, f"the key file's token_uri must be {_GOOGLES_TOKEN_URLS[0]}")
    kept: dict[str, Any] = {name: document[name] for name in names}
    if "private_key" in kept:
        kept["private_key"] = _as_pkcs8(kept["private_key"], variable)
    return GoogleKey(json.dumps(kept), str(document.get("project_id") or document.get("quota_project_id") or ""))


def _trimmed(text: str) -> str:
    return text.removeprefix("\ufeff").strip()


def _as_pkcs8(pem: str, variable: str) -> str:
    try:
        # Checking the primes can take minutes, and the key is only written out again.
        key = serialization.load_pem_private_key(pem.encode(), None, unsafe_skip_rsa_key_validation=True)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, RSAPrivateKey) or key.key_size not in _KEY_BITS or not _has_usual_exponent(key):
        raise refusal(variable, "the key file's private_key is not an RSA key in PEM, of 1,024 to 4,096 bits")
    der = key.private_bytes(serialization.Encoding.DER, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return base64.b64encode(der).decode()


def _has_usual_exponent(key: RSAPrivateKey) -> bool:
    return key.private_numbers().d.bit_length() <= key.key_size
