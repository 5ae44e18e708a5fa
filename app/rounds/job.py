"""Where a job stands. Nothing here does I/O or calls the user's code: that is left to the coordinator."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from ..errors import Refusal
from ..messages import events
from ..messages.commit import Commit
from ..messages.metrics import Metric
from .context import Context
from .evaluations import Evaluations
from .hooks import Clock, Draw
from .outcomes import Failed, NewModel, Remember, Waiting
from .pipeline import Pipeline
from .presence import Presence
from .protocol import Protocol
from .round import Opening, Round

if TYPE_CHECKING:
    from ..aggregator.by_kernels import KernelAccumulator
    from ..cache.table import Table


class NotYet(Exception):
    """The request can be answered only after the coordinator has advanced. Nothing was changed."""


class Standing(NamedTuple):
    """The last commit and the stages that go with it. A commit replaces the whole."""

    context: Context
    stages: Pipeline


class Due(NamedTuple):
    """An outcome that the coordinator has yet to act on."""

    round: Round
    outcome: Remember | NewModel | Failed


class Job:
    """What round kernels are given. Those that are `exclusive` may change it, and others may read it."""

    def __init__(
        self,
        id: str,
        standing: Standing,
        protocol: Protocol,
        tables: "Mapping[str, Table]",
        evaluations: Evaluations,
        clock: Clock,
        emit: Callable[[events.Event], None],
    ) -> None:
        self.id = id
        self.standing = standing
        self.settings = standing.context.settings
        self.protocol = protocol
        self.tables = tables
        self.evaluations = evaluations
        self.clock = clock
        self.emit = emit
        self.round: Round | None = None
        self.due: Due | None = None
        self.last_plan: dict[str, Any] = {}
        """The plan of the last commit, which goes with the final evaluation."""
        self.failures = 0
        """How many attempts have failed since the last commit."""
        self.paused: str | None = None
        """The reason, while it is paused."""
        self.news = 0
        """Rises whenever an answer of "not yet" may have changed."""
        self.chores = 0
        """Rises whenever a request leaves work that it should see done before it is answered."""
        self._presence = Presence(self.settings.rounds.deadline, emit)
        self._roster: Sequence[str] = ()
        self._failure_limit = self.settings.rounds.max_failures
        self._rng = random.Random()
        self._wants_draw = False
        self._someone_waits = False
        self._asking: set[str] = set()
        self._considered: set[str] = set()

    @property
    def commit(self) -> Commit:
        return self.standing.context.commit

    @property
    def stages(self) -> Pipeline:
        return self.standing.stages

    @property
    def state(self) -> Literal["running", "paused", "finished"]:
        context, stages = self.standing
        if context.commit.iteration >= self.settings.job.iterations or stages.exhausted:
            return "finished"
        return "paused" if self.paused else "running"

    @property
    def early_end(self) -> str | None:
        """Why it has finished before `job.iterations`, if it has."""
        return self.stages.exhausted if self.commit.iteration < self.settings.job.iterations else None

    def status(self) -> dict[str, Any]:
        """Returns where it stands, as JSON values. This needs no lock."""
        round = self.round
        record = self.commit.record
        return {
            "job": self.id,
            "state": self.state,
            "reason": self.paused or self.early_end,
            "privacy": record.privacy,
            "iteration": record.iteration,
            "iterations": self.settings.job.iterations,
            "selected": len(round.selected) if round else 0,
            "reported": len(round.reports.clients) if round else 0,
            "seconds_left": round.seconds_left(self.clock()) if round else None,
            "failures": self.failures,
            "metrics": record.metrics,
            "tables": {name: vars(table.statistics) for name, table in self.tables.items()},
            "evaluation": self.evaluations.latest,
        }

    # What round kernels do.

    def check_in(self, client: str) -> Round | None:
        """Notes that a client is ready, and returns the round that it should train for, if there is one."""
        self._presence.see(client, self.clock())
        considered = client in self._considered
        self._considered.discard(client)
        if self.state != "running":
            return None
        round = self.round
        may_be_chosen = round is None or (round.free_places and client not in round.selected)
        if may_be_chosen and not (considered or self.due):
            self._asking.add(client)
            self._wants_draw = True
            raise NotYet
        if round and round.awaits(client):
            return round
        self._someone_waits = True
        return None

    def round_for(self, client: str) -> Round:
        """Returns the open round, or raises a `Refusal` if nothing is expected of this client."""
        if self.state == "finished":
            raise Refusal("finished", f"the job ended at iteration {self.commit.iteration}")
        if self.round:
            return self.round
        if self.protocol.holds_place(client):
            self._wants_draw = True
            raise NotYet
        raise Refusal("late", f"{client} holds no place in an open iteration. Call start_job", 0)

    def add_evaluation(self, client: str, metrics: Mapping[str, Metric], weight: float) -> None:
        """Takes an evaluation of the last commit."""
        current = self.evaluations.current
        current.add(client, metrics, weight)
        self.emit(events.Evaluated(self.commit.iteration, len(current.clients), dict(current.means)))
        if self.state == "finished":  # no later commit will come to record it
            self.chores += 1

    def leave(self, client: str, reason: str) -> None:
        """A client that has left is not drawn until it checks in again."""
        self._presence.forget(client, reason)

    def pause(self, reason: str) -> None:
        """Updates that are under way still count, but nothing starts or commits."""
        self.paused = reason
        self.emit(events.Paused(reason))

    def resume(self) -> None:
        if self.paused:
            self.emit(events.Resumed())
            if self.round and self.round.selected:
                self.round.start_clock(self.clock())
        self.paused = None
        self._failure_limit = self.failures + self.settings.rounds.max_failures
        self.news += 1

    def tick(self) -> bool:
        """Asks the open round how it stands. Returns True if that has just left an outcome `due`."""
        round = self.round
        if round is None or self.due or self.paused:
            return False
        outcome = round.tick(self.clock())
        if isinstance(outcome, Waiting):
            self.news += outcome.news
            return False
        self.due = Due(round, outcome)
        self.chores += 1
        if not isinstance(outcome, Remember):
            self.round = None
        return True

    # What the coordinator does.

    def invite(self, roster: Sequence[str]) -> None:
        """Asks for a draw. From now on clients are drawn from this roster, and not from those present."""
        self._roster = roster
        self._wants_draw = True

    def take_request_for_draw(self) -> bool:
        """Returns whether anyone wants a draw. Those who asked get their answer when they ask again."""
        wanted = self._wants_draw and self.state != "finished"
        self._wants_draw = False
        self._considered |= self._asking
        self._asking.clear()
        return wanted

    def open_round(self, plan: dict[str, Any], kernels: "KernelAccumulator") -> Round:
        context, stages = self.standing
        attempt = self.failures + 1
        quorum = self.protocol.quorum(self.settings)
        opening = Opening(context, stages, kernels, attempt, plan, quorum, self.clock())
        round = self.round = self.protocol.round(opening)
        seed = f"{self.settings.job.seed}/{round.iteration}/{attempt}"
        self._rng = random.SystemRandom() if stages.withholds else random.Random(seed)
        return round

    def draw(self, round: Round) -> tuple[Sequence[str], Draw]:
        """Returns the arguments of the `selection` hook. The count is 0 if nobody may be selected."""
        if self.paused or not round.free_places:
            return (), Draw(0, round.iteration, self._rng)
        present = self._roster or self._presence.clients(self.clock())
        return round.candidates(present), Draw(round.free_places, round.iteration, self._rng)

    def select(self, round: Round, chosen: Iterable[str]) -> None:
        if round is not self.round:
            return
        before = len(round.selected)
        round.select(chosen, self.clock())
        newcomers = list(round.selected)[before:]
        for client in newcomers:
            self.emit(events.Selected(client, round.iteration))
        if not self._considered.issuperset(newcomers):  # others were chosen, who may be waiting
            self.news += 1

    def remembered(self, line: Any) -> None:
        self.protocol.recall([line])
        self.due = None

    def committed(self, round: Round, standing: Standing) -> None:
        self.standing = standing
        self.last_plan = round.plan
        self.failures = 0
        self._failure_limit = self.settings.rounds.max_failures
        self.emit(events.Committed(self.commit))
        if self.state == "finished":
            self.emit(events.Finished(self.commit.iteration, self.early_end))
        self._close(round)

    def failed(self, round: Round, reason: str) -> None:
        self.failures += 1
        self.emit(events.AttemptFailed(round.iteration, round.attempt, reason))
        if self.failures >= self._failure_limit:
            self.pause(f"iteration {round.iteration} failed {self.failures} times in a row: {reason}")
        self._close(round)

    def _close(self, round: Round) -> None:
        now = self.clock()
        for client in round.selected:
            if client in round.reports.clients:
                self._presence.see(client, now)
            elif not self.protocol.holds_place(client):
                self._presence.forget(client, f"it did not report for iteration {round.iteration}")
        self.round = None
        self.due = None
        # If clients are waiting, the next round opens before they are woken, so that each asks only once.
        self._wants_draw |= self._someone_waits and not (self.paused or self._roster)
        self._someone_waits = False
        self._considered.clear()
        self.news += 1
