"""A TOOL span for each call that a task's world recorded in `state.json`."""

from collections.abc import Sequence

from openinference.semconv.trace import OpenInferenceSpanKindValues as Kind
from openinference.semconv.trace import SpanAttributes

from trialyard.domain.values import plural
from trialyard.formats.outputs.state_file import WorldCall
from trialyard.formats.parsers.loose_json import as_text
from trialyard.tracing.span_times import CallTimes, fill
from trialyard.tracing.span_tree import OK, Allowance, Moment, Node, failure


def add_world_calls(agent: Node, calls: Sequence[WorldCall], allowance: Allowance) -> None:
    """Under a span of their own, since a transcript may show the same calls from the agent's side."""
    if not calls:
        return
    kept = calls[: max(allowance.calls, 0)]
    clock = CallTimes(agent, [call.timestamp for call in kept])
    moments = fill(agent.start, [clock.read(call.timestamp) for call in kept], agent.end)
    group = Node("world", "audited calls", Kind.CHAIN, agent.start.assumed(), agent.end.assumed(), OK)
    for index, (call, moment) in enumerate(zip(kept, moments, strict=True)):
        group.calls.append(node := _node(index, call, moment, allowance.limit))
        allowance.charge(node)
    if left_out := len(calls) - len(kept):
        group.notes.append(f"Left out the last {plural(left_out, 'call')}: the trace is full.")
    agent.calls.append(group)


def _node(index: int, call: WorldCall, moment: Moment, limit: int) -> Node:
    name = call.tool if call.seq is None else f"{call.seq:02d} {call.tool}"
    node = Node(
        str(index), name, Kind.TOOL, moment, moment.assumed(), failure(as_text(call.error)) if call.error else OK
    )
    node.attributes = {
        SpanAttributes.TOOL_NAME: call.tool,
        "audit.seq": call.seq,
        "audit.args_hash": call.args_hash or None,
        "audit.result_hash": call.result_hash or None,
        "audit.at": as_text(call.timestamp) or None,
    }
    if call.arguments is not None or call.args_hash:
        node.show("input", {"args_hash": call.args_hash} if call.arguments is None else call.arguments, limit)
    if call.error:
        node.show("output", {"error": call.error}, limit)
    elif call.preview is not None or call.result_hash:
        node.show("output", {"result_hash": call.result_hash} if call.preview is None else call.preview, limit)
    return node
