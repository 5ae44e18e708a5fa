"""One attempt at an iteration: who is selected, who has reported, and when it ends."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ..aggregator.accumulator import Accumulator
from ..errors import Refusal, TensorError
from ..messages.commit import Record
from ..messages.metrics import Metric
from ..messages.requests import UpdateModel
from ..tensors.model import Model, Summed
from .context import Context
from .metrics import WeightedMetrics
from .outcomes import WAITING, Failed, NewModel, Outcome
from .pipeline import Pipeline

if TYPE_CHECKING:
    from ..aggregator.by_kernels import KernelAccumulator


@dataclass(frozen=True)
class Opening:
    """All that a round is given."""

    context: Context
    stages: Pipeline
    kernels: "KernelAccumulator"
    """The innermost accumulator, which is empty."""
    attempt: int
    """1, unless earlier attempts at this iteration have failed."""
    plan: dict[str, Any]
    quorum: int
    now: float


class Round:
    """Collects the selected clients' updates. It does no I/O, and is told the time.

    The deadline runs from the first selection. A protocol with other rules subclasses this.
    """

    def __init__(self, opening: Opening) -> None:
        self.context = opening.context
        self.stages = opening.stages
        self.attempt = opening.attempt
        self.plan = opening.plan
        self.quorum = opening.quorum
        self.settings = opening.context.settings.rounds
        self.iteration = opening.context.commit.iteration + 1
        self.accumulators = opening.stages.accumulators(opening.kernels)
        self.accumulator: Accumulator = self.accumulators[0]
        """Where updates go."""
        self.anonymous = opening.stages.withholds
        """True if each update is recorded with a weight of 1 and no metrics."""
        self.selected: dict[str, None] = {}  # ordered, so that a simulation is repeatable
        self.reports = WeightedMetrics()
        self.deadline: float | None = None
        self._kernels = opening.kernels
        self._last_refusal = ""

    # Selection.

    @property
    def collecting(self) -> bool:
        """Whether it still takes new clients and their updates."""
        return True

    @property
    def free_places(self) -> int:
        return self.settings.clients - len(self.selected) if self.collecting else 0

    def candidates(self, present: Sequence[str]) -> Sequence[str]:
        """Returns those who may be offered a free place."""
        return [client for client in present if client not in self.selected] if self.selected else present

    def select(self, chosen: Iterable[str], now: float) -> None:
        """Gives places to the chosen clients, for as long as any are free."""
        for client in chosen:
            if self.free_places:
                self.selected[client] = None
        if self.selected and self.deadline is None:
            self.start_clock(now)

    def awaits(self, client: str) -> bool:
        """Whether this client should be told to train."""
        return self.collecting and client in self.selected and client not in self.reports.clients

    def assign(self, client: str, now: float) -> None:
        """Notes that a client is being told to train."""

    def terms(self) -> dict[str, Any]:
        """Returns what the client halves are told, by name."""
        return self.stages.terms

    # Updates.

    @property
    def takes_sums(self) -> bool:
        """Whether updates may be summed before they get here."""
        plain = type(self).incoming is Round.incoming and not self.stages.changes_uploads
        return plain and self.accumulator.mergeable

    def admit(self, client: str, iteration: int, now: float) -> None:
        """Raises a `Refusal` unless it would take an update from this client for this iteration."""
        wait = 0.0 if self.awaits(client) else self.seconds_left(now)
        if iteration != self.iteration:
            raise Refusal("late", f"iteration {self.iteration} is open, not {iteration}", wait)
        if client in self.reports.clients:
            raise Refusal("repeated", f"{client} has already reported for iteration {iteration}", wait)
        if client not in self.selected:
            raise Refusal("unselected", f"{client} is not selected for iteration {iteration}", wait)
        if not self.collecting:
            raise Refusal("late", f"iteration {iteration} takes no more updates", wait)

    def incoming(self, client: str, tensors: Model) -> Model:
        """Returns an upload as the accumulator should see it."""
        return self.stages.incoming(tensors, self.context.commit.model)

    def accept(self, client: str, update: UpdateModel) -> tuple[float, Mapping[str, Metric]]:
        """Takes an admitted update, and returns the weight and the metrics that it was recorded with.

        If the update doesn't fit, this raises a `TensorError` and leaves no trace.
        """
        weight, metrics = (1.0, {}) if self.anonymous else (update.weight, update.metrics)
        try:
            if isinstance(update.tensors, Summed):
                self.accumulator.merge(update.tensors, weight)
            else:
                self.accumulator.add(self.incoming(client, update.tensors), weight)
        except TensorError as error:
            self._last_refusal = f". The update of {client} was refused: {error}"
            raise
        self.reports.add(client, metrics, weight)
        return weight, metrics

    # Time.

    def start_clock(self, now: float) -> None:
        self.deadline = now + self.settings.deadline

    def seconds_left(self, now: float) -> float:
        return self.settings.deadline if self.deadline is None else max(0.0, self.deadline - now)

    @property
    def is_full(self) -> bool:
        """Whether it has all the updates that it wants."""
        return len(self.reports.clients) >= self.settings.clients

    def tick(self, now: float) -> Outcome:
        """Says how the round stands. It is asked before and after each request, and as time passes."""
        if not self.is_full and self.seconds_left(now):
            return WAITING
        reported = len(self.reports.clients)
        if reported < self.quorum:
            return Failed(
                f"{reported} of {len(self.selected)} selected clients reported by the deadline, "
                f"and the quorum is {self.quorum}{self._last_refusal}"
            )
        return NewModel(self.aggregate)

    def aggregate(self) -> Model:
        """Returns the aggregate. Ties go by client id, so that no result depends on who was quicker."""
        clients = list(self.reports.clients)
        self._kernels.break_ties(sorted(range(len(clients)), key=clients.__getitem__))
        return self.accumulator.result()

    def record(self) -> Record:
        """Returns its line for the history."""
        return Record(
            iteration=self.iteration,
            time=time.time(),
            attempts=self.attempt,
            selected=len(self.selected),
            clients=sorted(self.reports.clients),
            weight=sum(self.reports.clients.values()),
            metrics=self.reports.means,
        )
