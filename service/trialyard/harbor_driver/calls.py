"""The driver's end of the calls to a worker: making one, and listing those that wait."""

import asyncio
import json
import math
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from uuid import uuid4

from .protocol import CALLS, REPLIES, CallEvent, CallReply, SandboxCall

_POLL_SECONDS = 0.02
_LONGEST_POLL_SECONDS = 0.25


class Caller:
    """Makes calls to whichever worker holds the attempt."""

    def __init__(self) -> None:
        self.deadline = math.inf
        """A call that this cancels is left in place, so that a worker can tell how long it had waited."""
        self.failure: OSError | None = None
        """Why a call could not be made. The agent may catch the exception, but it is not the agent's."""

    @asynccontextmanager
    async def call(
        self, call: SandboxCall, pack: Callable[[Path], None] | None = None
    ) -> AsyncIterator[tuple[CallReply, Path]]:
        """Give the reply, and the file that came with it. `pack` writes the file that goes with the call."""
        name = uuid4().hex[:16]
        asked, sent = Path(CALLS, f"{name}.json"), Path(CALLS, f"{name}.data")
        answered, received = Path(REPLIES, f"{name}.json"), Path(REPLIES, f"{name}.data")
        try:
            if pack:
                await asyncio.to_thread(pack, sent)
            self._write(asked, json.dumps(call))
            reply = await _wait_for(answered)
            if "error" in reply:
                raise RuntimeError(reply["error"])
            yield reply, received
        finally:
            for path in (asked, sent, answered, received) if time.monotonic() < self.deadline else ():
                path.unlink(missing_ok=True)

    def _write(self, path: Path, text: str) -> None:
        try:
            (draft := path.with_suffix(".draft")).write_text(text)
            draft.rename(path)
        except OSError as error:
            self.failure = error
            raise


async def _wait_for(path: Path) -> CallReply:
    began = time.monotonic()
    while (reply := _read(path)) is None:  # noqa: ASYNC110 A file has no event to wait on.
        await asyncio.sleep(min(max((time.monotonic() - began) / 20, _POLL_SECONDS / 2), _LONGEST_POLL_SECONDS))
    return reply


def _read(path: Path) -> CallReply | None:
    # The engine unpacks a reply in place, so it can be seen half written.
    with suppress(OSError, ValueError):
        reply: CallReply = json.loads(path.read_bytes())
        return reply
    return None


def print_calls(*, follow: bool) -> None:
    """Print each call that has no reply. With `follow`, go on until a later worker's process takes over."""
    for earlier in Path(CALLS).glob("*.follower"):
        earlier.unlink(missing_ok=True)
    (own := Path(CALLS, f"{os.getpid()}.follower")).touch()
    known: set[str] = set()
    while own.name in (names := os.listdir(CALLS)):  # noqa: PTH208
        waiting = {name.removesuffix(".json") for name in names if name.endswith(".json")}
        for name in known - waiting:
            _print(CallEvent(id=name, call=None, age=0))
        for name in waiting - known:
            with suppress(FileNotFoundError):
                path = Path(CALLS, f"{name}.json")
                if _read(Path(REPLIES, path.name)) is None:
                    _print(
                        CallEvent(id=name, call=json.loads(path.read_bytes()), age=time.time() - path.stat().st_mtime)
                    )
        if not follow:
            return
        known = waiting
        time.sleep(_POLL_SECONDS)


def _print(event: CallEvent) -> None:
    print(json.dumps(event), flush=True)
