import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from pydantic import BaseModel, Field

from ....config.options import Options as BaseOptions
from ....config.settings import Settings
from ...errors import Refusal
from ...messages.commit import Commit
from ...messages.metrics import Metric
from ...messages.requests import UpdateModel
from ...rounds.protocol import Protocol
from ...rounds.round import Opening, Round
from ...tensors.model import Model
from ...tensors.source import Picked


class Flight(NamedTuple):
    """A client is training on the model `base`, which it was given at the time `since`."""

    base: Commit
    since: float


class Buffered(Protocol):
    """Commits every `size` updates, weighted down by staleness (FedBuff; Nguyen et al., 2022)."""

    class Options(BaseOptions):
        size: int = Field(5, ge=1)
        """Updates in a commit. `rounds.clients` train at a time."""
        max_staleness: int = Field(10, ge=0)
        """An update of a model more commits old than this is refused. Up to so many models are kept."""

    options: Options
    traits = ("stale",)

    def __init__(self, options: BaseModel | None = None) -> None:
        super().__init__(options)
        self._flights: dict[str, Flight] = {}

    def round(self, opening: Opening) -> Round:
        return BufferedRound(opening, self._flights, self.options)

    def holds_place(self, client: str) -> bool:
        return client in self._flights

    def release(self, client: str) -> None:
        del self._flights[client]

    def quorum(self, usual: int) -> int:
        return min(usual, self.options.size)

    def problems(self, settings: Settings) -> Iterator[str]:
        if self.options.size > (settings.rounds.places or math.inf):
            yield f"has a size of {self.options.size}, which is more than rounds.clients"


class BufferedRound(Round):
    """Clients that are still training keep their places, until they are too stale or past their deadline."""

    def __init__(self, opening: Opening, flights: dict[str, Flight], options: Buffered.Options) -> None:
        super().__init__(opening)
        self.selected = {client: flight.since for client, flight in flights.items()}
        self._flights = flights
        self._size = options.size
        self._expired: dict[str, str] = {}
        for client, flight in flights.items():
            if self.context.commit.iteration - flight.base.iteration > options.max_staleness:
                self._expired[client] = (
                    f"its model was older than protocol.max_staleness, {options.max_staleness}"
                )
            elif opening.now - flight.since >= (self.settings.deadline or math.inf):
                self._expired[client] = self.too_late

    def overdue(self, now: float) -> dict[str, str]:
        expired = self._expired
        self._expired = {}
        return super().overdue(now) | expired

    def drop(self, client: str, reason: str, now: float) -> None:
        super().drop(client, reason, now)
        self._flights.pop(client, None)

    def left_out(self) -> dict[str, str]:
        return self.missed

    @property
    def free_places(self) -> int:
        return max(0, self.places - len(self.selected) + len(self.reports.clients))

    @property
    def is_full(self) -> bool:
        return len(self.reports.clients) >= min(self._size, self.places)

    def assign(self, client: str, now: float) -> None:
        self._flights[client] = Flight(self.context.commit, now)

    def admit(self, client: str, iteration: int, now: float) -> None:
        flight = self._flights.get(client)
        assigned = flight is not None and flight.base.iteration + 1 == iteration
        super().admit(client, self.iteration if assigned else iteration, now)
        if not assigned:
            raise Refusal("late", f"{client} was not given iteration {iteration}. Call start_job", 0)

    def incoming(self, client: str, tensors: Model) -> Model:
        """A stale change to the parameters shrinks with its age, and stale buffers are left out."""
        base = self._flights[client].base
        tensors = self.stages.incoming(tensors, base.model)
        staleness = self.context.commit.iteration - base.iteration
        if not staleness:
            return tensors
        change = self.context.parameters(base.model).change(tensors)
        change *= (1 + staleness) ** -0.5
        latest = self.context.commit.model
        rest = Picked(dict.fromkeys(tensors, tensors) | dict.fromkeys(latest, latest))
        return self.context.parameters().moved(change, rest)

    def accept(self, client: str, update: UpdateModel) -> tuple[float, Mapping[str, Metric]]:
        recorded = super().accept(client, update)
        del self._flights[client]
        return recorded
