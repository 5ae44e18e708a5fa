"""The buffered protocol, in which nobody waits for a slow client."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from pydantic import BaseModel, Field

from ...config.options import Options as BaseOptions
from ...config.settings import Settings
from ..errors import Problem, Refusal
from ..messages.requests import UpdateModel
from ..state.commit import Commit
from ..tensors.changes import Flat
from ..tensors.model import Model
from .attempt import Attempt
from .protocols import Protocol

if TYPE_CHECKING:
    from .job import Job


class Flight(NamedTuple):
    base: Commit
    since: float


class BufferedAttempt(Attempt):
    """Clients that are still training keep their places, until their own deadline."""

    def __init__(self, job: "Job") -> None:
        super().__init__(job)
        assert isinstance(job.protocol, Buffered)
        self._options, self._flights = job.protocol.options, job.protocol.flights
        for client, flight in list(self._flights.items()):
            overdue = job.clock() - flight.since >= self.rounds.deadline
            if overdue or job.commit.iteration - flight.base.iteration > self._options.max_staleness:
                del self._flights[client]
        self.selected = dict.fromkeys(self._flights)

    @property
    def free_places(self) -> int:
        return super().free_places + len(self.reports.clients)

    def assign(self, client: str) -> None:
        self._flights[client] = Flight(self.job.commit, self.job.clock())

    def admit(self, client: str, iteration: int) -> None:
        flight = self._flights.get(client)
        super().admit(
            client, self.iteration if flight and flight.base.iteration + 1 == iteration else iteration
        )
        if flight is None or flight.base.iteration + 1 != iteration:
            raise Refusal("late", f"{client} was not given iteration {iteration}. Call start_job", 0)

    def base_for(self, client: str) -> Model:
        return self._flights[client].base.model

    def count(self, client: str, update: UpdateModel) -> UpdateModel:
        """A stale change to the parameters shrinks with its age, and stale buffers are left out."""
        base, now = self._flights[client].base, self.job.commit
        if base is not now:
            names = [a.spec.name for a in self.job.aggregator.assignments if a.spec.role == "parameter"]
            change = (
                Flat(base.model, names).change(update.tensors) * (1 + now.iteration - base.iteration) ** -0.5
            )
            update = update.model_copy(
                update={"tensors": {**now.model, **Flat(now.model, names).moved(change)}}
            )
        super().count(client, update)
        del self._flights[client]
        return update

    def is_over(self) -> bool:
        return len(self.reports.clients) >= self._options.size or not self.seconds_left


class Buffered(Protocol):
    """Commits every `size` updates, weighted down by staleness (FedBuff; Nguyen et al., 2022)."""

    class Options(BaseOptions):
        size: int = Field(5, ge=1)
        """Updates in a commit. `rounds.clients` train at a time."""
        max_staleness: int = Field(10, ge=0)
        """An update of a model more commits old than this is refused. Up to so many models stay in memory."""

    options: Options
    attempt = BufferedAttempt

    def __init__(self, options: BaseModel | None = None) -> None:
        super().__init__(options)
        self.flights: dict[str, Flight] = {}

    def holds_place(self, client: str) -> bool:
        return client in self.flights

    def quorum(self, settings: Settings) -> int:
        return min(settings.rounds.quorum, self.options.size)

    def problems(self, settings: Settings) -> Iterator[Problem]:
        if self.options.size > settings.rounds.clients:
            yield Problem(("protocol",), f"a size of {self.options.size} is more than rounds.clients")
