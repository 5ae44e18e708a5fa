"""A running job: its last commit, its open attempt, and the step from one to the next."""

import asyncio
import inspect
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from pydantic import JsonValue, TypeAdapter
from pydantic_core import to_jsonable_python

from ...config.settings import Settings
from ..cost.ledger import Ledger
from ..cost.measurements import CostContext
from ..errors import CommitError, Refusal, StateError, TaskError
from ..stages.pipeline import Pipeline
from ..state.commit import Commit, Published, Record
from ..state.store import Store
from ..state.summary import SummaryWriter
from ..tensors.model import Model
from .attempt import Attempt
from .hooks import Clock, OnCommit, Planner, Selection
from .metrics import Evaluations
from .presence import Presence
from .protocols import Protocol

if TYPE_CHECKING:
    from ..aggregator.aggregator import Aggregator
    from ..cache.table import Table

logger = logging.getLogger("kernelyard")

_PLAN = TypeAdapter(dict[str, JsonValue], config={"allow_inf_nan": False})


class Job:
    """The state that round kernels share. Enter it to open or resume; hold `lock` to change it.

    With no `state_dir` nothing is stored. With a `roster`, clients are drawn from it, and not from
    those that have checked in.
    """

    commit: Commit
    aggregator: "Aggregator"

    def __init__(
        self,
        model: Model,
        *,
        settings: Settings,
        protocol: Protocol,
        aggregators: "Callable[..., Aggregator]",
        stores: Callable[[Path], Store],
        tables: "Callable[..., Table]",
        stages: Pipeline,
        ledger: Ledger,
        selection: Selection,
        planner: Planner,
        on_commit: OnCommit,
        clock: Clock,
        description: Callable[[], dict[str, Any]],
        state_dir: Path | None = None,
        buffers: Iterable[str] = (),
        roster: Sequence[str] = (),
    ) -> None:
        self.settings, self.protocol, self.stages, self.ledger = settings, protocol, stages, ledger
        self.evaluator: str | None = None
        """Who evaluates on data that is no client's, if anyone does."""
        self.selection, self._planner, self.clock = selection, planner, clock
        self.aggregator = aggregators(model, buffers=buffers, spill_dir=state_dir)
        self.store = stores(state_dir) if state_dir else None
        self.tables = {name: tables(name, state_dir) for name in settings.tables}
        self.id, self.lock = uuid.uuid4().hex, threading.RLock()
        self.attempt: Attempt | None = None
        self.counted: dict[str, int] = {}
        """The last iteration that each client was counted in. Only stages need it."""
        self.failures = 0
        """Failed attempts since the last commit."""
        self.paused: str | None = None
        """The reason, while it is paused."""
        self.watchers: list[Callable[[], object]] = []
        """Each is called when an answer of "not yet" may have changed."""
        self.before_commit: Callable[[int], object] = lambda iteration: None
        """For state that is stored beside the commits."""
        self.run_coroutine: Callable[[Any], object] = asyncio.run
        """How an async `on_commit` is run."""
        self._on_commit, self._description, self.roster = on_commit, description, roster
        self._summary: SummaryWriter | None = None
        self._presence = Presence(clock, settings.rounds.deadline)
        self._failure_limit = settings.rounds.max_failures
        self._resources = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            if self.store:
                stack.enter_context(self.store)
            stack.callback(self.aggregator.close)
            for table in self.tables.values():
                stack.enter_context(table)
            if self.store and (stored := self.store.resume(like=self.aggregator.model)):
                self.aggregator.restore(stored[0].model, stored[1])
                self.commit = Commit(Published(self.aggregator.model), stored[0].record)
                self.stages.open(self, stored[1], self.commit.iteration)
                self.counted = self.store.counted(self.commit.iteration) if self.stages.stages else {}
            else:
                self.stages.open(self, {}, 0)
                self.commit = self._save(Record(iteration=0, time=time.time()))
            self.id = self.store.job if self.store else self.id
            self.evaluations = Evaluations(self.store, self.commit.iteration)
            stack.callback(self.evaluations.record)
            if self.store:
                resumed = self.commit.iteration > 0
                self._summary = SummaryWriter(self.store.folder, self._description(), self._totals, resumed)
                stack.callback(self._summary.write)
            self._resources = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self._resources.close()

    @property
    def state(self) -> Literal["running", "paused", "finished"]:
        if self.commit.iteration >= self.settings.job.iterations or self.stages.exhausted:
            return "finished"
        return "paused" if self.paused else "running"

    def status(self) -> dict[str, Any]:
        """Where it stands. This takes no lock, so it answers during a commit."""
        attempt, commit = self.attempt, self.commit
        return {
            "job": self.id,
            "state": self.state,
            "reason": self.paused
            or (self.stages.exhausted if commit.iteration < self.settings.job.iterations else None),
            "privacy": commit.record.privacy,
            "iteration": commit.iteration,
            "iterations": self.settings.job.iterations,
            "selected": len(attempt.selected) if attempt else 0,
            "reported": len(attempt.reports.clients) if attempt else 0,
            "seconds_left": attempt.seconds_left if attempt else None,
            "failures": self.failures,
            "metrics": commit.record.metrics,
            "tables": {name: vars(table.statistics) for name, table in self.tables.items()},
            "evaluation": self.evaluations.latest,
        }

    def plan(self, iteration: int) -> dict[str, Any]:
        """As JSON values. A mapping in the planner's place is the plan of every iteration."""
        plan = self._planner(iteration) if callable(self._planner) else self._planner
        try:
            return _PLAN.validate_python(
                to_jsonable_python(dict(plan) | self.stages.plan(), fallback=lambda value: value.tolist())
            )
        except (AttributeError, TypeError, ValueError) as error:
            raise TaskError(f"a plan should be a mapping of finite JSON values, not {plan!r:.200}") from error

    def open(self) -> Attempt:
        """The open attempt. If there is none, one starts with a fresh draw."""
        if self.attempt is None:
            attempt = self.protocol.attempt(self)
            attempt.offer(self._candidates)
            self.attempt = attempt
        return self.attempt

    def check_in(self, client: str) -> Attempt | None:
        """Note that a client is ready, and offer it any free place. None unless the job is running."""
        self._presence.see(client)
        if self.state != "running":
            return None
        if self.attempt and client not in self.attempt.selected:
            before = len(self.attempt.selected)
            self.attempt.offer(self._candidates)
            if len(self.attempt.selected) > before + (client in self.attempt.selected):
                self.notify()  # others were chosen, who may be waiting
        return self.open()

    def leave(self, client: str) -> None:
        """A client that hung up while it waited is not drawn until it is back."""
        with self.lock:
            self._presence.settle([client], reported=())

    def attempt_for(self, client: str) -> Attempt:
        """The open attempt, or a `Refusal` if no update is expected."""
        if self.state == "finished":
            raise Refusal("finished", f"the job ended at iteration {self.commit.iteration}")
        if self.attempt is None and not self.protocol.holds_place(client):
            raise Refusal("late", f"{client} holds no place in an open iteration. Call start_job", 0)
        return self.open()

    def may_publish(self, client: str) -> bool:
        return client == self.evaluator or not self.stages.withholds

    def check_weight(self, weight: float) -> None:
        if weight > (most := self.settings.rounds.max_weight):
            raise Refusal("bad_update", f"the weight {weight:g} is above rounds.max_weight, {most:g}")

    def advance(self) -> None:
        """Commit the open attempt or give it up, if its time has come."""
        with self.lock:
            if self.state == "running" and (attempt := self.attempt) and attempt.is_over():
                self._conclude(attempt)
                self.notify()
            elif self.state == "finished":  # no later commit will come to record it
                self.evaluations.record()

    def pause(self, reason: str) -> None:
        """Updates that are under way still count, but nothing starts or commits."""
        with self.lock:
            self.paused = reason

    def resume(self) -> None:
        with self.lock:
            if self.paused and self.attempt and self.attempt.selected:
                self.attempt.start_clock()
            self.paused, self._failure_limit = None, self.failures + self.settings.rounds.max_failures
            self.advance()
            self.notify()

    def notify(self) -> None:
        for watcher in self.watchers:
            watcher()

    def _candidates(self) -> Sequence[str]:
        return self.roster or self._presence.clients()

    def _conclude(self, attempt: Attempt) -> None:
        self.attempt, reports = None, attempt.reports
        self._presence.settle(attempt.selected, reports.clients)
        meter, before = self.ledger.meter(CostContext("commit")), self.aggregator.version
        restore_stages = self.stages.checkpoint()
        record = Record(
            iteration=attempt.iteration,
            time=time.time(),
            attempts=attempt.number,
            selected=len(attempt.selected),
            clients=sorted(reports.clients),
            weight=sum(reports.clients.values()),
            metrics=reports.means,
        )
        try:
            attempt.settle()
            self.stages.commit(attempt, attempt.commit)
            commit = self._save(record)
        except BaseException as error:
            self.aggregator.discard()
            self.aggregator.version = before
            restore_stages()
            self._fail(attempt, error)
            if isinstance(error, CommitError | StateError):
                return
            raise
        self.evaluations.move_to(commit.iteration)
        self.commit, self.failures, self._failure_limit = commit, 0, self.settings.rounds.max_failures
        self.counted |= dict.fromkeys(record.clients if self.stages.stages else (), commit.iteration)
        self.ledger.share("commit", meter.totals(), record.clients, padded=record.selected)
        if self._summary:
            self._summary.committed(last=self.state == "finished")
        try:
            if inspect.iscoroutine(outcome := self._on_commit(commit)):
                self.run_coroutine(outcome)
        except Exception:
            logger.exception("on_commit failed for iteration %d, which stands", commit.iteration)

    def _save(self, record: Record) -> Commit:
        commit = Commit(
            Published(self.aggregator.model), record.model_copy(update={"privacy": self.stages.report()})
        )
        for table in self.tables.values():
            table.flush()
        self.before_commit(commit.iteration)
        if self.store:
            self.store.save(commit, self.aggregator.version.state | self.stages.state)
        return commit

    def _totals(self) -> dict[str, Any]:
        costs = {"costs": self.ledger.by_kernel(), "client_costs": self.ledger.by_client()}
        return costs | {"tables": self.status()["tables"]}

    def _fail(self, attempt: Attempt, error: BaseException) -> None:
        self.failures += 1
        if isinstance(error, Exception):
            logger.warning("iteration %d, attempt %d, failed: %s", attempt.iteration, attempt.number, error)
        if self.failures >= self._failure_limit:
            self.pause(f"iteration {attempt.iteration} failed {self.failures} times in a row: {error}")
            logger.error("the job is paused after %d failures in a row", self.failures)
