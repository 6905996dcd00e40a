"""Forwards one evaluation to a Gateway host."""

from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import quote

import anyio
import httpx

from trialyard.deliveries.client import PermanentError, TransientError
from trialyard.deliveries.forwarding import bodies
from trialyard.deliveries.forwarding.host import GatewayHost
from trialyard.deliveries.forwarding.traces import TraceForwarder, TraceProgress
from trialyard.deliveries.forwarding.versions import VersionForwarder
from trialyard.domain.destinations import MAX_FAILURES, UNPINNED, Access, Destination, Receipt
from trialyard.domain.errors import TrialyardError
from trialyard.domain.evaluations.evaluation import Evaluation, Origin
from trialyard.domain.values import Value
from trialyard.store.outbox.pending import LeasedDelivery
from trialyard.store.store import Store
from trialyard.tracing.otlp import Collector

_SPANS_TIMEOUT = 60
# Once the destination's keys are corrected, the same evaluation on the host can be continued.
_AUTH_STATUSES = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_INCOMPLETE = "Trialyard could not file all of this evaluation; its list of deliveries says why"


class ForwardingProgress(Value):
    """How far a delivery has got. It is stored as JSON, so the names of its fields must not change."""

    filing: int = 0
    """How many earlier copies on the host were closed unfinished. Each copy has its own idempotency key."""
    host: str = ""
    """A fingerprint of the host that gave the ids."""
    version_id: str = ""
    evaluation_id: str = ""
    samples_until: int = -1
    pending: str | None = None
    """The unconfirmed body that ends at `samples_until`. It is kept because a host detects a repeat by its bytes."""
    status: str | None = None
    """The status that the host reported when the evaluation was finalized."""
    traces: TraceProgress = TraceProgress()


@dataclass
class EvaluationForwarder:
    """One try at forwarding: find the version, create, add samples, finalize, send spans. It resumes the last try."""

    store: Store
    versions: VersionForwarder
    host: GatewayHost
    destination: Destination
    access: Access
    evaluation: Evaluation
    leased: LeasedDelivery
    _progress: ForwardingProgress = field(init=False)

    async def run(self) -> None:
        self._progress = ForwardingProgress.model_validate(self.leased.progress or {})
        await self._create()
        if self._progress.status is None:
            try:
                await self._send_samples()
                await self._finalize()
            except PermanentError as error:
                if error.status in _AUTH_STATUSES or not error.status or error.status < HTTPStatus.BAD_REQUEST:
                    raise
                await self._close_unfinished(error)
            except TrialyardError as error:
                if self.leased.failures + 1 < MAX_FAILURES:
                    raise
                await self._close_unfinished(error)
        # A Gateway client sends the spans of its own evaluations itself.
        if self.destination.spans and self.evaluation.origin is not Origin.GATEWAY:
            await self._send_spans()

    async def _create(self) -> None:
        """Create the evaluation on the host. After a change of address, the same id means the same host."""
        hosts = self.store.vault.fingerprints({"url": self.access.url, "public_key": self.access.public_key})
        if self._progress.host in hosts:
            return
        pinned = self.evaluation.pin.benchmark
        if pinned.version_id is None:
            raise PermanentError(UNPINNED)
        version = await self.store.versions.resolve(pinned.name, str(pinned.version_id))
        version_id = await self.versions.find_or_push(self.host, version, may_push=self.destination.push_versions)
        started_at, _ = await self.store.deliveries.times_of(self.evaluation)
        body = bodies.create_body(self.evaluation, version_id, started_at, self._progress.filing)
        evaluation_id = (await self.host.post("create the evaluation", "evaluations", body))["evaluationId"]
        if (version_id, evaluation_id) != (self._progress.version_id, self._progress.evaluation_id):
            self._progress = ForwardingProgress(
                filing=self._progress.filing, version_id=version_id, evaluation_id=evaluation_id
            )
        await self._save(host=hosts[0])

    async def _send_samples(self) -> None:
        while True:
            if self._progress.pending:
                await self.host.post("add samples", self._route("samples"), self._progress.pending)
            page = await self.store.evaluations.samples(self.evaluation.id, self._progress.samples_until, bodies.BATCH)
            if not page.items:
                break
            body, last = await anyio.to_thread.run_sync(
                bodies.samples_body, self.evaluation, page.items, self._progress.evaluation_id
            )
            await self._save(pending=body, samples_until=last)
        if self._progress.pending:
            await self._save(pending=None)

    async def _finalize(self) -> None:
        _, finished_at = await self.store.deliveries.times_of(self.evaluation)
        body = bodies.finalize_body(self.evaluation, finished_at)
        reply = await self.host.post("finalize the evaluation", self._route("finalize"), body)
        await self._save(status=reply["status"])

    async def _close_unfinished(self, cause: TrialyardError) -> None:
        """Mark the host's copy as failed, so that it does not run for ever. Raise unless it was complete after all."""
        body = {"status": "FAILED", "metrics": {"error": _INCOMPLETE}}
        try:
            status = (await self.host.post("close the evaluation", self._route("finalize"), body))["status"]
        except TransientError as error:
            raise TransientError(f"{cause}. Closing it failed too: {error}", error.retry_after) from None
        except PermanentError as error:
            closed = error.status == HTTPStatus.CONFLICT and self._progress.pending
            if not (closed or error.status == HTTPStatus.NOT_FOUND):
                raise cause from None
            status = "FAILED"
        if status != "FAILED":
            return await self._save(status=status, pending=None)
        self._progress = ForwardingProgress(filing=self._progress.filing + 1)
        await self._save()
        raise PermanentError(f"Closed unfinished on the host, so a replay files it anew. {cause}")

    async def _send_spans(self) -> None:
        url = httpx.URL(self.host.spans_url)
        http = await self.host.http.client(url)
        collector = Collector(str(url), self.host.credentials, timeout=_SPANS_TIMEOUT, http=http)
        await TraceForwarder(
            self.store,
            collector,
            self.evaluation,
            self._progress.evaluation_id,
            self._progress.traces,
            lambda progress: self._save(traces=progress),
        ).send()

    def _route(self, action: str) -> str:
        return f"evaluations/{quote(self._progress.evaluation_id, safe='')}/{action}"

    async def _save(self, **changes: object) -> None:
        self._progress = progress = self._progress.model_copy(update=changes)
        receipt = Receipt(
            evaluation_id=progress.evaluation_id, version_id=progress.version_id, status=progress.status or "RUNNING"
        )
        await self.store.deliveries.leases.advance(self.leased, progress, receipt if progress.evaluation_id else None)
