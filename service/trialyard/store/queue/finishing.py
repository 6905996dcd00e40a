"""Ends an attempt, and then ends its trial and queues the harvest, or queues the trial again."""

from trialyard.domain.attempts.policy import TrialState, backoff
from trialyard.domain.attempts.record import AttemptRecord
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import CHANNEL, Session, as_json
from trialyard.store.queue import spending
from trialyard.store.queue.leases import FENCE, Lease, LeaseLostError

# A full disk is not the trial's doing, unless it is always full when this trial is there.
_FREE_FOR_FULL_DISK = 5
# With the back-off between them, about an hour of being rate-limited.
_FREE_FOR_RATE_LIMIT = 20

_COUNTS = ", ".join(
    f"{state} = {state} + (next.state = '{state}')::integer" for state in TrialState if state is not TrialState.RUNNING
)
# One statement, because every worker of the job waits for as long as its row is locked. The harvester is
# rung only for the job's end: until then it does better with the batches that its polling finds.
_FINISH = f"""WITH job AS (SELECT max_attempts, cancel_requested FROM jobs WHERE id = :job FOR NO KEY UPDATE),
    ended AS (
        UPDATE attempts SET finished_at = clock_timestamp(), record = CAST(:record AS json)
        WHERE {FENCE} AND EXISTS (SELECT FROM job) RETURNING number, allowance_usd),
    moved AS (DELETE FROM log_chunks WHERE attempt_id = :attempt AND :log_in_blob AND EXISTS (SELECT FROM ended)),
    next AS (
        SELECT free, CASE
                WHEN :retryable AND cancel_requested THEN 'cancelled'
                WHEN :retryable AND number < max_attempts + free THEN 'queued'
                ELSE CAST(:state AS text) END AS state
        FROM job, ended,
            (SELECT free_attempts + (free_attempts < :most_free)::integer AS free
             FROM trials WHERE id = :trial) AS own),
    trial AS (
        UPDATE trials SET state = next.state, reward = :reward, rewards = CAST(:rewards AS json),
            fault = CASE WHEN next.state = :state THEN CAST(:fault AS json) END,
            finished_at = CASE WHEN next.state <> 'queued' THEN clock_timestamp() END,
            not_before = now() + make_interval(secs => :delay), free_attempts = free
        FROM next WHERE id = :trial),
    harvest AS (
        INSERT INTO outbox (kind, job_id, subject) SELECT 'harvest', :job, :trial FROM next WHERE state <> 'queued'),
    counted AS (
        UPDATE jobs SET running = running - 1, {_COUNTS} FROM next WHERE id = :job
        RETURNING concat_ws(' ',
            CASE WHEN running = 0 AND (queued = 0 OR cancel_requested) THEN '{notifier.HARVEST}' END,
            -- This trial's place, in the job's limit or on the engine, may be what another worker is waiting for.
            CASE WHEN json_array_length(sizes) > 0
                OR queued > 0 AND num_nonnulls(concurrency, throttle, max_cost_usd) > 0
                THEN '{notifier.WORK}' END) AS topics)
    SELECT allowance_usd, CASE WHEN topics <> '' THEN pg_notify('{CHANNEL}', topics) END FROM counted, ended"""


def spends(lease: Lease, record: AttemptRecord) -> bool:
    """If so, `finish_attempt` makes several statements, and needs a transaction."""
    return lease.has_allowance or record.usage is not None


async def finish_attempt(
    session: Session, lease: Lease, record: AttemptRecord, retry_delay: float, *, log_in_blob: bool
) -> None:
    outcome = record.outcome
    assert outcome is not None
    ended = await session.first(
        _FINISH,
        job=lease.job_id,
        trial=lease.trial_id,
        attempt=lease.attempt_id,
        epoch=lease.epoch,
        record=as_json(record),
        log_in_blob=log_in_blob,
        retryable=outcome.retryable,
        most_free=_most_free(record),
        state=outcome.state,
        reward=outcome.reward,
        rewards=as_json(outcome.rewards),
        fault=as_json(outcome.fault),
        delay=backoff(lease.number, retry_delay) + ((outcome.fault and outcome.fault.retry_after_sec) or 0),
    )
    if ended is None:
        raise LeaseLostError
    if spends(lease, record):
        await spending.settle(session, lease.job_id, record, ended.allowance_usd)


def _most_free(record: AttemptRecord) -> int:
    """How many attempts that end like this one do not count against `max_attempts`."""
    fault = record.outcome.fault if record.outcome else None
    if fault and fault.is_full_disk and not record.agent_ran:
        return _FREE_FOR_FULL_DISK
    return _FREE_FOR_RATE_LIMIT if fault and fault.is_rate_limit else 0
