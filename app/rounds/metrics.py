"""Metrics from many clients, combined by weight."""

from collections.abc import Mapping
from typing import Any

from ..state.store import Store

MAX_NAMES = 1024


class WeightedMetrics:
    """A metric that has no weight behind it is absent."""

    def __init__(self) -> None:
        self.clients: dict[str, float] = {}
        """Each client's weight."""
        self.means: dict[str, float] = {}
        self._weights: dict[str, float] = {}

    def add(self, client: str, metrics: Mapping[str, float], weight: float) -> None:
        self.clients[client] = weight
        for name, value in metrics.items():
            if weight and (name in self.means or len(self.means) < MAX_NAMES):
                self._weights[name] = self._weights.get(name, 0.0) + weight
                share = weight / self._weights[name]
                self.means[name] = (1 - share) * self.means.get(name, 0.0) + share * value


class Evaluations:
    """The evaluations of the last commit as they come in, and their record on disk."""

    def __init__(self, store: Store | None, iteration: int) -> None:
        self._store, self.iteration, self.current = store, iteration, WeightedMetrics()
        self._recorded = (store.evaluations.read() or [None])[-1] if store else None

    @property
    def latest(self) -> dict[str, Any] | None:
        """Of the last commit that anyone has evaluated."""
        line: dict[str, Any] = {"iteration": self.iteration, "clients": len(self.current.clients)}
        return line | {"metrics": means} if (means := self.current.means.copy()) else self._recorded

    def record(self) -> None:
        if (line := self.latest) != self._recorded:
            self._recorded = line
            if self._store:
                self._store.note(self._store.evaluations, line)

    def move_to(self, iteration: int) -> None:
        self.record()
        self.current, self.iteration = WeightedMetrics(), iteration
