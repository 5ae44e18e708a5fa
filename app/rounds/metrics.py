"""Metrics from many clients, combined by weight."""

from collections.abc import Mapping

from ..messages.metrics import Metric

MAX_NAMES = 1024


class WeightedMetrics:
    """Keeps each metric's weighted mean. One that has no weight behind it is absent."""

    def __init__(self) -> None:
        self.clients: dict[str, float] = {}
        """Each client's weight."""
        self.means: dict[str, Metric] = {}
        self.by_client: dict[str, dict[str, Metric]] = {}
        """The metrics of each client that has given any."""
        self._weights: dict[str, float] = {}

    def add(self, client: str, metrics: Mapping[str, Metric], weight: float) -> None:
        if metrics:
            self.by_client[client] = dict(metrics)
        self.clients[client] = weight
        for name, value in metrics.items():
            if weight and (name in self.means or len(self.means) < MAX_NAMES):
                self._weights[name] = self._weights.get(name, 0.0) + weight
                share = weight / self._weights[name]
                self.means[name] = (1 - share) * self.means.get(name, 0.0) + share * value
