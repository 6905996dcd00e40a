"""Calls a model with LiteLLM, for each line of JSON on stdin: its `env`, `model` and `relay`. Prints the answers."""

import asyncio
import json
import os
import sys
from urllib.parse import urlsplit

allowed = []
TOOL = {"type": "function", "function": {"name": "bash", "parameters": {"type": "object", "properties": {}}}}


def refuse_other_addresses(event, arguments):
    """LiteLLM would otherwise call a provider's real address, if it did not read the variable that it was given."""
    address = {"socket.connect": arguments[1:2], "socket.getaddrinfo": [arguments[:2]]}.get(event)
    if address and tuple(address[0][:2]) not in allowed:
        raise PermissionError(f"{address[0]} is not the relay")


def answers(litellm, model):
    asked = {"model": model, "messages": [{"role": "user", "content": "hello"}], "max_retries": 0}
    # mini-swe-agent calls as the first does, and terminus-2 as the last.
    yield litellm.completion(**asked, tools=[TOOL], drop_params=True).choices[0].message.content
    chunks = litellm.completion(**asked, stream=True)
    yield "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
    yield asyncio.run(litellm.acompletion(**asked)).choices[0].message.content


def main():
    sys.addaudithook(refuse_other_addresses)
    import litellm

    litellm.suppress_debug_info = True
    own = dict(os.environ)
    for case in map(json.loads, sys.stdin):
        os.environ.clear()
        os.environ.update(own | case["env"])
        allowed[:] = [("127.0.0.1", urlsplit(case["relay"]).port)]
        try:
            print(json.dumps(list(answers(litellm, case["model"]))), flush=True)
        except Exception as error:
            print(json.dumps(repr(error)), flush=True)


if __name__ == "__main__":
    main()
