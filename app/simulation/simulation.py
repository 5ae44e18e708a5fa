"""Runs a task from its first model, or its last commit, to the end."""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...config.settings import Settings
from ..client.participant import evaluation
from ..cost.ledger import Costs
from ..files import as_state_error
from ..messages.task import Task, as_task_error, evaluator
from ..messages.training import Plan
from ..rounds.dispatcher import Dispatcher
from ..rounds.hooks import FakeClock
from ..rounds.job import Job
from ..tensors.files import read_model
from ..tensors.model import Model
from .executors.executor import Blueprint, Executor
from .federation import Cohort, Turn
from .population import Population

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
    with as_task_error(f"{type(task).__name__}.first_model"):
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
        self._jobs, self._dispatchers = jobs, dispatchers
        self._executor, self._blueprints = executor, blueprints
        executor.note_built(task)

    def run(
        self, on_progress: OnProgress = lambda iteration, metrics: None, state_dir: Path | None = None
    ) -> Result:
        """`on_progress` is given the evaluation of the starting model, and then of each commit."""
        chosen, task, clock = state_dir or self.settings.job.state_dir, self.task, FakeClock()
        folder = self.state_dir = Path(chosen or _new_folder(Path("runs").absolute(), type(task).__name__))
        roster = [f"client-{index}" for index in range(self.settings.population)]
        job = self._jobs(self.first_model, state_dir=folder, buffers=task.buffers, roster=roster, clock=clock)
        with job, self._executor.opened(self._blueprints, task):
            dispatcher, start = self._dispatchers(job), job.commit.iteration
            population = Population(job, task, Cohort(dispatcher, clock, self._executor), folder / "clients")
            task.tables, job.evaluator = job.tables, "evaluator"
            on_progress(start, metrics := self._evaluate(dispatcher))
            while job.state != "finished":
                on_progress(population.iterate().iteration, metrics := self._evaluate(dispatcher))
            assert job.store
            last, costs = job.commit.iteration, (job.ledger.by_kernel(), job.ledger.by_client())
            return Result(last, start, metrics, job.store.model_path(last), folder, *costs)

    def _evaluate(self, dispatcher: Dispatcher) -> dict[str, float]:
        job = dispatcher.job
        steps = evaluation(evaluator(self.task), job.commit.model, job.commit.iteration, Plan())
        Turn(dispatcher, "evaluator", steps).proceed()
        return job.evaluations.current.means | job.commit.record.spent


def _new_folder(parent: Path, name: str) -> Path:
    stem = f"{name.lower()}-{time.strftime('%Y%m%d-%H%M%S')}"
    with as_state_error(f"make a folder under {parent}"):
        parent.mkdir(exist_ok=True)
        folder, numbers = parent / stem, itertools.count(2)
        while True:
            with suppress(FileExistsError):
                folder.mkdir()
                return folder
            folder = parent / f"{stem}-{next(numbers)}"
