"""Makes a filed evaluation final. The caller has locked it, and it is `running`."""

from collections.abc import Sequence
from uuid import UUID

from trialyard.domain.errors import Finding
from trialyard.domain.evaluations.evaluation import EvaluationState, Origin
from trialyard.domain.jobs.pins import EvaluationPin, PinnedAgent, PinnedSelection
from trialyard.domain.jobs.request import selection_digest
from trialyard.domain.values import plural
from trialyard.formats.gateway.samples import ungraded
from trialyard.store.evaluations.ingest import add_samples, finalize
from trialyard.store.gateway.sample_positions import MAX_SAMPLES, SamplePositions, known_tasks
from trialyard.store.postgres import notifier
from trialyard.store.postgres.database import Record, Session, as_json

SELECT_PARTS = """SELECT id, evaluation_id, shard, idempotency_key, request_digest, tasks, rollouts, state, whole,
    error, replaced FROM gateway_parts"""
UNKNOWN = "unknown"
_MAX_WARNINGS = 100
_BATCH = 2000

_Verdict = tuple[EvaluationState, str | None]


async def take_turns(session: Session, key: str) -> None:
    """Until the transaction ends, among all that give this key."""
    await session.all("SELECT pg_advisory_xact_lock(hashtextextended(:key, 0))", key=key)


async def settle(session: Session, evaluation_id: UUID, cut_short: tuple[EvaluationState, str] | None = None) -> None:
    """Does nothing while a part is still to come, unless it is `cut_short`."""
    filing = await session.one(
        """SELECT id, version_id, pin, run_id, shards FROM evaluations JOIN gateway_filings ON evaluation_id = id
           WHERE id = :id""",
        id=evaluation_id,
    )
    parts = await session.all(
        f"{SELECT_PARTS} WHERE evaluation_id = :id AND NOT replaced ORDER BY shard", id=evaluation_id
    )
    closed = {part.shard for part in parts if part.state != EvaluationState.RUNNING}
    awaited = [str(shard) for shard in range(filing.shards or 1) if shard not in closed]
    if awaited and not cut_short:
        return
    if cut_short:
        left = f"; of {plural(filing.shards, 'shard')}, {', '.join(awaited)} did not finalize" if filing.shards else ""
        verdict: _Verdict = cut_short[0], cut_short[1] + left
        await session.all(
            "UPDATE gateway_parts SET state = :state WHERE evaluation_id = :id AND state = 'running'",
            id=evaluation_id,
            state=cut_short[0],
        )
    else:
        verdict = _judge(filing, parts)
        if not (filing.shards or parts[0].idempotency_key) and await _merge_with_twin(session, filing, parts[0]):
            return
    await _complete(session, filing, parts)
    await finalize(session, evaluation_id, *verdict)
    await session.notify(notifier.job_ended(evaluation_id))


def _judge(filing: Record, parts: Sequence[Record]) -> _Verdict:
    """A shard that broke off fails the whole: the mean of the others would pass for that of the run."""
    if broken := next((part for part in parts if not part.whole), None):
        cause = broken.error or f"The client ended it as {broken.state} and gave no cause"
        return EvaluationState(broken.state), f"Shard {broken.shard}: {cause}" if filing.shards else cause
    if any(part.state == EvaluationState.COMPLETED for part in parts):
        return EvaluationState.COMPLETED, None
    return EvaluationState.FAILED, next((part.error for part in parts if part.error), None)


async def _merge_with_twin(session: Session, filing: Record, part: Record) -> bool:
    """`harvest_job_dir` sends no idempotency key, so a folder that is harvested again is known by its trials."""
    held = await session.one(
        """SELECT bool_and(info ->> 'trial_name' IS NOT NULL) AS named, encode(sha256(convert_to(
                   string_agg(concat(identity, rewards), ',' ORDER BY identity), 'UTF8')), 'hex') AS digest
           FROM gateway_samples JOIN samples USING (evaluation_id, position) WHERE evaluation_id = :id""",
        id=filing.id,
    )
    if not (held.named and part.whole):
        return False
    key = f"{Origin.GATEWAY}:trials:{part.request_digest}:{part.tasks}:{part.rollouts}:{held.digest}"
    await take_turns(session, key)
    twin = await session.first("SELECT id FROM evaluations WHERE filing_key = :key FOR KEY SHARE", key=key)
    if twin is None:
        await session.all("UPDATE evaluations SET filing_key = :key WHERE id = :id", key=key, id=filing.id)
        return False
    await session.all("UPDATE gateway_parts SET evaluation_id = :twin WHERE id = :id", twin=twin.id, id=part.id)
    await session.all("DELETE FROM evaluations WHERE id = :id", id=filing.id)
    return True


