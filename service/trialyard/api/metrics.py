"""Prometheus metrics. Gauges come from Postgres, so every API process reports the whole installation."""

from functools import partial

from prometheus_client import CollectorRegistry, Gauge, Histogram, ProcessCollector, generate_latest

from trialyard.domain.destinations import DeliveryState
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
        gauge = partial(Gauge, namespace="trialyard", registry=registry)
        self._jobs = gauge("jobs", "Jobs by state", ["state"])
        self._trials = gauge("trials", "Trials by state", ["state"])
        self._outbox = gauge("outbox", "Waiting to be harvested or sent", ["kind"])
        self._failing = gauge("failing_deliveries", "Deliveries to be tried again")
        self._expired = gauge("expired_leases", "Attempts that no worker holds")
        self._workers = gauge("active_workers", "Workers that take new trials")
        self._lost = gauge("lost_workers", "Workers that fell silent in the last hour")
        self._unhealthy = gauge("unhealthy_workers", "Workers that cannot claim")
        self._waiting = gauge("waiting_attempts", "Attempts that wait for the cluster")
        self._startable = gauge("startable_jobs", "Jobs that wait only for a worker")
        self._last_start = gauge("last_start_timestamp_seconds", "When an attempt last started, or 0")
        self._deliveries = gauge("deliveries", "Deliveries by state", ["destination", "state"])
        self._wait = gauge("delivery_wait_seconds", "Age of the oldest on its way", ["destination"])
        self._enabled = gauge("destination_enabled", "0 if disabled", ["destination"])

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
