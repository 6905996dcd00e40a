"""The request bodies that create an evaluation on a Gateway host, add its samples and finalize it."""

from collections.abc import Sequence
from datetime import UTC, datetime
from uuid import uuid5

from pydantic import JsonValue

from trialyard.deliveries.forwarding.host import encode
from trialyard.domain.destinations import FORWARDED
from trialyard.domain.evaluations.evaluation import Evaluation, EvaluationState, Origin, Sample
from trialyard.formats.gateway.samples import metrics_to_wire, to_wire

BATCH = 100
# Under the 1 MiB that nginx allows by default.
_BATCH_BYTES = 900_000


def create_body(evaluation: Evaluation, version_id: str, started_at: datetime, restarts: int) -> dict[str, object]:
    pin, metrics = evaluation.pin, evaluation.metrics
    ours = {
        "evaluationId": str(evaluation.id),
        "name": evaluation.name,
        "origin": evaluation.origin,
        "state": evaluation.state,
        "digest": pin.benchmark.digest,
        "policy": pin.policy,
        "rewardKey": pin.reward_key,
        "foreignTasks": metrics.foreign_tasks,
    }
    known = {
        "model": pin.model and str(pin.model),
        "numExamples": metrics.tasks,
        # Where tasks have unequal numbers of samples, a host would count the difference as lost.
        "rolloutsPerExample": pin.rollouts if metrics.tasks * pin.rollouts == metrics.n else None,
    }
    return {
        "versionId": version_id,
        "idempotencyKey": f"{FORWARDED}{evaluation.id}" + (f"-{restarts}" if restarts else ""),
        "startedAt": _timestamp(started_at),
        "metadata": {"agent": pin.agent.name, "agentVersion": pin.agent.version, "trialyard": ours},
        **{key: value for key, value in known.items() if value},
    }


def samples_body(evaluation: Evaluation, samples: Sequence[Sample], host_id: str) -> tuple[str, int]:
    """Return a body with as many of the samples as fit, and the position of the last of them."""
    taken: list[dict[str, JsonValue]] = []
    size = 0
    for sample in samples:
        wire = _sample(evaluation, sample, host_id)
        if (size := size + len(encode(wire))) > _BATCH_BYTES and taken:
            break
        taken.append(wire)
    return encode({"samples": taken}), samples[len(taken) - 1].position


def status_of(evaluation: Evaluation) -> str:
    """Return the host's status. It has none for cancelled, and `COMPLETED` would pass off a part as the whole."""
    return "COMPLETED" if evaluation.state is EvaluationState.COMPLETED else "FAILED"


def finalize_body(evaluation: Evaluation, finished_at: datetime) -> dict[str, object]:
    cost = evaluation.metrics.cost_usd
    return {
        "status": status_of(evaluation),
        "metrics": metrics_to_wire(evaluation),
        "completedAt": _timestamp(finished_at),
        **({"cost": {"totalUsd": cost}} if cost else {}),
    }


def as_forwarded(evaluation: Evaluation, sample: Sample) -> Sample:
    """Give a new trace id to a sample that a retry kept. The host may have the old one under the earlier evaluation."""
    info = sample.info
    is_kept = evaluation.origin is Origin.JOB and info.finished_at and info.finished_at < evaluation.created_at
    if not (is_kept and info.trace_id):
        return sample
    own = info.model_copy(update={"trace_id": uuid5(evaluation.id, info.trace_id).hex})
    return sample.model_copy(update={"info": own})


def _sample(evaluation: Evaluation, sample: Sample, host_id: str) -> dict[str, JsonValue]:
    wire, pin = to_wire(as_forwarded(evaluation, sample)), evaluation.pin
    ours: dict[str, JsonValue] = {"agent": pin.agent.name}
    if pin.model:
        ours["model"] = str(pin.model)
    if sample.info.trace_id:
        ours["sessionId"] = f"{host_id}:{sample.task}:{sample.rollout}"
    info = wire.get("info")
    return wire | {"info": ours | (info if isinstance(info, dict) else {})}


def _timestamp(time: datetime) -> str:
    return time.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
