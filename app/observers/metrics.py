"""Prometheus metrics, in a registry of the service's own. No label holds anything that a caller chose."""

import math
import re
from collections.abc import Iterator

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..messages.events import AttemptFailed, Committed, Event, Joined, Left, Refused
from ..rounds.observer import Observer, Watched


class Metrics(Observer, Collector):
    """Counts a job's events and its service's requests. The rest is read from the job when it is scraped."""

    events = (Joined, Left, Refused, AttemptFailed, Committed)
    content_type = CONTENT_TYPE_LATEST

    def __init__(self) -> None:
        registry = self._registry = CollectorRegistry()
        self._events = Counter("kernelyard_events", "Events of the job.", ["event"], registry=registry)
        self._requests = Counter("kernelyard_requests", "Replies.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "kernelyard_request_seconds", "Time to the reply, waiting included.", ["route"], registry=registry
        )

    def open(self, job: Watched) -> None:
        self._job = job
        self._registry.register(self)

    def __call__(self, event: Event) -> None:
        self._events.labels(type(event).__name__).inc()

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)

    def text(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        status = self._job.status()
        for name, meaning, value in [
            ("iteration", "The last commit.", status["iteration"]),
            ("selected", "Clients selected for the open attempt.", status["selected"]),
            ("reported", "Clients that have reported in it.", status["reported"]),
            ("failures", "Failed attempts since the last commit.", status["failures"]),
            ("paused", "1 while the job is paused.", status["state"] == "paused"),
        ]:
            yield GaugeMetricFamily(f"kernelyard_{name}", meaning, value)
        for name, figure in status["privacy"].items():
            name = re.sub(r"\W", "_", name, flags=re.ASCII)
            value = math.inf if figure is None else figure
            yield GaugeMetricFamily(f"kernelyard_privacy_{name}", "As the job's stages report it.", value)
        costs = CounterMetricFamily("kernelyard_cost", "Measured costs.", labels=["kernel", "kind"])
        for kernel, totals in self._job.ledger.by_kernel().items():
            for kind, total in totals.items():
                costs.add_metric([kernel, kind], total)
        yield costs
