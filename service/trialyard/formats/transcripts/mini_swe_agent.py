"""mini-swe-agent's trajectory file, which it writes anew, in place, after each step."""

from collections.abc import Iterator, Mapping

from trialyard.formats.parsers.json_stream import SpooledArray
from trialyard.formats.parsers.loose_json import Content, Object, as_text, money, read_document, string, table, tables
from trialyard.formats.transcripts.atif import FOR_AN_HOUR, StepMetrics, Trajectory
from trialyard.formats.transcripts.builder import AgentRun, Thread, TrajectoryBuilder, add_output
from trialyard.formats.transcripts.usage import token_metrics


def read(files: Mapping[str, Content], run: AgentRun) -> Trajectory | None:
    paths = sorted(files, key=lambda path: (len(path), path))
    documents = (read_document(path, files[path], ("messages", run.spool)) for path in paths)
    document = next((found for found in documents if _is_trajectory(found.root)), None)
    if document is None:
        return None
    info = table(document.root, "info")
    builder = TrajectoryBuilder(
        Thread(run),
        version=string(info.get("mini_version")),
        cost=money(table(info, "model_stats").get("instance_cost")),
        finished=document.whole and bool(info.get("exit_status")),
        notes=document.notes,
    )
    calls: list[str] = []
    for message in _messages(document.root):
        calls = _read_message(message, builder.main, calls)
    return builder.finish(run)


def _messages(root: Object) -> Iterator[Object]:
    listed = root.get("messages")
    return (item for item in (listed if isinstance(listed, SpooledArray) else ()) if isinstance(item, dict))


def _is_trajectory(root: Object) -> bool:
    return bool(table(root, "info", "model_stats")) or next(_messages(root), None) is not None


def _read_message(message: Object, thread: Thread, calls: list[str]) -> list[str]:
    """`calls` are the ids of the latest reply's calls. Return those after this message."""
    role, extra = message.get("role"), table(message, "extra")
    text, time = as_text(message.get("content", message.get("output"))), extra.get("timestamp")
    failed = bool(extra.get("returncode"))
    if role == "assistant":
        calls = _read_reply(message, table(extra, "response"), extra, thread)
    elif message.get("object") == "response":
        calls = _read_reply({}, message, extra, thread)
    elif role == "tool" or message.get("type") == "function_call_output":
        thread.answer(message.get("tool_call_id") or message.get("call_id"), text, time, failed=failed)
    elif response := table(extra, "response"):
        # A reply that could not be parsed was paid for, and is kept only inside the complaint about it.
        choices = tables(response.get("choices"))
        calls = _read_reply(table(choices[0], "message") if choices else {}, response, extra, thread)
        for call_id in calls or [""]:
            thread.answer(call_id, text, failed=True)
            text = ""
    elif role == "user" and thread.last_speaker == "agent":
        # Without tool calling, a command's output comes back as the user's words.
        thread.answer(next(iter(calls), None), text, time, failed=failed)
    elif role == "exit":
        thread.add_message("system", text or string(extra.get("exit_status")), time)
    else:
        thread.add_message("user" if role == "user" else "system", text, time)
    return calls


def _read_reply(message: Object, response: Object, extra: Object, thread: Thread) -> list[str]:
    turn, calls = thread.reply(extra.get("timestamp"), response.get("model")), []
    turn.add("text", as_text(message.get("content")))
    turn.add("reasoning", string(message.get("reasoning_content")))
    for call in tables(message.get("tool_calls")):
        function = table(call, "function")
        calls.append(thread.call(turn, call.get("id"), function.get("name"), function.get("arguments")))
    calls += [key for item in tables(response.get("output")) if (key := add_output(item, turn, thread))]
    if not calls:
        for action in tables(extra.get("actions")):
            calls.append(thread.call(turn, action.get("tool_call_id"), "bash", {"command": action.get("command")}))
    if metrics := _metrics(table(response, "usage")):
        turn.set_metrics(metrics.model_copy(update={"cost_usd": money(extra.get("cost"))}))
    return calls


def _metrics(usage: Object) -> StepMetrics | None:
    # Chat completions and the Responses API name the same counts differently.
    details = table(usage, "prompt_tokens_details") or table(usage, "input_tokens_details")
    return token_metrics(
        usage.get("prompt_tokens", usage.get("input_tokens")),
        usage.get("completion_tokens", usage.get("output_tokens")),
        details.get("cached_tokens"),
        usage.get("cache_creation_input_tokens") or details.get("cache_write_tokens"),
        table(details, "cache_creation_token_details").get(FOR_AN_HOUR),
    )
