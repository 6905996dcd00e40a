"""What an LLM span says, in the OpenInference conventions."""

from collections.abc import Sequence
from dataclasses import dataclass

from openinference.semconv.trace import MessageAttributes, SpanAttributes, ToolCallAttributes

from trialyard.domain.jobs.pins import PinnedModel
from trialyard.formats.parsers.loose_json import count, table
from trialyard.formats.transcripts.atif import ContentPart, StepMetrics, TrajectoryStep
from trialyard.formats.transcripts.usage import cache_writes
from trialyard.tracing.span_tree import Node

_MAX_LISTED = 40
# A span's messages together may be as long as this many values.
_VALUES_PER_SPAN = 4


@dataclass(frozen=True)
class Message:
    role: str
    content: str
    call_id: str | None = None
    name: str | None = None


def as_text(content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    return "\n".join(f"[{part.type} {part.source.path}]" if part.source else part.text or "" for part in content)


def name_model(node: Node, logged: str | None, pinned: PinnedModel | None) -> None:
    """Viewers look up prices by the name without its provider."""
    provider, name = (pinned.provider, logged or pinned.name) if pinned else (None, logged)
    if logged and "/" in logged and (not provider or logged.startswith(f"{provider}/")):
        provider, _, name = logged.partition("/")
    node.name = name or "model call"
    node.attributes |= {SpanAttributes.LLM_MODEL_NAME: name, SpanAttributes.LLM_PROVIDER: provider}


def add_usage(node: Node, metrics: StepMetrics) -> None:
    prompt, completion = metrics.prompt_tokens, metrics.completion_tokens
    extra = table(metrics.extra)
    node.attributes |= {
        SpanAttributes.LLM_TOKEN_COUNT_PROMPT: prompt,
        SpanAttributes.LLM_TOKEN_COUNT_COMPLETION: completion,
        SpanAttributes.LLM_TOKEN_COUNT_TOTAL: None if prompt is None or completion is None else prompt + completion,
        SpanAttributes.LLM_TOKEN_COUNT_PROMPT_DETAILS_CACHE_READ: metrics.cached_tokens,
        SpanAttributes.LLM_TOKEN_COUNT_PROMPT_DETAILS_CACHE_WRITE: cache_writes(metrics),
        SpanAttributes.LLM_TOKEN_COUNT_COMPLETION_DETAILS_REASONING: count(extra.get("reasoning_output_tokens")),
        SpanAttributes.LLM_COST_TOTAL: metrics.cost_usd,
        # Where Langfuse and Gateway hosts look for it.
        "gen_ai.usage.cost": metrics.cost_usd,
    }


def add_input(node: Node, messages: Sequence[Message], limit: int) -> None:
    """Only what is new since the call before: the whole prompt on every span would grow with the square."""
    if not messages:
        return
    if (left_out := len(messages) - _MAX_LISTED) > 0:
        messages = [Message("system", f"[… {left_out:,} messages cut …]"), *messages[left_out:]]
        node.mark_cut()
    share = min(limit, limit * _VALUES_PER_SPAN // len(messages))
    for index, message in enumerate(messages):
        prefix = f"{SpanAttributes.LLM_INPUT_MESSAGES}.{index}."
        node.attributes[prefix + MessageAttributes.MESSAGE_ROLE] = message.role
        node.put(prefix + MessageAttributes.MESSAGE_CONTENT, message.content, share)
        for key, value in (
            (MessageAttributes.MESSAGE_TOOL_CALL_ID, message.call_id),
            (MessageAttributes.MESSAGE_NAME, message.name),
        ):
            if value:
                node.put(prefix + key, value, share)
    node.show("input", [{"role": message.role, "content": message.content} for message in messages], limit)


def add_output(node: Node, step: TrajectoryStep, limit: int) -> None:
    text, calls = as_text(step.message), step.calls[:_MAX_LISTED]
    prefix = f"{SpanAttributes.LLM_OUTPUT_MESSAGES}.0."
    node.attributes[prefix + MessageAttributes.MESSAGE_ROLE] = "assistant"
    if step.reasoning_content:
        for index, (kind, words) in enumerate(
            [("reasoning", step.reasoning_content), ("text", text)][: 1 + bool(text)]
        ):
            part = f"{prefix}{MessageAttributes.MESSAGE_CONTENTS}.{index}.message_content."
            node.attributes[part + "type"] = kind
            node.put(part + "text", words, limit)
    elif text:
        node.put(prefix + MessageAttributes.MESSAGE_CONTENT, text, limit)
    for index, call in enumerate(calls):
        share = min(limit, limit * _VALUES_PER_SPAN // len(calls))
        listed = f"{prefix}{MessageAttributes.MESSAGE_TOOL_CALLS}.{index}."
        node.put(listed + ToolCallAttributes.TOOL_CALL_ID, call.tool_call_id, share)
        node.put(listed + ToolCallAttributes.TOOL_CALL_FUNCTION_NAME, call.function_name, share)
        node.put(listed + ToolCallAttributes.TOOL_CALL_FUNCTION_ARGUMENTS_JSON, call.arguments, share)
    if len(calls) < len(step.calls):
        node.mark_cut()
    asked = [{"name": call.function_name, "input": call.arguments} for call in step.calls]
    node.show("output", {"text": text, "tool_calls": asked} if asked else text, limit)
