"""Works out what the report and the live page both show."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ..messages.commit import Record
from .runs import Run
from .text import natural_order

_MAX_MISSED = 50


@dataclass(frozen=True)
class MissedClient:
    client: str
    times: int
    iteration: int
    """The last iteration that missed it."""
    reason: str
    """Why that one did."""


@dataclass(frozen=True)
class Missed:
    rows: list[MissedClient]
    more: int
    """How many other clients were missed."""


def missed(history: Sequence[Record]) -> Missed:
    """Returns the clients that were selected and not counted, with the latest first."""
    times: Counter[str] = Counter()
    last: dict[str, Record] = {}
    for record in history:
        for client in record.missed:
            times[client] += 1
            last[client] = record
    clients = sorted(last, key=lambda client: (-last[client].iteration, natural_order(client)))
    rows = [
        MissedClient(client, times[client], last[client].iteration, last[client].missed[client])
        for client in clients[:_MAX_MISSED]
    ]
    return Missed(rows, len(clients) - len(rows))


def commonest_metrics(runs: Sequence[Run], kind: str, limit: int) -> list[str]:
    """Returns the metrics with the most points. Clients name them, so there may be any number."""
    points: Counter[str] = Counter()
    for run in runs:
        points.update({metric: len(curve) for metric, curve in getattr(run, kind).items()})
    return sorted(metric for metric, _ in points.most_common(limit))
