"""Deliveries to destinations and to the trace collector, and their retry schedule."""

import random
from datetime import datetime
from enum import StrEnum
from typing import Literal
from uuid import UUID

from pydantic import Field

from trialyard.domain.values import Value

# With the default first delay of 2 s, the waits double up to an hour, and add up to three days.
MAX_FAILURES = 83
_LONGEST_DELAY_FACTOR = 1800

DeliveryKind = Literal["webhook", "gateway", "trace"]
FORWARDED = "trialyard-forwarded-"
"""The prefix of a forwarded evaluation's idempotency key."""
UNPINNED = "The evaluation is not pinned to a version, and a Gateway host files results only under one"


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