async def _complete(session: Session, filing: Record, parts: Sequence[Record]) -> None:
    """Adds a sample for each planned trial that never came, and pins what only the samples could tell."""
    known = {task.name: task.digest for task in await known_tasks(session, filing.version_id)}
    rows = await session.all(
        """SELECT task, count(*) AS n, array_agg(DISTINCT info -> 'filed' -> 'info' ->> 'agent') AS agents
           FROM samples WHERE evaluation_id = :id GROUP BY task""",
        id=filing.id,
    )
    counts = {row.task: row.n for row in rows}
    strangers = sorted(counts.keys() - known.keys()) if known else []
    warnings = [Finding(task=name, message="matches no single task of the version") for name in strangers]
    short, rollouts = await _short_parts(session, filing.id), max(part.rollouts or 1 for part in parts)
    if any(part.tasks == len(known) for part in short) and counts and not strangers:
        counts = dict.fromkeys(known, 0) | counts
    # A shard may have given the whole run's number as its own.
    for part in reversed([part for part in short if part.tasks > len(counts) or known.keys() - counts.keys()]):
        who = f"Shard {part.shard}" if filing.shards else "The client"
        warnings.insert(0, Finding(message=f"{who} planned {plural(part.tasks, 'task')}, and filed {part.filed:,}"))
    warnings[:0] = await _filed_before(session, filing.id)
    if sum(max(n, rollouts) for n in counts.values()) <= MAX_SAMPLES:
        await _add_missing(
            session, filing.id, {task: rollouts - n for task, n in counts.items() if n < rollouts}, known
        )
    else:
        warnings.insert(0, Finding(message=f"{rollouts:,} rollouts of each task were planned, and not all were filed"))
    agents = "+".join(sorted({agent for row in rows for agent in row.agents if agent}))
    pinned = {
        "tasks": PinnedSelection(
            count=len(counts), digest=selection_digest((task, known.get(task, "")) for task in sorted(counts))
        ),
        "rollouts": max([rollouts, *counts.values()]),
        "agent": PinnedAgent(name=agents[:200] or UNKNOWN, version=UNKNOWN),
    }
    await session.all(
        "UPDATE evaluations SET pin = CAST(:pin AS json), warnings = CAST(:warnings AS json) WHERE id = :id",
        id=filing.id,
        pin=as_json(EvaluationPin(**filing.pin).model_copy(update=pinned)),
        warnings=as_json(warnings[:_MAX_WARNINGS]),
    )


async def _short_parts(session: Session, evaluation_id: UUID) -> Sequence[Record]:
    """Those that filed fewer examples than they planned. By the client's names, of which a task can have several."""
    return await session.all(
        """SELECT shard, tasks, coalesce(filed, 0) AS filed FROM gateway_parts LEFT JOIN (
               SELECT part_id, count(DISTINCT info -> 'filed' ->> 'exampleId') AS filed
               FROM gateway_samples JOIN samples USING (evaluation_id, position)
               WHERE evaluation_id = :id GROUP BY part_id) AS sent ON part_id = id
           WHERE evaluation_id = :id AND NOT replaced AND tasks > coalesce(filed, 0) ORDER BY shard""",
        id=evaluation_id,
    )


async def _filed_before(session: Session, evaluation_id: UUID) -> list[Finding]:
    """The SDK's command line puts all its jobs in one folder, and files the whole of it each time."""
    rows = await session.all(
        """SELECT id, count(DISTINCT identity) AS n
           FROM gateway_samples AS ours JOIN gateway_samples AS theirs USING (identity)
           JOIN evaluations ON id = theirs.evaluation_id
           WHERE ours.evaluation_id = :id AND state = 'completed' GROUP BY id ORDER BY n DESC, id LIMIT 1""",
        id=evaluation_id,
    )
    advice = "The folder may hold an earlier job, whose rewards then count here too"
    return [Finding(message=f"The evaluation {row.id} already has {row.n:,} of these trials. {advice}") for row in rows]


async def _add_missing(session: Session, evaluation_id: UUID, missing: dict[str, int], known: dict[str, str]) -> None:
    places = await SamplePositions.of(session, evaluation_id, missing)
    tasks = [task for task in sorted(missing) for _ in range(missing[task])]
    for start in range(0, len(tasks), _BATCH):
        samples = [
            ungraded(task, places.rollout(task), next(places.positions), known.get(task))
            for task in tasks[start : start + _BATCH]
        ]
        await add_samples(session, evaluation_id, samples)
