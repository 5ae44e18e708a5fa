"""Does for a job all that is slow: the user's hooks, the optimizer's step and the writes."""

import threading
import time
import typing
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Self

from ...config.settings import Settings
from ..cost.ledger import Ledger
from ..cost.measurements import CostContext
from ..errors import CommitError, StateError, TensorError, cause
from ..messages.commit import Commit, Record
from ..messages.events import Started
from ..state.archive import EVALUATIONS, Archive
from ..state.store import StateStore
from ..tensors.model import Model
from ..tensors.source import Published
from ..tensors.spec import FLOATS, role_of
from .announcer import Announcer
from .choosing import Algorithms
from .context import Context
from .evaluations import Evaluations, Line
from .hooks import Clock, Planner, Selection, plan_for
from .job import Job, Standing
from .observer import Observe, Watched
from .outcomes import Failed, NewModel, Remember
from .pipeline import Pipeline
from .round import Round

if TYPE_CHECKING:
    from ..aggregator.aggregator import Aggregator
    from ..aggregator.version import Version
    from ..cache.table import Table


class Companion(typing.Protocol):
    """State that is stored beside the commits, and so must be written just before each."""

    def open(self, iteration: int) -> None: ...

    def save(self, iteration: int) -> None: ...


class Coordinator:
    """Runs one job. Enter it to start or resume that, and then call `advance` as time passes.

    Whoever changes the `job` holds `lock`. The coordinator holds it only for moments, so that requests
    are answered while it works. If the job is `simulated`, it waits for the observers that are `in_step`.
    Unless it `recalls`, the protocol starts without the lines of its journal.
    """

    job: Job

    def __init__(
        self,
        model: Model,
        store: StateStore,
        *,
        settings: Settings,
        algorithms: Algorithms,
        aggregators: "Callable[..., Aggregator]",
        tables: "Callable[..., Table]",
        ledger: Ledger,
        observers: Sequence[Observe],
        selection: Selection,
        planner: Planner,
        clock: Clock,
        buffers: Iterable[str] = (),
        more_observers: Sequence[Observe] = (),
        companions: Sequence[Companion] = (),
        simulated: bool = False,
        recalls: bool = True,
    ) -> None:
        self.settings = settings
        self.store = store
        self.ledger = ledger
        self.algorithms = algorithms
        self.clock = clock
        self.aggregator = aggregators(model, buffers=buffers, spill_dir=store.folder)
        self.tables = {name: tables(name, store.folder) for name in settings.tables}
        self.announcer = Announcer([*observers, *more_observers], settings.compute.memory, simulated)
        self.lock = threading.RLock()
        self._archive = Archive(store, settings)
        self._selection = selection
        self._planner = planner
        self._companions = companions
        self._recalls = recalls
        self._counted: dict[str, int] = {}
        self._working = threading.RLock()
        self._resources = ExitStack()
        algorithms.check(settings, self.aggregator.kernels)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self.store.owned())
            stack.callback(self.aggregator.close)
            for table in self.tables.values():
                stack.enter_context(table)
            self.job = job = self._open_job()
            stack.enter_context(
                self.announcer.opened(Watched(self.settings, self.store, self.ledger, job.status))
            )
            stack.callback(lambda: self._record(job.evaluations.take_unrecorded()))
            job.emit(Started(job.commit))
            self.announcer.catch_up()
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self._working:
            self._resources.close()

    def advance(self) -> None:
        """Does all that is due. Any thread may call it, and waits for work that is already under way."""
        with self._working:
            while self._settle() or self._draw():
                self.announcer.catch_up()
            if self.job.state == "finished":
                with self.lock:
                    line = self.job.evaluations.take_unrecorded()
                self._record(line)
            self.announcer.catch_up()

    def _open_job(self) -> Job:
        aggregator = self.aggregator
        protocol = self.algorithms.protocol
        stored = self._archive.resume(like=aggregator.model)
        if stored:
            aggregator.restore(stored.model, stored.state)
        record = stored.manifest.record if stored else Record(iteration=0, time=time.time())
        if self.algorithms.stages.steps:
            self._counted |= self._archive.last_counted()
        if protocol.journal and self._recalls:
            protocol.recall(self.store.lines(protocol.journal))
        for companion in self._companions:
            companion.open(record.iteration)

        floats = (treatment.spec for treatment in aggregator.treatments if treatment.spec.dtype in FLOATS)
        roles = {spec.name: spec.role for spec in floats if spec.role != role_of(spec.name)}
        commit = Commit(Published(aggregator.model), record)
        context = Context(self.settings, commit, roles, protocol.traits, self._counted)
        standing = Standing(context, self.algorithms.stages.opened(context, stored.state if stored else {}))
        if not stored:
            standing = self._store(aggregator.version, record, *standing)

        evaluations = Evaluations(record.iteration, self._archive.last_evaluation())
        job = Job(
            self._archive.job, standing, protocol, self.tables, evaluations, self.clock, self.announcer.emit
        )
        if job.state == "finished":
            job.last_plan = plan_for(record.iteration, self._planner, job.stages.plan())
        return job

    def _draw(self) -> bool:
        """Opens a round if there is none, and fills its free places. Returns False if nobody asked for it."""
        job = self.job
        with self.lock:
            if job.due or not job.take_request_for_draw():
                return bool(job.due)
            round = job.round
        if round is None:
            plan = plan_for(job.commit.iteration + 1, self._planner, job.stages.plan())
            with self.lock:
                round = job.open_round(plan, self.aggregator.accumulator)
        with self.lock:
            candidates, draw = job.draw(round)
        chosen = list(self._selection(candidates, draw)) if draw.count else []
        with self.lock:
            job.select(round, chosen)
        return True

    def _settle(self) -> bool:
        """Acts on the open round's outcome. Returns False if the round is only waiting."""
        with self.lock:
            self.job.tick()
            if self.job.due is None:
                return False
            round, outcome = self.job.due
        try:
            match outcome:
                case Remember(line):
                    self._remember(line)
                case NewModel(aggregate):
                    self._commit(round, aggregate)
                case Failed(reason):
                    self._fail(round, reason)
        except (CommitError, StateError, TensorError) as error:
            self._fail(round, str(error))
        except BaseException as error:
            if self.job.due:
                self._fail(round, cause(error))
            raise
        return True

    def _remember(self, line: object) -> None:
        assert self.job.protocol.journal
        self.store.append(self.job.protocol.journal, line)
        with self.lock:
            self.job.remembered(line)

    def _fail(self, round: Round, reason: str) -> None:
        with self.lock:
            self.aggregator.accumulator.clear()
            self.job.failed(round, reason)

    def _commit(self, round: Round, aggregate: Callable[[], Model]) -> None:
        """Nothing that anyone can see changes until the new version is stored."""
        meter = self.ledger.meter(CostContext("commit"))
        record = round.record()
        version = self.aggregator.step(aggregate())
        stages = round.stages.successor(round.accumulators[:-1], record)
        self.aggregator.accumulator.clear()
        standing = self._store(version, record, round.context, stages)
        self.ledger.share("commit", meter.totals(), record.clients, padded=record.selected)
        with self.lock:
            self.aggregator.adopt(version)
            if stages.steps:
                self._counted |= dict.fromkeys(record.clients, record.iteration)
            evaluation = self.job.evaluations.take_unrecorded()
            self.job.evaluations.move_to(record.iteration)
            self.job.committed(round, standing)
        self._record(evaluation)

    def _store(self, version: "Version", record: Record, context: Context, stages: Pipeline) -> Standing:
        commit = Commit(Published(version.model), record.model_copy(update={"privacy": stages.report()}))
        for table in self.tables.values():
            table.flush()
        for companion in self._companions:
            companion.save(commit.iteration)
        self._archive.save(commit, version.state | stages.state)
        context = replace(context, commit=commit)
        return Standing(context, stages.at(context))

    def _record(self, evaluation: Line | None) -> None:
        if evaluation:
            self._archive.note(EVALUATIONS, evaluation)
