"""Samples and metrics as the Gateway protocol spells them."""

from pydantic import JsonValue

from trialyard.domain.evaluations.evaluation import Evaluation, EvaluationState, Sample

FILED_TEXTS = ("exampleId", "prompt", "completion", "answer")
"""The keys of `SampleInfo.filed`, beside `info`."""


def to_wire(sample: Sample) -> dict[str, JsonValue]:
    """An ungraded sample has no `reward`, `score` or `correct` at all."""
    filed = sample.info.filed or {}
    wire: dict[str, JsonValue] = {
        "exampleId": sample.task,
        "task": sample.task,
        "rolloutIndex": sample.rollout,
        **{key: filed[key] for key in FILED_TEXTS if key in filed},
        "reward": sample.reward,
        "score": sample.reward,
        "correct": sample.correct,
        "rewards": _sub_rewards(sample.rewards or {}),
        "info": _info(sample),
    }
    return _present(wire)


def metrics_to_wire(evaluation: Evaluation) -> dict[str, JsonValue]:
    metrics = evaluation.metrics
    error = "The run was cancelled" if evaluation.state is EvaluationState.CANCELLED else None
    return {
        "n": metrics.n,
        "failed": metrics.n - metrics.graded,
        "avg_reward": metrics.avg_reward,
        "metrics": _sub_rewards(metrics.sub_rewards),
        **_present({"error": evaluation.error or error}),
    }


def _info(sample: Sample) -> dict[str, JsonValue]:
    info = sample.info
    theirs = (info.filed or {}).get("info")
    cause = info.fault.message if info.fault else f"The trial was {info.state}"
    ours: dict[str, JsonValue] = {
        "trialName": info.trial_name or (str(info.trial_id) if info.trial_id else None),
        "traceId": info.trace_id,
        "costUsd": info.usage.cost_usd if info.usage else None,
        "startedAt": info.started_at.isoformat() if info.started_at else None,
        "finishedAt": info.finished_at.isoformat() if info.finished_at else None,
        "error": cause if sample.reward is None else None,
        "faultKind": info.fault.kind.value if info.fault else None,
    }
    return (theirs if isinstance(theirs, dict) else {}) | _present(ours)


def _sub_rewards(rewards: dict[str, float]) -> dict[str, JsonValue]:
    return {name: value for name, value in rewards.items() if name != "reward"}


def _present(fields: dict[str, JsonValue]) -> dict[str, JsonValue]:
    return {key: value for key, value in fields.items() if value is not None}
