"""mini-swe-agent's trajectory file, which it writes anew, in place, after each step."""

from collections.abc import Mapping

from trialyard.formats.transcripts.atif import FOR_AN_HOUR, Metrics, Trajectory
from trialyard.formats.transcripts.draft import Draft, Run, Thread
from trialyard.formats.transcripts.fields import money, prose, string, table, tables
from trialyard.formats.transcripts.loose_json import Object, read_document
from trialyard.formats.transcripts.metering import metered
from trialyard.formats.transcripts.responses import add_output


def read(files: Mapping[str, bytes], run: Run) -> Trajectory | None:
    documents = (read_document(path, files[path]) for path in sorted(files, key=lambda path: (len(path), path)))
    document = next((found for found in documents if _is_trajectory(found.root)), None)
    if document is None:
        return None
    info, messages = table(document.root, "info"), tables(document.root.get("messages"))
    draft = Draft(
        version=string(info.get("mini_version")),
        cost=money(table(info, "model_stats").get("instance_cost")),
        finished=document.whole and bool(info.get("exit_status")),
        notes=document.notes,
    )
    for message in messages:
        _read_message(message, draft.main)
    return draft.finish(run)


def _is_trajectory(root: Object) -> bool:
    return bool(tables(root.get("messages")) or table(root, "info", "model_stats"))


def _read_message(message: Object, thread: Thread) -> None:
    role, extra = message.get("role"), table(message, "extra")
    text, time = prose(message.get("content", message.get("output"))), extra.get("timestamp")
    failed = bool(extra.get("returncode"))
    if role == "assistant":
        _read_reply(message, table(extra, "response"), extra, thread)
    elif message.get("object") == "response":
        _read_reply({}, message, extra, thread)
    elif role == "tool" or message.get("type") == "function_call_output":
        thread.answer(message.get("tool_call_id") or message.get("call_id"), text, time, failed=failed)
    elif response := table(extra, "response"):
        # A reply that could not be parsed was paid for, and is kept only inside the complaint about it.
        choices = tables(response.get("choices"))
        _read_reply(table(choices[0], "message") if choices else {}, response, extra, thread)
        for call_id in list(thread.turns[-1].calls) or [""]:
            thread.answer(call_id, text, failed=True)
            text = ""
    elif role == "user" and thread.turns and (last := thread.turns[-1]).source == "agent":
        # Without tool calling, a command's output comes back as the user's words.
        thread.answer(next(iter(last.calls), None), text, time, failed=failed)
    elif role == "exit":
        thread.say("system", text or string(extra.get("exit_status")), time)
    else:
        thread.say("user" if role == "user" else "system", text, time)


def _read_reply(message: Object, response: Object, extra: Object, thread: Thread) -> None:
    turn = thread.reply(extra.get("timestamp"), response.get("model"))
    turn.text.append(prose(message.get("content")))
    turn.reasoning.append(string(message.get("reasoning_content")))
    for call in tables(message.get("tool_calls")):
        function = table(call, "function")
        thread.call(turn, call.get("id"), function.get("name"), function.get("arguments"))
    for item in tables(response.get("output")):
        add_output(item, turn, thread)
    if not turn.calls:
        for action in tables(extra.get("actions")):
            thread.call(turn, action.get("tool_call_id"), "bash", {"command": action.get("command")})
    if metrics := _metrics(table(response, "usage")):
        turn.metrics = metrics.model_copy(update={"cost_usd": money(extra.get("cost"))})


def _metrics(usage: Object) -> Metrics | None:
    """Chat completions and the Responses API name the same counts differently."""
    details = table(usage, "prompt_tokens_details") or table(usage, "input_tokens_details")
    return metered(
        usage.get("prompt_tokens", usage.get("input_tokens")),
        usage.get("completion_tokens", usage.get("output_tokens")),
        details.get("cached_tokens"),
        usage.get("cache_creation_input_tokens") or details.get("cache_write_tokens"),
        table(details, "cache_creation_token_details").get(FOR_AN_HOUR),
    )
