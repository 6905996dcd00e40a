"""A scripted model in a container, and agents that are a line of curl."""

import json
import shlex
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from tests.support.engine import BASE_IMAGE, Engine
from tests.support.model_server import ModelServer
from tests.support.tasks import task

KEY = "sk-real-key-0123456789"
MODEL = "claude-sonnet-4-5"
# With the scripted 600 fresh, 400 cached and 50 output tokens, each call costs one dollar.
DOLLAR_A_CALL = {"input": 1000, "cached": 500, "output": 4000}


def call(faults="", model=MODEL, answer=None):
    body = json.dumps({"model": model, "messages": [{"role": "user", "content": "hello"}]})
    headers = f'-H "x-api-key: $ANTHROPIC_API_KEY" -H "x-script: {faults}"'
    headers += f" -H {shlex.quote(f'x-answer: {json.dumps(answer)}')}" if answer else ""
    return f"curl -sS -w ' status=%{{http_code}}\\n' $ANTHROPIC_BASE_URL/v1/messages {headers} -d '{body}'"


def own_agent(command, **request):
    return {"agent": "mine", "agent_command": command, "model": f"anthropic/{MODEL}"} | request


def scripted(script, **how):
    """For the agent FOLLOWS_INSTRUCTION, so that each task of one job can act otherwise."""
    return task(**how | {"files": {"instruction.md": f"{script}\n"} | how.get("files", {})})


FOLLOWS_INSTRUCTION = 'source "$TRIALYARD_INSTRUCTION"'


@dataclass(frozen=True)
class Models:
    """The scripted model server, in a container that sandboxes can reach."""

    engine: Engine
    port: str

    @property
    def url(self):
        return f"http://host.docker.internal:{self.port}"

    def fetch(self, path):
        url = f"http://127.0.0.1:{self.port}{path}"
        return self.engine.docker("run", "--rm", "--network=host", BASE_IMAGE, "curl", "-sS", url)

    def seen(self, mark=""):
        """The requests that hold `mark`."""
        requests = json.loads(self.fetch("/seen"))
        return [request for request in requests if mark in request["path"] + request["body"]]


@contextmanager
def scripted_models(engine):
    with engine.peer(0, KEY, script="model_server.py") as port:
        yield Models(engine, port)


@contextmanager
def loopback_model(certificate=None):
    with ModelServer(0, KEY, certificate, "127.0.0.1") as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
