"""Where final evaluations are sent, and the deliveries that take them and traces there."""

import base64
import random
import re
import secrets
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Annotated, Literal, Self
from urllib.parse import parse_qsl, unquote, urlsplit
from uuid import UUID

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from trialyard.domain.errors import Finding, InvalidError
from trialyard.domain.jobs.request import BENCHMARK_NAME
from trialyard.domain.values import Value, now

DESTINATION_NAME = r"^[A-Za-z0-9][A-Za-z0-9._-]{0,63}$"
_SECRET_PREFIX = "whsec_"
_MAX_RETIRING = 4
_DAY = 24 * 3600
_HOST = re.compile(r"([a-z0-9_-]{1,63}\.)*[a-z0-9_-]{1,63}\.?|[0-9a-f.]*:[0-9a-f:.]+")
_GATEWAY_ONLY = {"public_key", "secret_key", "spans", "spans_url", "push_versions"}

DestinationKind = Literal["webhook", "gateway"]
FinalState = Literal["completed", "failed", "cancelled"]
# With the default first delay of 2 s, the waits double up to an hour, and add up to three days.
MAX_FAILURES = 83
_LONGEST_DELAY_FACTOR = 1800
FORWARDED = "trialyard-forwarded-"
UNPINNED = "The evaluation is not pinned to a version, and a Gateway host files results only under one"


def check_url(url: str) -> str:
    """Return a destination's URL, or raise `ValueError`. No message quotes the URL, which may hold a credential."""
    if not re.fullmatch(r"[!-~]+", url) or "\\" in url or "#" in url:
        raise ValueError("must be ASCII, with no space, backslash or #; percent-encode those")
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and _HOST.fullmatch(parts.hostname or "") and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise ValueError("must be http:// or https://, a host, and perhaps a port and a path")
    return url


def address_of(url: str) -> str:
    """Return the part of a URL that is safe to show: its scheme, host and port."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}" + ("/…" if parts.path[1:] or parts.query else "")


def secret_parts(url: str) -> list[str]:
    """Return every part of a URL that could be a credential. With some services, even the host's name is one."""
    parts = urlsplit(url)
    pieces = [url, parts.hostname, parts.username, parts.password, parts.path, parts.query, *parts.path.split("/")]
    pieces += [value for _, value in parse_qsl(parts.query)]
    return [spelling for piece in pieces if piece for spelling in (piece, unquote(piece))]


def new_secret() -> str:
    return _SECRET_PREFIX + base64.b64encode(secrets.token_bytes(32)).decode()


def signing_key(secret: str) -> bytes:
    try:
        key = base64.b64decode(secret.removeprefix(_SECRET_PREFIX), validate=True)
    except ValueError:
        key = b""
    if not (secret.startswith(_SECRET_PREFIX) and 24 <= len(key) <= 64):
        raise ValueError(f"must be {_SECRET_PREFIX} and the base64 of 24 to 64 random bytes")
    return key


def _check_secret(secret: str) -> str:
    signing_key(secret)
    return secret


_Url = Annotated[str, Field(max_length=2000), AfterValidator(check_url)]
_Secret = Annotated[str, Field(max_length=100), AfterValidator(_check_secret)]
_Benchmarks = Annotated[list[Annotated[str, Field(pattern=BENCHMARK_NAME)]], Field(min_length=1, max_length=100)]


class RetiringSecret(Value):
    """A replaced signing secret, which still signs events until a set time."""

    secret: str = Field(repr=False)
    until: datetime


class Access(Value):
    """A destination's URLs and credentials. They are stored encrypted, and the API never returns them."""

    url: str = Field(repr=False)
    secret: str = Field(default="", repr=False)
    retiring: list[RetiringSecret] = Field(default_factory=list)
    public_key: str = Field(default="", repr=False)
    secret_key: str = Field(default="", repr=False)
    spans_url: str | None = Field(default=None, repr=False)

    def signing_secrets(self) -> list[str]:
        return [self.secret, *(old.secret for old in self.retiring if old.until > now())]

    def rotated(self, secret: str, overlap_sec: float) -> Self:
        """Return a copy with a new signing secret. Older ones stay, so that a rotation can safely be repeated."""
        until = now() + timedelta(seconds=overlap_sec)
        older = [
            RetiringSecret(secret=old.secret, until=min(old.until, until)) for old in self.retiring if old.until > now()
        ]
        retiring = [*older, RetiringSecret(secret=self.secret, until=until)][-_MAX_RETIRING:]
        return self.model_copy(update={"secret": secret, "retiring": retiring})

    def hidden(self) -> list[str]:
        """Return the strings to redact from this destination's errors."""
        urls = [part for url in (self.url, self.spans_url) if url for part in secret_parts(url)]
        return [*urls, *self.signing_secrets(), self.secret_key, f"{self.public_key}:{self.secret_key}"]


