"""One try at forwarding an evaluation: version, create, samples, finalize, spans. It goes on where the last stopped."""

from dataclasses import dataclass, field
from http import HTTPStatus
from urllib.parse import quote

import anyio
import httpx

from trialyard.deliveries.forwarding import bodies
from trialyard.deliveries.forwarding.host import GatewayHost
from trialyard.deliveries.forwarding.traces import HostTraces, TraceProgress
from trialyard.deliveries.forwarding.versions import HostVersions
from trialyard.deliveries.outgoing import RefusedError, UndeliveredError
from trialyard.domain.deliveries import MAX_FAILURES, UNPINNED, Receipt
from trialyard.domain.destinations import Access, Destination
from trialyard.domain.errors import TrialyardError
from trialyard.domain.evaluations.evaluation import Evaluation, Origin
from trialyard.domain.values import Value
from trialyard.store.outbox.leased_deliveries import LeasedDelivery
from trialyard.store.store import Store
from trialyard.tracing.otlp import Collector

_SPANS_BUDGET = 60
# The destination is what needs mending, and then the same filing can go on.
_NOT_ABOUT_THE_FILING = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_CUT_SHORT = "Trialyard could not file all of this evaluation; its list of deliveries says why"


class Progress(Value):
    filing: int = 0
    """How many were closed unfinished before this one. Each has an idempotency key of its own."""
    host: str = ""
    """A fingerprint of the host that gave the ids."""
    version_id: str = ""
    evaluation_id: str = ""
    samples_until: int = -1
    pending: str | None = None
    """The body that takes the samples up to there. A host knows a repeat by its bytes, so they are kept."""
    status: str | None = None
    """The host's, once it is finalized."""
    traces: TraceProgress = TraceProgress()


@dataclass
class EvaluationForwarder:
    store: Store
    versions: HostVersions
    host: GatewayHost
    destination: Destination
    access: Access
    evaluation: Evaluation
    leased: LeasedDelivery
    _at: Progress = field(init=False)

    async def run(self) -> None:
        self._at = Progress.model_validate(self.leased.progress or {})
        await self._open()
        if self._at.status is None:
            try:
                await self._send_samples()
                await self._finalize()
            except RefusedError as error:
                if error.status in _NOT_ABOUT_THE_FILING or not error.status or error.status < HTTPStatus.BAD_REQUEST:
                    raise
                await self._close_unfinished(error)
            except TrialyardError as error:
                if self.leased.failures + 1 < MAX_FAILURES:
                    raise
                await self._close_unfinished(error)
        # What a Gateway client filed has its spans wherever that client sent them.
        if self.destination.spans and self.evaluation.origin is not Origin.GATEWAY:
            await self._send_spans()

    async def _open(self) -> None:
        """After a change of address, the id that the idempotency key gets tells whether it is still the same host."""
        hosts = self.store.vault.fingerprints({"url": self.access.url, "public_key": self.access.public_key})
        if self._at.host in hosts:
            return
        pinned = self.evaluation.pin.benchmark
        if pinned.version_id is None:
            raise RefusedError(UNPINNED)
        version = await self.store.versions.resolve(pinned.name, str(pinned.version_id))
        version_id = await self.versions.find_or_push(self.host, version, may_push=self.destination.push_versions)
        started_at, _ = await self.store.deliveries.times_of(self.evaluation)
        body = bodies.creation(self.evaluation, version_id, started_at, self._at.filing)
        evaluation_id = (await self.host.post("create the evaluation", "evaluations", body))["evaluationId"]
        if (version_id, evaluation_id) != (self._at.version_id, self._at.evaluation_id):
            self._at = Progress(filing=self._at.filing, version_id=version_id, evaluation_id=evaluation_id)
        await self._save(host=hosts[0])

    async def _send_samples(self) -> None:
        while True:
            if self._at.pending:
                await self.host.post("add samples", self._route("samples"), self._at.pending)
            page = await self.store.evaluations.samples(self.evaluation.id, self._at.samples_until, bodies.BATCH)
            if not page.items:
                break
            body, last = await anyio.to_thread.run_sync(
                bodies.batch, self.evaluation, page.items, self._at.evaluation_id
            )
            await self._save(pending=body, samples_until=last)
        if self._at.pending:
            await self._save(pending=None)

    async def _finalize(self) -> None:
        _, finished_at = await self.store.deliveries.times_of(self.evaluation)
        body = bodies.ending(self.evaluation, finished_at)
        said = await self.host.post("finalize the evaluation", self._route("finalize"), body)
        await self._save(status=said["status"])

    async def _close_unfinished(self, cause: TrialyardError) -> None:
        """So that the host is not left with one that runs for ever. Returns only if it was complete after all."""
        body = {"status": "FAILED", "metrics": {"error": _CUT_SHORT}}
        try:
            status = (await self.host.post("close the evaluation", self._route("finalize"), body))["status"]
        except UndeliveredError as error:
            raise UndeliveredError(f"{cause}. Closing it failed too: {error}", error.retry_after) from None
        except RefusedError as error:
            closed = error.status == HTTPStatus.CONFLICT and self._at.pending
            if not (closed or error.status == HTTPStatus.NOT_FOUND):
                raise cause from None
            status = "FAILED"
        if status != "FAILED":
            return await self._save(status=status, pending=None)
        self._at = Progress(filing=self._at.filing + 1)
        await self._save()
        raise RefusedError(f"Closed unfinished on the host, so a replay files it anew. {cause}")

    async def _send_spans(self) -> None:
        url = httpx.URL(self.host.spans_url)
        http = await self.host.outgoing.client(url)
        collector = Collector(str(url), self.host.credentials, timeout=_SPANS_BUDGET, http=http)
        await HostTraces(
            self.store, collector, self.evaluation, self._at.evaluation_id, self._at.traces, self._note_traces
        ).send()

    async def _note_traces(self, progress: TraceProgress) -> None:
        await self._save(traces=progress)

    def _route(self, action: str) -> str:
        return f"evaluations/{quote(self._at.evaluation_id, safe='')}/{action}"

    async def _save(self, **changes: object) -> None:
        self._at = at = self._at.model_copy(update=changes)
        receipt = Receipt(evaluation_id=at.evaluation_id, version_id=at.version_id, status=at.status or "RUNNING")
        await self.store.deliveries.leases.advance(self.leased, at, receipt if at.evaluation_id else None)
