"""Reads the calls that a driver lists. An agent's own code runs in the driver, so nothing in them is trusted."""

from collections.abc import Callable
from typing import Annotated, Literal

import anyio
from pydantic import Field, ValidationError

from trialyard.domain.faults import InfrastructureError
from trialyard.domain.values import Value
from trialyard.runner.drivers.python.container import DriverContainer

# A command and its variables have under 1.2 MB, which JSON can spell six times as long.
_MAX_LINE_BYTES = 8 * 1024 * 1024


class AskedCall(Value):
    """A `SandboxCall` of the driver's protocol, once it has been checked."""

    kind: Literal["exec", "upload", "download"]
    command: str = ""
    cwd: str | None = None
    env: dict[str, str] = Field(default_factory=dict, repr=False)
    user: str | None = None
    path: str = ""


class WaitingCall(Value):
    """A `CallEvent` of the driver's protocol, with its times on anyio's clock."""

    id: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")]
    call: AskedCall | None
    age: Annotated[float, Field(allow_inf_nan=False)]
    seen_at: float = Field(default_factory=anyio.current_time)

    @property
    def asked_at(self) -> float:
        return self.seen_at - self.age


async def read_calls(container: DriverContainer, take: Callable[[WaitingCall], None], *, follow: bool) -> None:
    """Hand each call to `take`. Raises InfrastructureError for anything else that is printed."""
    rest = bytearray()

    async def feed(chunk: bytes) -> None:
        *ends, start = chunk.split(b"\n")
        for end in ends:
            try:
                take(WaitingCall.model_validate_json(rest + end))
            except ValidationError:
                raise InfrastructureError("the agent has written a call that is not valid") from None
            rest.clear()
        rest.extend(start)
        if len(rest) > _MAX_LINE_BYTES:
            raise InfrastructureError(f"the agent has written a call of over {_MAX_LINE_BYTES:,} bytes")

    await container.list_calls(feed, follow=follow)
