"""Runs a task from its first model, or its last commit, to the end."""

import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...config.settings import Settings
from ..client.participant import Attendee
from ..cost.ledger import Costs
from ..messages.metrics import Metric
from ..messages.requests import PushMetrics
from ..messages.task import Task, evaluator
from ..messages.training import Plan, as_evaluation, as_request
from ..rounds.coordinator import Coordinator
from ..rounds.dispatcher import Dispatcher
from ..rounds.hooks import FakeClock
from ..rounds.observer import Observe
from ..state.store import StateStore
from ..tensors.model import Model, writable_copy
from .executors.executor import Blueprint, Executor
from .local import LocalClients
from .memories import Memories
from .population import Population

OnProgress = Callable[[int, dict[str, Metric]], object]


@dataclass(frozen=True)
class Result:
    """Says how a run ended. The costs are those of this run alone. A store with no files gives no paths."""

    iterations: int
    resumed_from: int
    metrics: dict[str, Metric]
    model: Path | None
    state_dir: Path | None
    costs: dict[str, Costs]
    client_costs: dict[str, Costs]


class Simulation:
    """A job whose clients are the shares of one task."""

    def __init__(
        self,
        *,
        settings: Settings,
        task: Task,
        first_model: Callable[[Task], Model],
        stores: Callable[..., StateStore],
        coordinators: Callable[..., Coordinator],
        dispatchers: Callable[[Coordinator], Dispatcher],
        participants: Callable[..., Attendee],
        workers: Callable[..., Attendee],
        executor: Executor,
        blueprints: Callable[[], Blueprint],
    ) -> None:
        self.settings = settings
        self.task = task
        self.first_model = first_model(task)
        self.state_dir: Path | None = None
        """The folder of the last run."""
        self._stores = stores
        self._coordinators = coordinators
        self._dispatchers = dispatchers
        self._attendees = participants, workers
        self._executor = executor
        self._blueprints = blueprints
        executor.note_built(task)

    def run(
        self,
        on_progress: OnProgress = lambda iteration, metrics: None,
        state_dir: Path | str | None = None,
        observers: Sequence[Observe] = (),
    ) -> Result:
        """Runs the job to its end, in `state_dir`, or `job.state_dir`, or a new folder under `runs`.

        `on_progress` is given the evaluation of the starting model, and then of each commit. `observers` hear
        of the run's events besides those that the settings choose.
        """
        task = self.task
        clock = FakeClock()
        store = self._stores(state_dir=Path(state_dir or self.settings.job.state_dir or self._new_folder()))
        self.state_dir = store.folder
        memories = Memories(store)
        coordinator = self._coordinators(
            self.first_model,
            store,
            buffers=task.buffers,
            clock=clock,
            more_observers=observers,
            companions=[memories],
            simulated=True,
            recalls=False,  # a simulation holds all that its clients know, and must be able to resume
        )
        with coordinator, self._executor.opened(self._blueprints, task):
            job = coordinator.job
            start = job.commit.iteration
            clients = LocalClients(self._dispatchers(coordinator), clock, self._executor)
            population = Population(job, task, clients, memories, *self._attendees)
            task.tables = job.tables
            while True:
                metrics = self._evaluate(coordinator)
                on_progress(job.commit.iteration, metrics)
                if job.state == "finished":
                    break
                population.iterate()
        last = job.commit.iteration
        ledger = coordinator.ledger
        return Result(
            last, start, metrics, store.model_path(last), store.folder, ledger.by_kernel(), ledger.by_client()
        )

    def _evaluate(self, coordinator: Coordinator) -> dict[str, Metric]:
        """The task's held-out data is no client's, so its metrics are never withheld."""
        job = coordinator.job
        result = as_evaluation(evaluator(self.task)(writable_copy(job.commit.model), Plan()))
        checked = as_request(PushMetrics, result, iteration=job.commit.iteration)
        job.add_evaluation("evaluator", checked.metrics, checked.weight)
        coordinator.advance()
        return job.evaluations.current.means | job.commit.record.spent

    def _new_folder(self) -> Path:
        name = type(self.task).__name__.lower()
        return Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}")
