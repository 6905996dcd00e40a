"""Prometheus metrics. Gauges come from Postgres, so every API process reports the whole installation."""

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector, generate_latest

from trialyard.domain.deliveries import DeliveryState
from trialyard.domain.jobs.request import JobState
from trialyard.store.gauges import DestinationGauges, Gauges

_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"}


class PrometheusMetrics:
    """Times the requests that this process serves, and renders all metrics for /metrics."""

    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._requests = Histogram(
            "trialyard_http_request_seconds", "Requests served", ["method", "route", "status"], registry=registry
        )
        self._jobs = Gauge("trialyard_jobs", "Jobs by state", ["state"], registry=registry)
        self._trials = Gauge("trialyard_trials", "Trials by state", ["state"], registry=registry)
        self._outbox = Gauge("trialyard_outbox", "Waiting to be harvested or sent", ["kind"], registry=registry)
        self._failing = Gauge("trialyard_failing_deliveries", "Deliveries to be tried again", registry=registry)
        self._expired = Gauge("trialyard_expired_leases", "Attempts that no worker holds", registry=registry)
        self._workers = Gauge("trialyard_active_workers", "Workers that take new trials", registry=registry)
        self._lost = Gauge("trialyard_lost_workers", "Workers that fell silent in the last hour", registry=registry)
        self._unhealthy = Gauge("trialyard_unhealthy_workers", "Workers that cannot claim", registry=registry)
        self._waiting = Gauge("trialyard_waiting_attempts", "Attempts that wait for the cluster", registry=registry)
        self._startable = Gauge("trialyard_startable_jobs", "Jobs that wait only for a worker", registry=registry)
        self._last_start = Gauge(
            "trialyard_last_start_timestamp_seconds", "When an attempt last started, or 0", registry=registry
        )
        self._deliveries = Gauge(
            "trialyard_deliveries", "Deliveries by state", ["destination", "state"], registry=registry
        )
        self._wait = Gauge(
            "trialyard_delivery_wait_seconds", "Age of the oldest on its way", ["destination"], registry=registry
        )
        self._enabled = Gauge("trialyard_destination_enabled", "0 if disabled", ["destination"], registry=registry)

    def observe(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests.labels(method if method in _METHODS else "other", route, status).observe(seconds)

    def render(self, gauges: Gauges) -> bytes:
        for gauge, counts in (
            (self._jobs, dict.fromkeys(map(str, JobState), 0) | gauges.jobs),
            (self._trials, gauges.trials),
            (self._outbox, dict.fromkeys(("harvest", "trace", "webhook", "gateway"), 0) | gauges.outbox),
        ):
            for label, count in counts.items():
                gauge.labels(label).set(count)
        self._failing.set(gauges.failing_deliveries)
        self._expired.set(gauges.expired_leases)
        self._workers.set(gauges.workers_claiming)
        self._lost.set(gauges.workers_lost)
        self._unhealthy.set(gauges.workers_unhealthy)
        self._waiting.set(gauges.waiting_attempts)
        self._startable.set(gauges.startable_jobs)
        self._last_start.set(gauges.last_start)
        self._set_destinations(gauges.destinations)
        return generate_latest(self._registry)

    def _set_destinations(self, destinations: list[DestinationGauges]) -> None:
        # Or a deleted destination would keep an alert firing.
        for gauge in (self._deliveries, self._wait, self._enabled):
            gauge.clear()
        for destination in destinations:
            for state in DeliveryState:
                self._deliveries.labels(destination.name, state).set(destination.deliveries.get(state, 0))
            self._wait.labels(destination.name).set(destination.longest_wait)
            self._enabled.labels(destination.name).set(destination.enabled)
