"""Output items of OpenAI's Responses API, which both Codex and mini-swe-agent log."""

from typing import Any

from trialyard.formats.transcripts.draft import Thread, Turn
from trialyard.formats.transcripts.fields import prose, string
from trialyard.formats.transcripts.loose_json import Object


def is_output(item: Object) -> bool:
    kind = string(item.get("type"))
    return kind == "reasoning" or kind.endswith("_call") or (kind == "message" and item.get("role") == "assistant")


def add_output(item: Object, turn: Turn, thread: Thread, time: Any = None) -> str | None:
    """Return the id of the call, if the item is one."""
    turn.reaches(time)
    kind = string(item.get("type"))
    if kind == "message":
        turn.add("text", prose(item.get("content")))
    elif kind == "reasoning":
        turn.add("reasoning", prose(item.get("content")) or prose(item.get("summary")))
    elif kind.endswith("_call"):
        name = string(item.get("name")) or kind.removesuffix("_call")
        # Two MCP servers may each have a tool of one name.
        if (space := string(item.get("namespace"))).startswith("mcp__"):
            name = f"{space.removesuffix('__')}__{name}"
        given = next((item[key] for key in ("arguments", "input", "action") if key in item), None)
        return thread.call(turn, item.get("call_id") or item.get("id"), name, given, time)
    return None
