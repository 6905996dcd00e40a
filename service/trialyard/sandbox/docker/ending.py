"""Tells a container that was ended from inside from one that the engine or an operator ended.

The exit code cannot: it is 137 after `docker kill`, an engine restart and an agent's `kill -9` alike.
"""

import json
from datetime import datetime
from typing import Any

import anyio

from trialyard.sandbox.docker.calls import log_tail
from trialyard.sandbox.docker.client import EngineClient
from trialyard.sandbox.protocol import SandboxEndedError
from trialyard.sandbox.startup import SIGNALLED

_EVENT_TRIES = 5


async def explain_ending(client: EngineClient, found: dict[str, Any] | None, lifetime: float) -> SandboxEndedError:
    if found is None:
        return SandboxEndedError("the container is gone from the engine", from_inside=False)
    state = found["State"]
    # Not from its start: with services, the time runs while it waits for them.
    created, finished = map(datetime.fromisoformat, (found["Created"], state["FinishedAt"]))
    if (finished - created).total_seconds() >= lifetime - 1:
        return SandboxEndedError("the container reached the end of its lifetime", from_inside=False)
    events = await _events(client, found["Id"], created)
    # An engine that restarted has forgotten its events, and every kill through the API leaves one.
    if "die" not in events or "kill" in events:
        return SandboxEndedError("the container was stopped from outside, or its engine restarted", from_inside=False)
    if state["OOMKilled"] and not found["HostConfig"].get("Memory"):
        return SandboxEndedError("the engine's machine ran out of memory", from_inside=False)
    if state["OOMKilled"]:
        return SandboxEndedError("the container ran out of memory", from_inside=True, out_of_memory=True)
    message = f"the container's main process ended with code {state['ExitCode']}"
    message += "\n" + await log_tail(client, found["Id"])
    return SandboxEndedError(message.strip(), from_inside=True)


async def explain_service(client: EngineClient, found: dict[str, Any] | None) -> str | None:
    """Health checks soon push a service's events out. But no agent can signal it, so here the exit code tells."""
    if found is None:
        raise SandboxEndedError("is gone from the engine", from_inside=False)
    if (state := found["State"])["Running"]:
        return None
    if state["OOMKilled"] and found["HostConfig"].get("Memory"):
        return "ran out of memory"
    created = datetime.fromisoformat(found["Created"])
    if state["ExitCode"] in SIGNALLED or "kill" in await _events(client, found["Id"], created, tries=1):
        raise SandboxEndedError("was stopped from outside, or its machine ran out of memory", from_inside=False)
    return f"ended with code {state['ExitCode']}" if state["ExitCode"] else None


async def _events(client: EngineClient, container_id: str, since: datetime, tries: int = _EVENT_TRIES) -> set[str]:
    filters = json.dumps({"container": [container_id], "event": ["die", "kill"]})
    actions: set[str] = set()
    # The event can trail the change of state.
    for number in range(tries):
        await anyio.sleep(0.1 * number)
        async with client.call("list events") as docker:
            # By the engine's own clock: an `until` in its future would keep the call open.
            until = datetime.fromisoformat((await docker.system.info())["SystemTime"])
            params = {"since": f"{since.timestamp():.6f}", "until": f"{until.timestamp():.6f}", "filters": filters}
            async with client.stream("list events", "events", params) as response:
                actions = {json.loads(line)["Action"] for line in (await response.read()).splitlines()}
        if "die" in actions:
            break
    return actions