class Destination(Value):
    """A webhook or a Gateway host that receives final evaluations."""

    id: UUID
    name: str
    kind: str = Field(description="`webhook` or `gateway`.")
    address: str = Field(description="The start of its URL. The rest may hold a credential.")
    benchmarks: list[str] | None = Field(description="The benchmarks whose evaluations it gets. Null means all.")
    states: list[str] = Field(description="It gets the evaluations that end in these states.")
    spans: bool
    spans_address: str | None = Field(description="Where spans go. Null means the host's own route.")
    push_versions: bool
    enabled: bool
    disabled_reason: str | None = Field(description="Why Trialyard disabled it. Null if an admin did.")
    created_at: datetime
    updated_at: datetime


class DestinationWithSecret(Destination):
    """A destination, with its signing secret if that is new."""

    secret: str | None = Field(description="Set if Trialyard has just made it. It is shown only once.", repr=False)


class DestinationChange(BaseModel):
    """A change to a destination. Only the fields that are sent change."""

    model_config = ConfigDict(extra="forbid", strict=True)

    url: _Url = Field(default="", repr=False)
    enabled: bool = True
    benchmarks: _Benchmarks | None = Field(default=None, description="Null means all benchmarks.")
    states: list[FinalState] = Field(default=["completed", "failed", "cancelled"], min_length=1, max_length=3)
    public_key: str = Field(default="", pattern=r"^[!-9;-~]{1,500}$", description="For a Gateway host.")
    secret_key: str = Field(default="", pattern=r"^[!-~]{6,500}$", description="For a Gateway host.", repr=False)
    spans: bool = Field(default=True, description="Send a Gateway host the spans too.")
    spans_url: _Url | None = Field(default=None, description="Null is the host's own OTLP route.", repr=False)
    push_versions: bool = Field(default=True, description="Upload a version that the Gateway host lacks.")

    def check(self, kind: str) -> None:
        if findings := [Finding(field=field, message=message) for field, message in self._problems(kind).items()]:
            raise InvalidError("The request is not valid", findings)

    def _problems(self, kind: str) -> dict[str, str]:
        if kind == "webhook":
            return dict.fromkeys(sorted(self.model_fields_set & _GATEWAY_ONLY), "is only for a Gateway host")
        problems = {}
        if "@" in urlsplit(self.url).netloc or "?" in self.url:
            problems["url"] = "of a Gateway host has no user, password or query"
        if (self.url or self.spans_url) and not self.secret_key:
            # Otherwise, changing the address would be a way to read the stored key.
            problems["secret_key"] = "must be given with a url or spans_url that it will be sent to"
        return problems


class NewDestination(DestinationChange):
    """A destination to create. A webhook needs a `url`; a Gateway host also needs `public_key` and `secret_key`."""

    name: str = Field(pattern=DESTINATION_NAME)
    kind: DestinationKind
    url: _Url = Field(repr=False)
    secret: _Secret | None = Field(default=None, description="Signs a webhook. Generated if omitted.", repr=False)

    def _problems(self, kind: str) -> dict[str, str]:
        problems = super()._problems(kind)
        if kind == "gateway":
            problems |= {key: "a Gateway host needs it" for key in ("public_key", "secret_key") if not dict(self)[key]}
            problems |= {"secret": "is only for a webhook"} if self.secret else {}
        return problems


class Rotation(BaseModel):
    """A request to replace a webhook's signing secret."""

    model_config = ConfigDict(extra="forbid", strict=True)

    secret: _Secret | None = Field(default=None, description="The new secret. Generated if omitted.", repr=False)
    overlap_sec: int = Field(default=_DAY, ge=0, le=30 * _DAY, description="How long older secrets sign as well.")


DeliveryKind = Literal["webhook", "gateway", "trace"]
"""The prefix of a forwarded evaluation's idempotency key."""


class DeliveryState(StrEnum):
    """How far a delivery has got."""

    WAITING = "waiting"
    RETRYING = "retrying"
    FAILED = "failed"
    DELIVERED = "delivered"


class Receipt(Value):
    """The ids and status that a Gateway host gave a forwarded evaluation."""

    evaluation_id: str
    version_id: str
    status: str = Field(description="The status that the host reported.")


class Delivery(Value):
    """The sending of one evaluation to a destination, or of one trace to the collector."""

    id: int
    kind: str = Field(description="`webhook`, `gateway`, or `trace` for a sample's trace to the collector.")
    destination: str | None
    evaluation_id: UUID
    position: int | None = Field(description="For a trace, the position of its sample.")
    state: DeliveryState
    tries: int
    last_error: str | None
    last_try_at: datetime | None
    next_try_at: datetime | None = Field(description="Null once it has ended, and while its destination is disabled.")
    receipt: Receipt | None
    created_at: datetime


class Replayed(Value):
    """How many deliveries were queued again."""

    replayed: int


def retry_delay(failures: int, first_delay: float) -> float:
    return first_delay * min(2.0 ** (failures - 1), _LONGEST_DELAY_FACTOR) * random.uniform(0.8, 1.2)
