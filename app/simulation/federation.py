"""Clients and a job in one process, on a clock that waits for nobody."""

import logging
from collections.abc import Callable
from typing import Any

from ..client.participant import Participant, Steps, refinement
from ..client.training import Train
from ..errors import CommitError, Refusal, TensorError
from ..rounds.dispatcher import Dispatcher
from ..rounds.hooks import FakeClock
from ..rounds.messages import PullWeights, Request, StartJob, UpdateModel
from ..state.commit import Commit

logger = logging.getLogger("kernelyard")

Participants = Callable[[str], Participant | None]
"""The participant behind a selected client, or None if it drops out of this attempt."""


class Turn:
    """A client's steps, taken as far as the job allows. It holds its update back until `ready`."""

    def __init__(self, dispatcher: Dispatcher, client: str, steps: Steps[None], ready: float = 0.0) -> None:
        self._dispatcher, self._client, self._steps = dispatcher, client, steps
        self._request: Request | None = None
        self.ready, self.done = ready, False

    def proceed(self) -> bool:
        """Go on until the turn ends or has to wait. False if it got nowhere."""
        moved = self._request is None
        try:
            self._request = self._request or next(self._steps)
            while not (isinstance(self._request, UpdateModel) and self._dispatcher.job.clock() < self.ready):
                try:
                    reply = self._dispatcher.call(self._client, self._request)
                except Refusal as refusal:
                    self._request, moved = self._steps.throw(refusal), True
                    continue
                if reply.pending and not isinstance(self._request, StartJob):
                    break
                self._request, moved = self._steps.send(reply), True
            return moved
        except StopIteration:
            pass
        except (Refusal, TensorError) as refusal:
            logger.warning("%s was refused: %s", self._client, refusal)
        self.done = True
        return True


class Cohort:
    """Drives the selected clients. One that is slow carries its turn into later attempts."""

    def __init__(self, dispatcher: Dispatcher, clock: FakeClock) -> None:
        self._dispatcher, self._clock, self._turns = dispatcher, clock, dict[str, Turn]()

    def iterate(
        self,
        participants: Participants,
        worker: Train | None,
        seconds: Callable[[str], float] = lambda client: 0,
    ) -> Commit:
        """Try the next iteration until it commits. Too many failures in a row raise a `CommitError`."""
        job, turns = self._dispatcher.job, self._turns
        before = job.commit
        while job.commit is before:
            if job.state != "running":
                raise CommitError(job.paused or f"the job ended at iteration {before.iteration}")
            attempt = job.open()
            if attempt.deadline is None:
                raise CommitError(f"the selection chose nobody for iteration {attempt.iteration}")
            due = dict(attempt.selected)
            if worker and "pull_weights" in self._dispatcher.kernels:
                turns["worker"] = Turn(self._dispatcher, "worker", _refine(worker))
            while job.attempt is attempt and job.state == "running":
                for client in [client for client in due if client not in turns]:
                    ready, _ = self._clock() + seconds(client), due.pop(client)
                    turns[client] = Turn(self._dispatcher, client, _visit(participants, client), ready)
                if not sum(turn.proceed() for turn in turns.values() if job.attempt is attempt):
                    waits = (turn.ready - self._clock() for turn in turns.values())
                    self._clock.advance(
                        min([attempt.seconds_left, *(wait for wait in waits if wait > 0)]) + 1e-6
                    )
                    job.advance()
                for client in [client for client, turn in turns.items() if turn.done]:
                    del turns[client]
        return job.commit


def _visit(participants: Participants, client: str) -> Steps[None]:
    assignment: Any = yield StartJob()
    if assignment.state == "train" and (participant := participants(client)):
        yield from participant.turn(assignment)


def _refine(worker: Train) -> Steps[None]:
    aggregate: Any = yield PullWeights()
    if aggregate.state == "train":
        yield from refinement(worker, aggregate)
