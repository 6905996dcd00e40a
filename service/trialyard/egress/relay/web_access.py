"""Finds what in a call to a model would have the provider reach the web for the agent."""

import re
from collections.abc import Iterable
from typing import Any

from .documents import tables

_TOOLS = re.compile(
    r"(openrouter:)?web(_(search|fetch)\w*)?|mcp(_toolset)?|nova_grounding|google_?(search|maps)\w*|url_?context",
    re.IGNORECASE,
)
_MODELS = re.compile(r":online|search|sonar")
_FIELDS = ("web_search_options", "mcp_servers")
# The keys that lead to a message's attachments, and not to the arguments of the agent's own tools.
_TO_ATTACHMENTS = (
    "messages",
    "contents",
    "content",
    "parts",
    "output",
    "source",
    "image_url",
    "file",
    "fileData",
    "file_data",
)
_ADDRESSES = ("url", "image_url", "file_url", "file_data", "fileUri", "file_uri")


def web_access(document: dict[str, Any], tools: Iterable[str], other_models: Iterable[str]) -> str | None:
    """Return the name of the first such tool, model, field or address, if the call has one."""
    plugins = [str(plugin.get("id")) for plugin in tables(document.get("plugins"))]
    found = [
        *filter(_TOOLS.fullmatch, (*tools, *plugins)),
        *filter(_MODELS.search, other_models),
        *(field for field in _FIELDS if document.get(field) not in (None, [])),
    ]
    return found[0] if found else _address_in([document, *tables(document.get("input"))])


def _address_in(pending: list[Any]) -> str | None:
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += item
        elif isinstance(item, dict):
            for value in map(item.get, _ADDRESSES):
                if isinstance(value, str) and value.lstrip().lower().startswith(("http:", "https:")):
                    return value
            pending += filter(None, map(item.get, _TO_ATTACHMENTS))
    return None
