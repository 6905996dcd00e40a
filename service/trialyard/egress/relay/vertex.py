"""Rewrites calls in Gemini's API and in Messages for Vertex AI, which has the same bodies at other paths."""

import re
from typing import Any

from ..commands import ModelConfig

MODEL_NAME = r"\w[\w.@-]*"
COUNT_TOKENS = "/publishers/anthropic/models/count-tokens:rawPredict"
# Later versions of Messages have the same name on Vertex AI as at Anthropic.
_VERSIONS = dict.fromkeys(("", "2023-06-01"), "vertex-2023-10-16")


def to_vertex(route: str, document: dict[str, Any], version: str, config: ModelConfig) -> tuple[str, dict[str, Any]]:
    """Return Vertex AI's route and body for a call. `version` is its anthropic-version header, if it has one.

    Raises ValueError if the model's name cannot be in a path.
    """
    if route.startswith("/models/"):
        return f"/publishers/google{route}", document
    if not route.startswith("/messages"):
        return route, document
    model = config["name"] if document.get("model") in config.get("aliases", []) else str(document.get("model"))
    if not re.fullmatch(MODEL_NAME, model, re.ASCII):
        raise ValueError(f"{model[:100]!r} is not the name of a model on Vertex AI")
    body = {key: value for key, value in document.items() if key != "model"}
    body["anthropic_version"] = _VERSIONS.get(version, version)
    if route.endswith("/count_tokens"):
        return COUNT_TOKENS, body | {"model": model}
    return f"/publishers/anthropic/models/{model}:{'streamRawPredict' if body.get('stream') else 'rawPredict'}", body
