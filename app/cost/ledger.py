"""Totals of costs, by round kernel and by client."""

import threading
from collections.abc import Callable, Mapping, Sequence

from ...config.settings import Settings
from .measurements import CostContext, CostMeasurement, Meter

Costs = dict[str, float]

MAX_CLIENTS = 100_000
OTHERS = "(others)"


def split_cost(costs: Mapping[str, float], sizes: Sequence[float], padded: float) -> list[Costs]:
    """Returns each request's share of a batch's costs, in proportion to its size.

    `<kind>_with_smear` includes a part of the padding's cost. `<kind>_no_smear` is the request's part
    of the `padded` size, and so leaves that out.
    """
    wholes = {"with_smear": sum(sizes), "no_smear": padded}
    return [
        {
            f"{kind}_{way}": cost * size / whole
            for kind, cost in costs.items()
            for way, whole in wholes.items()
            if cost and size
        }
        for size in sizes
    ]


def add_costs(totals: Costs, costs: Mapping[str, float]) -> None:
    for kind, cost in costs.items():
        totals[kind] = totals.get(kind, 0) + cost


def whole_costs(costs: Costs) -> Costs:
    """Returns one total for each kind. Shared work counts by its shares with smear, which sum to it."""
    whole: Costs = {}
    for kind, cost in costs.items():
        if not kind.endswith("_no_smear"):
            add_costs(whole, {kind.removesuffix("_with_smear"): cost})
    return whole


class Ledger:
    """A ledger starts meters and adds up their costs. Clients past the first `MAX_CLIENTS` share one row."""

    def __init__(self, settings: Settings, measurements: Callable[..., CostMeasurement]) -> None:
        self._kinds = [choice.kind for choice in settings.cost.measurements]
        self._measurements = measurements
        self.times = {
            kind for kind in self._kinds if getattr(measurements(kind, CostContext()), "is_time", False)
        }
        self._kernels: dict[str, Costs] = {}
        self._clients: dict[str, Costs] = {}
        self._lock = threading.Lock()

    def meter(self, context: CostContext) -> Meter:
        return Meter(context, self._kinds, self._measurements)

    def charge(self, context: CostContext, costs: Mapping[str, float]) -> None:
        """Adds one request and its costs to the context's kernel and client."""
        self._add(context.kernel, context.client, {"requests": 1, **costs})

    def share(self, kernel: str, costs: Mapping[str, float], clients: Sequence[str], padded: int) -> None:
        """Splits the costs of shared work over the clients that it was done for."""
        parts = split_cost(costs, [1] * len(clients), padded)
        for client, part in zip(clients, parts, strict=True):
            self._add(kernel, client, part)

    def by_kernel(self) -> dict[str, Costs]:
        with self._lock:
            return {name: dict(costs) for name, costs in self._kernels.items()}

    def by_client(self) -> dict[str, Costs]:
        with self._lock:
            return {name: dict(costs) for name, costs in self._clients.items()}

    def _add(self, kernel: str, client: str, costs: Mapping[str, float]) -> None:
        with self._lock:
            if len(self._clients) >= MAX_CLIENTS and client not in self._clients:
                client = OTHERS
            add_costs(self._kernels.setdefault(kernel, {}), costs)
            add_costs(self._clients.setdefault(client, {}), costs)
