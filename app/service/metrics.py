"""Prometheus metrics, in a registry of the service's own. No label holds anything that a caller chose."""

import math
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ..rounds.job import Job


class Metrics(Collector):
    def __init__(self, job: Job) -> None:
        self._job, self._registry = job, CollectorRegistry()
        self._requests = Counter(
            "kernelyard_requests", "Replies.", ["route", "status"], registry=self._registry
        )
        self._seconds = Histogram(
            "kernelyard_request_seconds",
            "Time to the reply, waiting included.",
            ["route"],
            registry=self._registry,
        )
        self._registry.register(self)

    def observe(self, route: str, status: int, seconds: float) -> None:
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
        if "epsilon" in (privacy := status["privacy"]):
            spent = math.inf if privacy["epsilon"] is None else privacy["epsilon"]
            yield GaugeMetricFamily("kernelyard_privacy_epsilon", "The privacy budget spent.", spent)
        costs = CounterMetricFamily("kernelyard_cost", "Measured costs.", labels=["kernel", "kind"])
        for kernel, totals in self._job.ledger.by_kernel().items():
            for kind, total in totals.items():
                costs.add_metric([kernel, kind], total)
        yield costs
