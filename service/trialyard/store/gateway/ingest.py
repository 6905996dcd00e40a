"""Evaluations that Gateway clients file.

Each client files a part: a whole evaluation, or one shard of it. The id that it gets is its part's, because
nothing else in its later requests says which shard it is. Every change locks the evaluation's row first.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from uuid import UUID, uuid4

from pydantic import JsonValue

from trialyard.domain.errors import ConflictError, NotFoundError
from trialyard.domain.evaluations.evaluation import EvaluationState, Origin
from trialyard.domain.jobs.pins import EvaluationPin, NamedBenchmark, PinnedAgent, PinnedModel, PinnedSelection
from trialyard.domain.jobs.request import selection_digest
from trialyard.formats.gateway.samples import ReceivedSample
from trialyard.store.evaluations.ingest import NewEvaluation, open_evaluation
from trialyard.store.gateway.finalize import SELECT_PARTS, UNKNOWN, settle, take_turns
from trialyard.store.gateway.sample_positions import place_samples, share_known, unseen
from trialyard.store.postgres.database import LONG, Database, Record, Session, as_json


@dataclass(frozen=True)
class Shard:
    dispatch_id: str
    number: int
    total: int


@dataclass(frozen=True)
class Opening:
    version_id: UUID
    model: str | None
    run_id: str | None
    shard: Shard | None
    idempotency_key: str | None
    tasks: int | None
    rollouts: int | None
    started_at: datetime | None
    details: dict[str, JsonValue]
    traceparent: str | None


class GatewayIngest:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def open(self, opening: Opening) -> str:
        """The id of the part."""
        shard, key = opening.shard, opening.idempotency_key
        digest = _digest(opening.version_id, opening.model, opening.run_id, shard)
        async with self._database.transaction(LONG) as session:
            if key:
                await take_turns(session, key)
                if known := await session.first(f"{SELECT_PARTS} WHERE idempotency_key = :key", key=key):
                    if known.request_digest != digest:
                        raise ConflictError(f"This idempotencyKey was used for {known.id}, with a different request")
                    return str(known.id)
            evaluation = await _open_evaluation(session, opening)
            earlier = await session.all(f"{SELECT_PARTS} WHERE evaluation_id = :id", id=evaluation.id)
            mine = next((part for part in earlier if shard and part.shard == shard.number and not part.replaced), None)
            if mine and (mine.whole or evaluation.state != EvaluationState.RUNNING):
                return str(mine.id)
            if evaluation.state != EvaluationState.RUNNING:
                raise ConflictError(f"The evaluation {evaluation.id} of this dispatch is already {evaluation.state}")
            if mine:
                await _replace(session, mine)
            part_id = f"{evaluation.id}_{len(earlier)}" if shard else str(evaluation.id)
            await session.all(
                """WITH heard AS (
                       UPDATE gateway_filings SET heard_at = now(), started_at = least(started_at, :started_at)
                       WHERE evaluation_id = :evaluation)
                   INSERT INTO gateway_parts (id, evaluation_id, shard, idempotency_key, request_digest, tasks,
                                              rollouts)
                   VALUES (:id, :evaluation, :shard, :key, :digest, :tasks, :rollouts)""",
                id=part_id,
                evaluation=evaluation.id,
                shard=shard.number if shard else 0,
                key=key,
                digest=digest,
                tasks=opening.tasks,
                rollouts=opening.rollouts,
                started_at=opening.started_at,
            )
            return part_id

    async def add(self, part_id: str, batch: Sequence[ReceivedSample]) -> None:
        async with self._database.transaction(LONG) as session:
            evaluation, part = await _lock(session, part_id)
            if not part.idempotency_key:
                # Only a client with a key repeats a request by itself.
                batch = [replace(filed, identity=uuid4().hex) if filed.anonymous else filed for filed in batch]
            new = await unseen(session, evaluation.id, batch)
            if part.state == EvaluationState.RUNNING:
                await share_known(session, evaluation.id, part_id, batch)
            elif new:
                raise ConflictError(f"The evaluation {part_id} is {part.state}, so it takes no new samples")
            if new:
                await place_samples(session, evaluation.id, evaluation.version_id, part_id, new)

    async def close(
        self, part_id: str, said: EvaluationState, error: str | None, completed_at: datetime | None, *, crashed: bool
    ) -> EvaluationState:
        """Our verdict on the part, which is the same however often it is asked for."""
        async with self._database.transaction(LONG) as session:
            evaluation, part = await _lock(session, part_id)
            if part.state != EvaluationState.RUNNING:
                return EvaluationState(part.state)
            held = await session.one(
                """SELECT count(*) AS n, count(reward) AS graded FROM gateway_samples JOIN samples
                   USING (evaluation_id, position) WHERE evaluation_id = :evaluation AND part_id = :part""",
                evaluation=evaluation.id,
                part=part_id,
            )
            state = EvaluationState.FAILED if said is EvaluationState.COMPLETED and not held.graded else said
            # The SDK says FAILED both when it breaks off, and when it has filed every trial and none was graded.
            all_ungraded = said is EvaluationState.FAILED and held.n and not held.graded and not crashed
            await session.all(
                """WITH ended AS (UPDATE gateway_filings SET completed_at = greatest(completed_at, :completed_at)
                                  WHERE evaluation_id = :evaluation)
                   UPDATE gateway_parts SET state = :state, whole = :whole, error = :error WHERE id = :id""",
                id=part_id,
                evaluation=evaluation.id,
                state=state,
                whole=said is EvaluationState.COMPLETED or bool(all_ungraded),
                error=error,
                completed_at=completed_at,
            )
            await settle(session, evaluation.id)
            return state

    async def evaluation_of(self, part_id: str) -> UUID | None:
        row = await self._database.first("SELECT evaluation_id FROM gateway_parts WHERE id = :id", id=part_id)
        return row.evaluation_id if row else None

    async def cancel(self, evaluation_id: UUID) -> None:
        async with self._database.transaction(LONG) as session:
            if await session.all(
                "SELECT id FROM evaluations WHERE id = :id AND state = 'running' FOR NO KEY UPDATE", id=evaluation_id
            ):
                await settle(session, evaluation_id, (EvaluationState.CANCELLED, "The run was cancelled"))

    async def fail_idle(self, hours: float) -> bool:
        async with self._database.transaction(LONG) as session:
            idle = await session.first(
                """SELECT id FROM evaluations JOIN gateway_filings ON evaluation_id = id
                   WHERE state = 'running' AND heard_at < now() - make_interval(secs => :seconds)
                   LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED""",
                seconds=hours * 3600,
            )
            if idle:
                await settle(session, idle.id, (EvaluationState.FAILED, f"Nothing was filed for {hours:g} hours"))
            return idle is not None


async def _open_evaluation(session: Session, opening: Opening) -> Record:
    """A new one, or the one that another shard of the dispatch has opened. Either way it is locked."""
    shard = opening.shard
    version = await session.first("SELECT benchmark, digest FROM versions WHERE id = :id", id=opening.version_id)
    if version is None:
        raise ConflictError("The version has just been deleted")
    pin = EvaluationPin(
        benchmark=NamedBenchmark(name=version.benchmark, version_id=opening.version_id, digest=version.digest),
        tasks=PinnedSelection(count=opening.tasks or 0, digest=selection_digest([])),
        rollouts=opening.rollouts or 1,
        agent=PinnedAgent(name=UNKNOWN, version=UNKNOWN),
        model=PinnedModel.parse(opening.model) if opening.model else None,
    )
    key = f"{Origin.GATEWAY}:dispatch:{_digest(opening.run_id, shard.dispatch_id)}" if shard else None
    new = NewEvaluation(uuid4(), Origin.GATEWAY, pin, opening.run_id, key, opening.traceparent)
    evaluation_id = await open_evaluation(session, new)
    await session.all(
        """INSERT INTO gateway_filings (evaluation_id, run_id, shards, details)
           VALUES (:id, :run_id, :shards, CAST(:details AS json)) ON CONFLICT DO NOTHING""",
        id=evaluation_id,
        run_id=opening.run_id,
        shards=shard and shard.total,
        details=as_json(opening.details),
    )
    evaluation = await session.one(
        "SELECT id, state, pin, shards FROM evaluations JOIN gateway_filings ON evaluation_id = id WHERE id = :id",
        id=evaluation_id,
    )
    first = EvaluationPin(**evaluation.pin)
    for field, ours, theirs in (
        ("versionId", pin.benchmark.version_id, first.benchmark.version_id),
        ("model", pin.model, first.model),
        ("dispatchShard.total", shard and shard.total, evaluation.shards),
    ):
        if ours != theirs:
            raise ConflictError(f"The {field} of this shard is {ours}, and that of its dispatch is {theirs}")
    return evaluation


async def _replace(session: Session, part: Record) -> None:
    """A shard that broke off and is run again makes new trials, which must not count beside its old ones."""
    await session.all(
        """WITH replaced AS (UPDATE gateway_parts SET replaced = true WHERE id = :part)
           DELETE FROM gateway_samples WHERE evaluation_id = :evaluation AND part_id = :part""",
        part=part.id,
        evaluation=part.evaluation_id,
    )
    await session.all(
        """DELETE FROM samples WHERE evaluation_id = :id AND NOT EXISTS (
               SELECT FROM gateway_samples AS sent
               WHERE sent.evaluation_id = :id AND sent.position = samples.position)""",
        id=part.evaluation_id,
    )


async def _lock(session: Session, part_id: str) -> tuple[Record, Record]:
    """The evaluation and the part. Twice if need be, because `settle` can move a part to another evaluation."""
    for _ in range(2):
        if evaluation := await session.first(
            """SELECT id, version_id FROM evaluations
               WHERE id = (SELECT evaluation_id FROM gateway_parts WHERE id = :id) FOR NO KEY UPDATE""",
            id=part_id,
        ):
            break
    else:
        raise NotFoundError(f"There is no filed evaluation {part_id!r}")
    part = await session.one(
        """WITH heard AS (UPDATE gateway_filings SET heard_at = now() WHERE evaluation_id = :evaluation)
           SELECT state, replaced, idempotency_key FROM gateway_parts WHERE id = :id""",
        id=part_id,
        evaluation=evaluation.id,
    )
    if part.replaced:
        raise ConflictError(f"The shard that {part_id} stood for has been started again by another client")
    return evaluation, part


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, default=repr).encode()).hexdigest()
