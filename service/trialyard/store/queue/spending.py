"""What an attempt's dealings with its provider do to its job: spend, throttle and halt.

`committed_usd` is what ended attempts were charged plus what running ones are allowed. Every caller
holds the lock on the job's row.
"""

from uuid import UUID

from trialyard.domain.attempts.record import AttemptRecord
from trialyard.domain.faults import Fault
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import Record, Session

# Without a limit for each trial, money is handed out in slices that shrink as it runs out.
_SLICE = 0.02
_LEAST_SLICE = 0.001
_TOLERANCE = 1e-9
CAN_AFFORD_ONE = f"""(max_cost_usd IS NULL
    OR max_cost_usd - committed_usd >= coalesce(max_trial_cost_usd - {_TOLERANCE}, {_TOLERANCE}))"""
# A wrong key or model, or no credit. Other rejections may be one task's doing.
_HALTS_AT_ONCE = (401, 402, 404)
_REJECTIONS_IN_A_ROW = 3
_FALSE_STARTS_IN_A_ROW = 10


def allowances(job: Record, wanted: int) -> list[float | None]:
    """For as many of `wanted` attempts as the job can afford."""
    if job.max_cost_usd is None:
        return [job.max_trial_cost_usd] * wanted
    granted: list[float | None] = []
    left = job.max_cost_usd - job.committed_usd
    while len(granted) < wanted and left >= (job.max_trial_cost_usd or 2 * _TOLERANCE) - _TOLERANCE:
        granted.append(allowance := job.max_trial_cost_usd or _slice(job.max_cost_usd, left))
        left -= allowance
    return granted


def _slice(limit: float, left: float) -> float:
    return min(max(_SLICE * left, _LEAST_SLICE * limit), left)


async def top_up(session: Session, job: Record, attempt: Record, spent: float) -> float | None:
    """The attempt's new allowance. If there is no money left, None, and the job is cancelled."""
    if attempt.allowance_usd > spent:
        return float(attempt.allowance_usd)
    left = job.max_cost_usd - job.committed_usd - (spent - attempt.allowance_usd)
    if left < _TOLERANCE:
        await halt(session, job.id, "spend")
        return None
    allowance = spent + _slice(job.max_cost_usd, left)
    await session.all(
        """WITH raised AS (UPDATE attempts SET allowance_usd = :allowance WHERE id = :attempt)
           UPDATE jobs SET committed_usd = committed_usd + :more WHERE id = :job""",
        allowance=allowance,
        more=allowance - attempt.allowance_usd,
        attempt=attempt.id,
        job=job.id,
    )
    return allowance


async def settle(session: Session, job_id: UUID, record: AttemptRecord, allowance: float | None) -> None:
    """After the attempt's trial has been counted."""
    usage, fault = record.usage, record.outcome.own_fault if record.outcome else None
    job = await session.one(
        """UPDATE jobs SET committed_usd = committed_usd + :change, unpriced = unpriced OR :unpriced,
               priced_usd = coalesce(priced_usd + :cost, :cost, priced_usd),
               refusals = CASE WHEN :refused THEN refusals + 1 WHEN :served THEN 0 ELSE refusals END,
               throttle = CASE
                   WHEN :limited THEN greatest(least(throttle, running + 1) / 2, 1)
                   WHEN :unhindered THEN nullif(least(coalesce(throttle + 1, total), total), total)
                   ELSE throttle END
           WHERE id = :job RETURNING refusals""",
        job=job_id,
        change=0 if allowance is None else record.charge(allowance) - allowance,
        cost=usage.cost_usd if usage else None,
        unpriced=usage is not None and usage.cost_usd is None,
        refused=(fault is not None and fault.is_rejection) or record.agent_failed_to_start,
        served=record.standing is not None and record.standing.succeeded > 0,
        limited=fault is not None and fault.is_rate_limit,
        unhindered=fault is None and usage is not None and not usage.rate_limited_calls,
    )
    if fault and _halts(fault, job.refusals):
        await halt(session, job_id, "provider")
    elif record.agent_failed_to_start and job.refusals >= _FALSE_STARTS_IN_A_ROW:
        await halt(session, job_id, "agent")
    await session.all(
        f"""UPDATE jobs SET cancel_reason = 'spend'
            WHERE id = :job AND NOT cancel_requested AND queued > 0 AND running = 0 AND NOT {CAN_AFFORD_ONE}""",
        job=job_id,
    )


def _halts(fault: Fault, refusals: int) -> bool:
    is_about_job = fault.limit == "lasting" or fault.key_refused or fault.status in _HALTS_AT_ONCE
    return fault.is_rejection and (is_about_job or refusals >= _REJECTIONS_IN_A_ROW)


async def halt(session: Session, job_id: UUID, reason: str) -> None:
    await session.all(
        "UPDATE jobs SET cancel_reason = :reason WHERE id = :job AND NOT cancel_requested AND queued + running > 0",
        job=job_id,
        reason=reason,
    )
    await session.notify(notifier.CANCEL, notifier.HARVEST)
