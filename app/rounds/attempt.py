"""One try at an iteration: who is selected, who has reported, and when it ends."""

import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from ..errors import CommitError, Refusal, TensorError
from ..messages.requests import UpdateModel
from ..stages.stage import Stage
from ..tensors.model import Model
from .hooks import Draw
from .metrics import WeightedMetrics

if TYPE_CHECKING:
    from .job import Job


class Attempt:
    """The deadline runs from the first selection. Places left free go to clients as they arrive."""

    masked: ClassVar[bool] = False
    """True if the server can't read the updates."""

    def __init__(self, job: "Job") -> None:
        self.job, self.rounds = job, job.settings.rounds
        self.iteration, self.number = job.commit.iteration + 1, job.failures + 1
        self.plan = job.plan(self.iteration)
        self.selected: dict[str, None] = {}  # ordered, so that a simulation is repeatable
        self.reports = WeightedMetrics()
        self.deadline: float | None = None
        self.sums: dict[str, Any] = {}
        """What stages add up over the attempt's updates."""
        self._rng = (
            random.SystemRandom()
            if job.stages.withholds
            else random.Random(f"{job.settings.job.seed}/{self.iteration}/{self.number}")
        )
        self._last_refusal = ""

    @property
    def seconds_left(self) -> float:
        return self.rounds.deadline if self.deadline is None else max(0.0, self.deadline - self.job.clock())

    @property
    def collecting(self) -> bool:
        """Whether updates are still taken."""
        return True

    @property
    def order(self) -> list[int]:
        """The updates by client id, so that no result depends on who was quicker."""
        clients = list(self.reports.clients)
        return sorted(range(len(clients)), key=clients.__getitem__)

    @property
    def takes_sums(self) -> bool:
        """Whether nothing here needs to see each update's tensors."""
        counts = [type(stage).count is Stage.count for stage in self.job.stages.stages]
        return all(counts) and type(self).count is Attempt.count and self.job.aggregator.linear

    @property
    def free_places(self) -> int:
        return self.rounds.clients - len(self.selected)

    def start_clock(self) -> None:
        self.deadline = self.job.clock() + self.rounds.deadline

    def offer(self, present: Callable[[], Sequence[str]]) -> None:
        """Let the selection fill free places."""
        if self.collecting and self.free_places:
            draw = Draw(self.free_places, self.iteration, self._rng)
            candidates = [c for c in present() if c not in self.selected] if self.selected else present()
            for client in self.job.selection(candidates, draw):
                if self.free_places:
                    self.selected[client] = None
        if self.selected and self.deadline is None:
            self.start_clock()

    def awaits(self, client: str) -> bool:
        return self.collecting and client in self.selected and client not in self.reports.clients

    def assign(self, client: str) -> None:
        """A client is being told to train."""

    def terms(self) -> dict[str, Any]:
        return self.job.stages.terms()

    def base_for(self, client: str) -> Model:
        """The model that the client trained on."""
        return self.job.commit.model

    def admit(self, client: str, iteration: int) -> None:
        wait = 0.0 if self.awaits(client) else self.seconds_left
        if iteration != self.iteration:
            raise Refusal("late", f"iteration {self.iteration} is open, not {iteration}", wait)
        if client in self.reports.clients:
            raise Refusal("repeated", f"{client} has already reported for iteration {iteration}", wait)
        if client not in self.selected:
            raise Refusal("unselected", f"{client} is not selected for iteration {iteration}", wait)
        if not self.collecting:
            raise Refusal("late", f"iteration {iteration} takes no more updates", wait)

    def accept(self, client: str, update: UpdateModel) -> None:
        try:
            update = self.job.stages.count(self, update, self.base_for(client), partial(self.count, client))
        except TensorError as error:
            self._last_refusal = f". The update of {client} was refused: {error}"
            raise
        self.reports.add(client, update.metrics, update.weight)

    def count(self, client: str, update: UpdateModel) -> UpdateModel:
        self.job.aggregator.add(update.tensors, update.weight)
        return update

    def is_over(self) -> bool:
        """Whether it is time to conclude. A protocol with more phases moves between them here."""
        return len(self.reports.clients) >= self.rounds.clients or not self.seconds_left

    def settle(self) -> None:
        """Raise a `CommitError` that says why it can't be committed, if it can't."""
        if (reported := len(self.reports.clients)) < (quorum := self.job.protocol.quorum(self.job.settings)):
            raise CommitError(
                f"{reported} of {len(self.selected)} selected clients reported by the deadline, "
                f"and the quorum is {quorum}{self._last_refusal}"
            )

    def commit(self) -> None:
        self.job.aggregator.commit(self.order)

    def commit_aggregate(self, aggregate: Model) -> None:
        """For an aggregate that was formed outside the aggregator."""
        try:
            self.job.aggregator.commit(aggregate=aggregate)
        except TensorError as error:
            raise CommitError(f"in the aggregate, {error}") from None
