"""Takes credentials out of what another harness wrote, which often has them in configs, commands and transcripts."""

import re
import string
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

from trialyard.domain.redaction.keys import KEY_SHAPES
from trialyard.domain.redaction.redactor import MARK, RedactedStream, Redactor
from trialyard.domain.tasks.variables import looks_like_credential

# Shorter values under such names are settings, like `auth = "oauth2"`.
_MIN_LENGTH = 8
_HIDDEN = re.compile(r"^\$\{|\*{4}")
_URL_PASSWORD = re.compile(r"://[^/:@\s]{0,200}:([^/@\s]{1,500})@")
# NAME=value, a header, or a URL's parameter.
_NAMED = re.compile(r"(?<![\w-])([\w-]{1,100})(?:=|: ?)(?:Bearer )?(?!//)([^\s&,;]+)")
_ASSIGNMENTS = [
    re.compile(rb"(%b=(?:\\*[\"'])?)(?=[\w+/.=-]{0,200}\d)[\w+/.=-]{12,}" % name)
    for name in (b"_KEY", b"TOKEN", b"SECRET", b"PASSWORD")
]
_WORD_CHARACTERS = (string.ascii_letters + string.digits + "_+/.=-\\\"'").encode()
_LONGEST_WORD = 16 * 1024


def _without_keys(data: bytes) -> bytes:
    for pattern in KEY_SHAPES:
        data = pattern.sub(MARK, data)
    for pattern in _ASSIGNMENTS:
        data = pattern.sub(rb"\1" + MARK, data)
    return data


def _split(data: bytes) -> tuple[bytes, bytes]:
    """Return what can be masked now, and a bounded end that may be the start of a key."""
    end = len(data.rstrip(_WORD_CHARACTERS))
    if len(data) - end <= _LONGEST_WORD:
        return data[:end], data[end:]
    end = len(data) - _LONGEST_WORD
    for key in (match for pattern in (*KEY_SHAPES, *_ASSIGNMENTS) for match in pattern.finditer(data)):
        if key.start() < end < key.end():
            # Of a key that goes on, the start is enough for the rest to be masked with it.
            rest = data[key.start() :]
            return data[: key.start()], rest[:_LONGEST_WORD] if key.end() == len(data) else rest
    return data[:end], data[end:]


class CredentialMask:
    """Replaces known secrets, and anything shaped like an API key, with a redaction mark."""

    def __init__(self, secrets: frozenset[str]) -> None:
        self._redactor = Redactor(secrets)

    def data(self, data: bytes) -> bytes:
        return data if len(data) < _MIN_LENGTH else _without_keys(self._redactor.data(data))

    def chunks(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Mask a file of any size."""
        redacted, held = RedactedStream(self._redactor), b""
        for chunk in chunks:
            ready, held = _split(held + redacted.feed(chunk))
            yield _without_keys(ready)
        yield _without_keys(held + redacted.end())

    def text(self, text: str) -> str:
        return self.data(text.encode(errors="replace")).decode(errors="replace")


def mask_for(config: object) -> CredentialMask:
    secrets = (item for item in _credentials(config) if len(item) >= _MIN_LENGTH and not _HIDDEN.search(item))
    return _mask(frozenset(secrets))


_mask = lru_cache(maxsize=16)(CredentialMask)


def _credentials(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield from _URL_PASSWORD.findall(value)
        yield from (item for name, item in _NAMED.findall(value) if is_credential(name))
    elif isinstance(value, list):
        yield from (item for each in value for item in _credentials(each))
        flags = ((flag, item) for flag, item in pairwise(value) if isinstance(flag, str) and flag.startswith("-"))
        yield from (item for flag, item in flags if is_credential(flag) and isinstance(item, str))
    elif isinstance(value, dict):
        for name, item in value.items():
            if isinstance(item, str) and is_credential(name):
                yield from (item, item.removeprefix("Bearer "))
            elif item:
                yield from _credentials(item)


def is_credential(name: str) -> bool:
    """Whether a setting holds a secret. One such as `model_api_key_name` holds only a variable's name."""
    return looks_like_credential(name) and not name.lower().endswith("_name")
