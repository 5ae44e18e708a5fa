"""Runs a task from its first model, or its last commit, to the end."""

import itertools
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ...config.settings import Settings
from ..client.participant import Participant, evaluation
from ..client.training import Plan
from ..cost.ledger import Costs
from ..errors import UnknownKindError, suggest
from ..rounds.dispatcher import Dispatcher
from ..rounds.hooks import FakeClock
from ..rounds.job import Job
from ..state.durable import explained
from ..tensors.files import read_model
from ..tensors.model import Model
from .clients import SimulatedClient
from .executors.executor import Blueprint, Executor
from .federation import Cohort, Turn
from .memories import Memories
from .task import Task, blamed, evaluator, trainer

OnProgress = Callable[[int, dict[str, float]], object]


@dataclass(frozen=True)
class Result:
    """How a run ended. The costs are those of this run alone."""

    iterations: int
    resumed_from: int
    metrics: dict[str, float]
    model: Path
    state_dir: Path
    costs: dict[str, Costs]
    client_costs: dict[str, Costs]


def first_model(settings: Settings, tasks: Callable[[], Task]) -> Model:
    """The model in `job.model`, or else the task's."""
    if settings.job.model:
        return read_model(settings.job.model)
    task = tasks()
    with blamed(f"{type(task).__name__}.first_model"):
        return task.first_model(np.random.default_rng(settings.job.seed))


class Simulation:
    """Every client is a share of one task."""

    def __init__(
        self,
        settings: Settings,
        task: Task,
        jobs: Callable[..., Job],
        dispatchers: Callable[[Job], Dispatcher],
        executor: Executor,
        blueprints: Callable[[], Blueprint],
    ) -> None:
        self.settings, self.task, self.state_dir = settings, task, settings.job.state_dir
        self.first_model = first_model(settings, lambda: task)
        self._jobs, self._dispatchers, self._executor, self._blueprints = (
            jobs,
            dispatchers,
            executor,
            blueprints,
        )
        executor.note_built(task)
        self._indices = {f"client-{index}": index for index in range(settings.population)}

    def run(
        self, on_progress: OnProgress = lambda iteration, metrics: None, state_dir: Path | None = None
    ) -> Result:
        """`on_progress` is given the evaluation of the starting model, and then of each commit."""
        state_dir = state_dir or self.settings.job.state_dir
        self.state_dir = (
            Path(state_dir) if state_dir else _new_folder(Path("runs").absolute(), type(self.task).__name__)
        )
        clock, buffers, roster = FakeClock(), self.task.buffers, list(self._indices)
        job = self._jobs(
            self.first_model, state_dir=self.state_dir, buffers=buffers, roster=roster, clock=clock
        )
        with job, self._executor.opened(self._blueprints, self.task):
            dispatcher, start = self._dispatchers(job), job.commit.iteration
            self._memories = Memories(self.state_dir / "clients", start, self.settings.job.keep)
            self.task.tables, job.evaluator, job.before_commit = job.tables, "evaluator", self._memories.save
            on_progress(start, metrics := self._evaluate(dispatcher))
            cohort = Cohort(dispatcher, clock, self._executor)
            while job.state != "finished":
                iteration = self._iterate(job, cohort)
                on_progress(iteration, metrics := self._evaluate(dispatcher))
            assert job.store
            path, costs = job.store.model_path(job.commit.iteration), job.ledger
            return Result(
                job.commit.iteration,
                start,
                metrics,
                path,
                self.state_dir,
                costs.by_kernel(),
                costs.by_client(),
            )

    def _iterate(self, job: Job, cohort: Cohort) -> int:
        self._participants: dict[str, Participant] = {}
        state = self._memories.lend("worker", "task")
        worker = trainer(self.task, 0, len(self._indices), self.settings.job.seed, state, refine=True)
        commit = cohort.iterate(partial(self._participant, job), worker, self._seconds)
        self._memories.committed(commit.iteration, busy=cohort.turns)
        return commit.iteration

    def _participant(self, job: Job, client: str) -> Participant | None:
        if client not in self._indices:
            raise UnknownKindError(f"the selection chose {client!r}. {suggest(client, self._indices, 3)}")
        seed, dropout = self.settings.job.seed, self.settings.simulation.dropout
        if (
            dropout
            and random.Random(f"{seed}/{job.commit.iteration}/{job.failures}/{client}").random() < dropout
        ):
            return None
        train = SimulatedClient(
            self.task, self.settings, self._indices[client], self._memories.lend(client, "task")
        )
        if not (job.stages.terms() or job.protocol.attempt.masked):
            return Participant(train)
        # These must send the same update if the iteration is tried again, so they keep it until the commit.
        participant = Participant(train, memory=self._memories.lend(client, "stages"))
        return self._participants.setdefault(client, participant)

    def _seconds(self, client: str) -> float:
        simulation = self.settings.simulation
        return simulation.slow and (
            simulation.slow_seconds if self._indices.get(client, 0) < simulation.slow else 1
        )

    def _evaluate(self, dispatcher: Dispatcher) -> dict[str, float]:
        job = dispatcher.job
        steps = evaluation(evaluator(self.task), job.commit.model, job.commit.iteration, Plan())
        Turn(dispatcher, "evaluator", steps).proceed()
        return job.evaluations.current.means | job.commit.record.spent


def _new_folder(parent: Path, name: str) -> Path:
    stem = f"{name.lower()}-{time.strftime('%Y%m%d-%H%M%S')}"
    with explained(f"make a folder under {parent}"):
        parent.mkdir(exist_ok=True)
        folder, numbers = parent / stem, itertools.count(2)
        while True:
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
            folder = parent / f"{stem}-{next(numbers)}"
