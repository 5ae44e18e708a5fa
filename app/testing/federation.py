"""A whole federation inside a test."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from ...containers.container import Container
from ..client.participant import Participant
from ..messages.requests import Request
from ..messages.training import Train, Update
from ..rounds.hooks import FakeClock
from ..simulation.federation import Cohort
from ..state.commit import Commit
from ..tensors.model import Model


class Federation:
    """The container's real job and round kernels, on a fake clock. Only a `state_dir` is written to."""

    def __init__(self, container: Container, model: Model, state_dir: Path | None = None) -> None:
        clock = container.clock()
        self.clock = clock if isinstance(clock, FakeClock) else FakeClock()
        self.job = container.job(model, state_dir=state_dir, clock=self.clock)
        self._dispatcher = container.dispatcher(self.job)
        self._cohort, self._participants = Cohort(self._dispatcher, self.clock), dict[str, Participant]()
        self._clients: Mapping[str, Any] = {}

    def __enter__(self) -> Self:
        self.job.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self.job.__exit__()

    @property
    def model(self) -> Model:
        """The last commit."""
        return self.job.commit.model

    def iterate(self, clients: Mapping[str, Train | Update | None], worker: Train | None = None) -> Commit:
        """Run an iteration. Each client is a training function, a ready update, or None to stay silent."""

        def participant(name: str) -> Participant | None:
            def train(model: Any, plan: Any) -> Any:
                client = self._clients[name]
                return client if isinstance(client, Update) else client(model, plan)

            return self._participants.setdefault(name, Participant(train)) if clients.get(name) else None

        self.job.roster, self._clients = list(clients), clients
        return self._cohort.iterate(participant, worker)

    def call(self, client: str, request: Request) -> Any:
        """Send one request, as the transport would. A refusal is raised."""
        return self._dispatcher.call(client, request)

    def wait(self, seconds: float) -> None:
        """Let time pass, and with it any deadline."""
        self.clock.advance(seconds)
        self.job.advance()
