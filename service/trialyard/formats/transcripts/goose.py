"""goose's stream-json output. Only its last line has tokens, so a run that was killed has none."""

import io
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, groupby
from typing import Any

from trialyard.formats.parsers.loose_json import Content, JsonLines, Object, as_text, money, string, table, tables
from trialyard.formats.transcripts.atif import Trajectory
from trialyard.formats.transcripts.builder import AgentRun, Thread, TrajectoryBuilder, Turn
from trialyard.formats.transcripts.usage import token_metrics

_USAGE = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_write_input_tokens")
_MAX_PARAGRAPH = 4_000_000


def read(files: Mapping[str, Content], run: AgentRun) -> Trajectory | None:
    logs = [JsonLines(path, files[path], run.spool.checkpoint) for path in sorted(files)]
    if len(logs) > 1:
        logs = [max(logs, key=lambda log: sum(1 for _ in _events(log)))]
    if not logs or not any(_events(log := logs[0])):
        return None
    builder = TrajectoryBuilder(Thread(run))
    latest_id, turn = "", None
    marked = any(table(line, "message", "metadata", "inference") for line in _events(log))
    for is_reply, group in groupby(_events(log), lambda line: _is_reply(table(line, "message"), marked)):
        if is_reply:
            fragments = (table(line, "message") for line in group)
            first = next(fragments)
            reply_id = string(first.get("id"))
            # A reply may go on after the result of its first call.
            if turn is None or not reply_id or reply_id != latest_id:
                model = table(first, "metadata", "inference").get("requestedModel")
                latest_id, turn = reply_id, builder.main.reply(first.get("created"), model)
            _read_reply(chain([first], fragments), turn, builder.main)
            builder.finished = False
        else:
            for line in group:
                _read_other(line, builder)
                builder.finished = line["type"] == "complete"
    builder.notes = log.notes
    return builder.finish(run)


def _events(log: JsonLines) -> Iterator[Object]:
    return (
        line
        for line in log
        if line["type"] in ("error", "complete") or (line["type"] == "message" and "role" in table(line, "message"))
    )


def _is_reply(message: Object, marked: bool) -> bool:
    # goose also speaks as the assistant, such as at its turn limit. Newer releases mark what a model said.
    metadata = table(message, "metadata")
    if message.get("role") != "assistant":
        return False
    has_call = any(item.get("type") == "toolRequest" for item in tables(message.get("content")))
    return has_call or bool(table(metadata, "inference")) or (not marked and metadata.get("agentVisible") is not False)


def _read_reply(fragments: Iterable[Object], turn: Turn, thread: Thread) -> None:
    # Text arrives a few characters at a time.
    text, reasoning = io.StringIO(newline=""), io.StringIO(newline="")

    def keep() -> None:
        turn.add("text", text.getvalue())
        turn.add("reasoning", reasoning.getvalue())

    for fragment in fragments:
        turn.mark_time(fragment.get("created"))
        for item in tables(fragment.get("content")):
            if item.get("type") == "text":
                text.write(string(item.get("text")))
            elif item.get("type") in ("thinking", "reasoning"):
                reasoning.write(string(item.get("thinking")) or string(item.get("text")))
            elif item.get("type") == "toolRequest":
                call = table(item, "toolCall", "value")
                thread.call(turn, item.get("id"), call.get("name"), call.get("arguments"))
        if text.tell() + reasoning.tell() > _MAX_PARAGRAPH:
            keep()
            text, reasoning = io.StringIO(newline=""), io.StringIO(newline="")
    keep()


def _read_other(line: Object, builder: TrajectoryBuilder) -> None:
    if line["type"] == "complete":
        builder.total = token_metrics(*(line.get(name) for name in _USAGE))
        builder.cost = money(line.get("cost_usd"))
    elif line["type"] == "error":
        builder.main.add_message("system", as_text(line.get("error")))
    else:
        message, said = table(line, "message"), []
        for item in tables(message.get("content")):
            if item.get("type") == "toolResponse":
                _read_result(item, message.get("created"), builder.main)
            else:
                said.append(item.get("message", item))
        is_user = message.get("role") == "user"
        builder.main.add_message("user" if is_user else "system", as_text(said), message.get("created"))


def _read_result(item: Object, time: Any, thread: Thread) -> None:
    result = table(item, "toolResult")
    value = table(result, "value")
    content = value.get("content") if value else result.get("value", result.get("error"))
    failed = result.get("status") == "error" or value.get("isError") is True
    thread.answer(item.get("id"), as_text(content), time, failed=failed)
