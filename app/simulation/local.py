"""Clients and their job in one process, on a clock that waits for nobody."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

from ..client.participant import Attendee
from ..client.transport import Transport
from ..client.turn import Steps, Turn
from ..errors import CommitError, Refusal, TensorError
from ..messages.commit import Commit
from ..messages.identity import Identity
from ..messages.requests import Reply, Request, StartJob, UpdateModel
from ..rounds.dispatcher import Dispatcher
from ..rounds.hooks import FakeClock
from ..rounds.kernels import UpdateModelKernel
from ..rounds.round import Round
from .executors.executor import Executor

logger = logging.getLogger("kernelyard")

WORKER = "worker"

Attendees = Callable[[str], Attendee | None]
"""Returns the attendee behind a selected client, or None if that drops out of this attempt."""


class _StillTraining(Reply):
    @property
    def pending(self) -> bool:
        return True


class LocalTransport(Transport):
    """Calls the dispatcher directly. It holds an update back until the job's clock reads `ready`."""

    def __init__(self, dispatcher: Dispatcher, caller: Identity, ready: float = 0.0) -> None:
        self._dispatcher = dispatcher
        self._caller = caller
        self._ready = ready

    def call(self, request: Request) -> Any:
        if isinstance(request, UpdateModel) and self._dispatcher.coordinator.clock() < self._ready:
            return _StillTraining()
        return self._dispatcher.call(self._caller, request)


class LocalClients:
    """Takes the turns of the selected clients. One that is slow carries its turn into later rounds."""

    def __init__(self, dispatcher: Dispatcher, clock: FakeClock, executor: Executor | None = None) -> None:
        self._dispatcher = dispatcher
        self._coordinator = dispatcher.coordinator
        self._clock = clock
        self._executor = executor or Executor()
        self._ready: dict[str, float] = {}
        self.turns: dict[str, Turn[Any]] = {}

    def iterate(
        self,
        roster: Sequence[str],
        attendees: Attendees,
        worker: Attendee | None,
        seconds: Callable[[str], float] = lambda client: 0,
    ) -> Commit:
        """Tries the next iteration until it commits. Too many failures in a row raise a `CommitError`.

        Clients are drawn from the `roster`, and each takes its `seconds` to train.
        """
        job = self._coordinator.job
        before = job.commit
        while job.commit is before:
            if job.state != "running":
                raise CommitError(job.paused or f"the job ended at iteration {before.iteration}")
            job.invite(roster)
            self._coordinator.advance()
            if job.round is None:
                continue
            if job.round.deadline is None:
                raise CommitError(f"the selection chose nobody for iteration {job.round.iteration}")
            if worker and worker.check_in.kernel in self._dispatcher.kernels:
                self._start(Identity(WORKER, "worker"), worker.attend(), 0)
            self._see_through(job.round, attendees, seconds)
        return job.commit

    def _see_through(self, round: Round, attendees: Attendees, seconds: Callable[[str], float]) -> None:
        job = self._coordinator.job
        due = dict(round.selected)
        while job.round is round and job.state == "running":
            for client in [client for client in due if client not in self.turns]:
                del due[client]
                self._start(Identity(client), _visit(attendees, client), seconds(client))
            moved = [self._proceed(client) for client in list(self.turns) if job.round is round]
            if job.round is round and not (self._train(round) or any(moved)):
                now = self._clock()
                waits = [ready - now for ready in self._ready.values() if ready > now]
                self._clock.advance(min([round.seconds_left(now), *waits]) + 1e-6)
                self._coordinator.advance()

    def _start(self, caller: Identity, steps: Steps[Any], seconds: float) -> None:
        ready = self._ready[caller.client] = self._clock() + seconds
        self.turns[caller.client] = Turn(steps, LocalTransport(self._dispatcher, caller, ready))

    def _proceed(self, client: str) -> bool:
        """Takes a client's turn as far as it goes. A bad update ends only that turn."""
        turn = self.turns[client]
        try:
            moved = turn.proceed()
            if not turn.done:
                return moved
        except Refusal:
            pass  # the job's observers have heard of it
        except TensorError as error:
            logger.warning("the update of %s can't be sent: %s", client, error)
        del self.turns[client], self._ready[client]
        return True

    def _train(self, round: Round) -> bool:
        """Starts all who wait to train at once, so that they can train side by side. False if none does."""
        waiting = {turn: turn.training for turn in self.turns.values() if turn.training}
        if not waiting:
            return False
        punctual = max(self._ready.values()) <= self._clock()
        plain = type(self._dispatcher.kernels.get("update_model")) is UpdateModelKernel
        updates = self._executor.start(
            list(waiting.values()), may_sum=punctual and plain and round.takes_sums
        )
        for turn, update in zip(waiting, updates, strict=True):
            turn.start_training(update)
        return True


def _visit(attendees: Attendees, client: str) -> Steps[None]:
    """A client that drops out does so after it has been told to train."""
    assignment = yield StartJob()
    attendee = attendees(client) if assignment.state == "train" else None
    if attendee:
        yield from attendee.turn(assignment)
