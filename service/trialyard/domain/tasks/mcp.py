"""MCP servers, which an agent is told about and connects to by itself."""

import re
from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import partial
from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from trialyard.domain.faults import TaskError
from trialyard.domain.tasks.variables import describe_missing, looks_like_credential
from trialyard.domain.values import Text, Value

# Unlike in an env table, a template may sit inside other text: "Bearer ${TOKEN}".
# A default ends at the next template, or each unclosed one would be searched to the end of the text.
_TEMPLATE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)(?::-((?:(?!\$\{)[^}])*+))?\}")


class Transport(StrEnum):
    """How an agent talks to an MCP server."""

    STDIO = "stdio"
    SSE = "sse"
    HTTP = "streamable-http"


def _transport(spelled: object) -> object:
    return Transport.HTTP if spelled in ("http", "streamable_http") else spelled


def _filled(text: str, known: Mapping[str, str]) -> str:
    return _TEMPLATE.sub(lambda found: known.get(found[1], found[2] or ""), text)


class McpServer(Value):
    """An MCP server that the agent can use. Its URL, headers and variables may hold `${VAR}` templates."""

    name: Annotated[Text, Field(min_length=1, max_length=128)]
    transport: Annotated[Transport, BeforeValidator(_transport)] = Transport.SSE
    url: Text | None = None
    headers: dict[Text, Text] = Field(default_factory=dict)
    command: Text | None = None
    args: list[Text] = Field(default_factory=list)
    env: dict[Text, Text] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.transport is Transport.STDIO and (not self.command or self.headers):
            raise ValueError("a stdio server needs a command, and takes no headers")
        if self.transport is not Transport.STDIO and not (self.url or "").startswith(("http://", "https://", "${")):
            raise ValueError(f"a server with the transport {self.transport} needs an http or https url")
        in_url = re.findall(r"[?&]([\w-]+)=([^&]*)", self.url or "")
        in_url += [("the URL's password", found) for found in re.findall(r"^\w+://[^/@:]*:([^/]*)@", self.url or "")]
        for name, value in (*self.headers.items(), *self.env.items(), *in_url):
            defaults = [default for _, default in _TEMPLATE.findall(value)]
            if value and looks_like_credential(name) and (not defaults or any(defaults)):
                raise ValueError(
                    f"{name} looks like a credential, so it must be a ${{VAR}}, with no default, that a secret fills"
                )
        return self

    def host(self, known: Mapping[str, str]) -> str | None:
        try:
            return urlsplit(_filled(self.url or "", known)).hostname
        except ValueError:
            return None

    @property
    def required_names(self) -> set[str]:
        texts = [self.url or "", *self.headers.values(), *self.env.values()]
        return {found[1] for text in texts for found in _TEMPLATE.finditer(text) if found[2] is None}

    def resolve(self, known: Mapping[str, str]) -> Self:
        """Fill in the templates, except in `args`, so that no secret is ever on a command line."""
        if missing := sorted(self.required_names - known.keys()):
            raise TaskError(describe_missing(missing))
        fill = partial(_filled, known=known)
        headers, env = ({name: fill(value) for name, value in each.items()} for each in (self.headers, self.env))
        return self.model_copy(update={"url": self.url and fill(self.url), "headers": headers, "env": env})


class RequestedMcpServer(McpServer):
    """An MCP server in a job request. Unknown fields are refused."""

    model_config = ConfigDict(extra="forbid")


def merge(*sources: Iterable[McpServer]) -> list[McpServer]:
    """Join lists of servers. A later server replaces an earlier one of the same name."""
    return list({server.name: server for source in sources for server in source}.values())
