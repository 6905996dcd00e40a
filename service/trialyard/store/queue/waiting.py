"""Says why a job's queued trials cannot start, where the reason is more than a busy queue."""

from trialyard.domain.jobs.request import JobState
from trialyard.domain.jobs.sizes import Size
from trialyard.domain.values import plural
from trialyard.store.postgres.database import Database, Record

# Read with the job, and only while it has something queued. Alike workers count once.
WORKERS_FOR_JOB = """CASE WHEN queued > 0 THEN (
    SELECT jsonb_agg(DISTINCT jsonb_build_object('capacity', capacity, 'problem', problem, 'draining', draining,
        'allows_agent', host_agent IS NULL OR host_agent = ANY (host_agents),
        'has_key', secret_key_id IS NULL OR secret_key_id = ANY (secret_key_ids)))
    FROM workers WHERE lost_at >= now() AND coalesce(only_job, jobs.id) = jobs.id) END"""


async def why_waiting(database: Database, job: Record) -> str | None:
    if not job.queued or job.cancel_requested:
        return None
    if job.state == JobState.PAUSED:
        return "the job is paused"
    if not job.workers:
        return "no worker is running"
    able = [worker for worker in job.workers if worker["has_key"]]
    if not able:
        return "no worker has the secret_key that this job's secrets were encrypted with"
    if not (able := [worker for worker in able if worker["allows_agent"]]):
        return f"no worker has {job.host_agent} in its host_agents setting"
    if job.throttle and job.running >= job.throttle:
        return f"the provider is limiting requests, so {plural(job.throttle, 'trial')} may run at once"
    if not job.can_afford_one:
        return "what is left of max_cost_usd is reserved for the trials that run"
    taking = [worker for worker in able if not worker["draining"]]
    if not taking:
        return "every worker is draining"
    if all(worker["problem"] for worker in taking):
        return f"no worker can claim: {taking[0]['problem']}"
    capacities = [Size(**worker["capacity"]) for worker in taking if worker["capacity"]]
    if not capacities or all(any(Size(**size).fits(room) for room in capacities) for size in job.sizes):
        return None
    # The largest tasks may have run already, on a worker that has since gone.
    too_large = await database.first(
        """SELECT name, cpus, memory_mb FROM trials JOIN tasks ON tasks.id = task_id
           WHERE job_id = :job AND state = 'queued' AND NOT EXISTS (
               SELECT FROM unnest(CAST(:cpus AS float8[]), CAST(:memory AS bigint[])) AS room (cpus, memory_mb)
               WHERE trials.cpus <= room.cpus AND trials.memory_mb <= room.memory_mb)
           ORDER BY position LIMIT 1""",
        job=job.id,
        cpus=[room.cpus for room in capacities],
        memory=[room.memory_mb for room in capacities],
    )
    if too_large is None:
        return None
    largest = max(capacities, key=lambda room: (room.memory_mb, room.cpus))
    return f"no worker can fit {too_large.name}, which needs {Size(**dict(too_large))}; the largest has {largest}"
