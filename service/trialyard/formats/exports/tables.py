"""Samples as CSV and as JSON Lines."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from pydantic_core import to_json

from trialyard.domain.attempts.usage import Tokens
from trialyard.domain.evaluations.evaluation import Evaluation, Sample
from trialyard.domain.values import shorten

# A spreadsheet runs a cell that starts with one of these. Where cells are split at semicolons, one starts there too.
_FORMULA = re.compile(r"(^|;)(?=[\t\r\n]|[\s\ufeff\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])|([\r\n])(?=[=+\-@])")
_MAX_CELL = 16_000
_COLUMNS = ("position", "task", "rollout", "state", "reward", "correct", "fault_kind", "fault_step", "fault_message")
_FROM_INFO = ("timed_out", "attempts", "duration_sec", "agent_sec", "started_at", "finished_at")
_IDS = ("task_digest", "trial_id", "trial_name", "trace_id")
# These come last, so that no other column moves.
_LAST = ("exit_code", "recorded_reward")


def json_lines(evaluation: Evaluation, samples: Iterable[Sample]) -> bytes:
    return b"".join(to_json({"evaluation_id": evaluation.id, **sample.model_dump()}) + b"\n" for sample in samples)


def csv_heading(evaluation: Evaluation) -> bytes:
    """Return the header row, after the byte order mark without which Excel misreads UTF-8."""
    rewards = [f"rewards.{key}" for key in _reward_keys(evaluation)]
    names = [*_COLUMNS, *_FROM_INFO, *Tokens.model_fields, "cost_usd", *rewards, *_IDS, "evaluation_id", *_LAST]
    return "\ufeff".encode() + _rows([names]).replace(b'"position"', b"position", 1)


def csv_rows(evaluation: Evaluation, samples: Iterable[Sample]) -> bytes:
    keys = _reward_keys(evaluation)
    return _rows(_row(sample, keys, evaluation) for sample in samples)


def _reward_keys(evaluation: Evaluation) -> list[str]:
    """Return the keys that get a column. The key `reward` has one already, unless another is the headline."""
    return [key for key in evaluation.metrics.sub_rewards if key != "reward" or evaluation.pin.reward_key]


def _row(sample: Sample, keys: list[str], evaluation: Evaluation) -> list[object]:
    info = sample.info.model_dump(mode="json", include={"state", "fault", "usage", *_FROM_INFO, *_IDS, *_LAST})
    fault, usage = info["fault"] or {}, info["usage"] or {}
    return [
        *(sample.position, sample.task, sample.rollout, info["state"], sample.reward, sample.correct),
        *map(fault.get, ("kind", "step", "message")),
        *map(info.get, _FROM_INFO),
        *map((usage.get("tokens") or {}).get, Tokens.model_fields),
        usage.get("cost_usd"),
        *map((sample.rewards or {}).get, keys),
        *map(info.get, _IDS),
        str(evaluation.id),
        *map(info.get, _LAST),
    ]


def _rows(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows([list(map(_cell, row)) for row in rows])
    return text.getvalue().encode()


def _cell(value: object) -> object:
    if isinstance(value, bool):
        return str(value).lower()
    return _FORMULA.sub(r"\g<0>'", shorten(value, _MAX_CELL)) if isinstance(value, str) else value
