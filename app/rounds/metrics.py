"""Metrics from many clients, combined by weight."""

from collections.abc import Mapping

from ..messages.metrics import Metric, warn_once

MAX_NAMES = 1024


class WeightedMetrics:
    """Keeps each metric's weighted mean. One that has no weight behind it is absent.

    Lists are combined element by element. Where their lengths differ, each element is the mean over the
    clients that gave it, and a number counts as a list of one. So the order of arrival doesn't matter.
    """

    def __init__(self) -> None:
        self.clients: dict[str, float] = {}
        """Each client's weight."""
        self.means: dict[str, Metric] = {}
        self.by_client: dict[str, dict[str, Metric]] = {}
        """The metrics of each client that has given any."""
        self._weights: dict[str, float] = {}
        """The weight behind each of the means that are numbers."""
        self._list_weights: dict[str, list[float]] = {}
        """The weight behind each element of the means that are lists."""

    def add(self, client: str, metrics: Mapping[str, Metric], weight: float) -> None:
        self.clients[client] = weight
        if not metrics:
            return
        self.by_client[client] = {**metrics}
        if not weight:
            return
        means = self.means
        weights = self._weights
        for name, value in metrics.items():
            if name in weights and type(value) is float:  # the usual case, which must be quick
                total = weights[name] = weights[name] + weight
                share = weight / total
                means[name] = (1.0 - share) * means[name] + share * value  # type: ignore[operator]
            else:
                self._add_other(name, value, weight)

    def _add_other(self, name: str, value: Metric, weight: float) -> None:
        """Adds the first value of a metric, or one that isn't a float, or one whose mean is a list."""
        if name not in self.means and len(self.means) >= MAX_NAMES:
            warn_once(name, "is left out of the means", f"clients gave more than {MAX_NAMES:,} names")
            return
        mean = self.means.get(name, 0.0)
        if isinstance(value, list) or isinstance(mean, list):
            self._add_list(name, value, weight)
            return
        total = self._weights[name] = self._weights.get(name, 0.0) + weight
        share = weight / total
        self.means[name] = (1.0 - share) * mean + share * value

    def _add_list(self, name: str, value: Metric, weight: float) -> None:
        values = _as_list(value)
        means = _as_list(self.means.get(name, [])).copy()  # an event may hold the old list
        weights = self._list_weights.setdefault(name, [])
        if name in self._weights:  # it has been a number so far
            weights.append(self._weights.pop(name))
        if means and len(means) != len(values):
            warn_once(name, "has lists of different lengths", "each element is a mean over those who gave it")
        padding = [0.0] * (len(values) - len(means))
        means += padding
        weights += padding
        for index, number in enumerate(values):
            weights[index] += weight
            share = weight / weights[index]
            means[index] = (1.0 - share) * means[index] + share * number
        self.means[name] = means


def _as_list(value: Metric) -> list[float]:
    return value if isinstance(value, list) else [value]
