"""Model calls as the relay logged them, and how they are matched with the replies in a transcript."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from trialyard.formats.parsers.loose_json import as_datetime, count, money, parse, string, table
from trialyard.formats.transcripts.atif import StepMetrics, TrajectoryStep
from trialyard.formats.transcripts.usage import token_metrics

_TOKENS = ("input_tokens", "output_tokens", "cached_tokens", "cache_write_tokens")
_LONGEST_CALL = 86_400


@dataclass(frozen=True, eq=False)
class RelayedCall:
    start: datetime
    end: datetime
    model: str
    status: int | None
    error: str
    metrics: StepMetrics | None


def read_relayed(data: bytes) -> list[RelayedCall]:
    """Of `model_calls.jsonl`, without the calls that the relay made itself."""
    calls = []
    for line in data.decode(errors="replace").split("\n"):
        call = table(parse(line))
        if (end := as_datetime(call.get("time"))) and not call.get("control"):
            start = end - timedelta(seconds=min(money(call.get("seconds")) or 0, _LONGEST_CALL))
            metrics = token_metrics(*map(table(call, "tokens").get, _TOKENS))
            metrics = metrics and metrics.model_copy(update={"cost_usd": money(call.get("cost_usd"))})
            model, status, error = string(call.get("model")), count(call.get("status")), string(call.get("error"))
            calls.append(RelayedCall(start, end, model, status, error, metrics))
    return calls


def match(replies: Sequence[TrajectoryStep], calls: Sequence[RelayedCall]) -> dict[int, RelayedCall]:
    """By the `id` of a reply. They match by the size of the prompt, and the rest in order if there are as many."""
    answered = [call for call in calls if not call.error]
    by_prompt: dict[int | None, deque[RelayedCall]] = defaultdict(deque)
    # An agent may keep the start of a reply whose stream broke, and its tokens must not count twice.
    for call in [*answered, *(call for call in calls if call.error)]:
        by_prompt[call.metrics.prompt_tokens if call.metrics else None].append(call)
    matched = {}
    for reply in replies:
        if reply.metrics and reply.metrics.prompt_tokens and (same := by_prompt[reply.metrics.prompt_tokens]):
            matched[id(reply)] = same.popleft()
    taken = set(matched.values())
    other_replies = [id(reply) for reply in replies if id(reply) not in matched]
    other_calls = [call for call in answered if call not in taken]
    return matched | dict(
        zip(other_replies, other_calls, strict=True) if len(other_replies) == len(other_calls) else ()
    )
