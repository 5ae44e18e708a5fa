"""Clients and a job in one process, on a clock that waits for nobody."""

import logging
from collections.abc import Callable
from typing import Any

from ..client.participant import Participant, Steps, refinement
from ..client.training import Train
from ..errors import CommitError, Refusal
from ..rounds.dispatcher import Dispatcher
from ..rounds.hooks import FakeClock
from ..rounds.messages import PullWeights, Request, StartJob
from ..state.commit import Commit

logger = logging.getLogger("kernelyard")

Participants = Callable[[str], Participant | None]
"""The participant behind a selected client, or None if it drops out of this attempt."""


class Turn:
    """A client's steps, taken as far as the job allows."""

    def __init__(self, dispatcher: Dispatcher, client: str, steps: Steps[None]) -> None:
        self._dispatcher, self._client, self._steps = dispatcher, client, steps
        self._request: Request | None = None
        self.done = False

    def proceed(self) -> bool:
        """Go on until the turn ends or has to wait. False if it got nowhere."""
        moved = self._request is None
        try:
            self._request = self._request or next(self._steps)
            while True:
                try:
                    reply = self._dispatcher.call(self._client, self._request)
                except Refusal as refusal:
                    self._request, moved = self._steps.throw(refusal), True
                    continue
                if reply.pending:
                    return moved
                self._request, moved = self._steps.send(reply), True
        except StopIteration:
            pass
        except Refusal as refusal:
            logger.warning("%s was refused: %s", self._client, refusal)
        self.done = True
        return True


def iterate(
    dispatcher: Dispatcher, clock: FakeClock, participants: Participants, worker: Train | None
) -> Commit:
    """Try the next iteration until it commits. Too many failures in a row raise a `CommitError`."""
    job, before = dispatcher.job, dispatcher.job.commit
    while job.commit is before:
        if job.state != "running":
            raise CommitError(job.paused or f"the job ended at iteration {before.iteration}")
        attempt = job.open()
        if not attempt.selected:
            raise CommitError(f"the selection chose nobody for iteration {attempt.iteration}")
        turns = [Turn(dispatcher, client, _visit(participants, client)) for client in attempt.selected]
        if worker and "pull_weights" in dispatcher.kernels:
            turns.append(Turn(dispatcher, "worker", _refine(worker)))
        while job.attempt is attempt and job.state == "running":
            if not sum(turn.proceed() for turn in turns):
                clock.advance(attempt.seconds_left + 1e-6)
                job.advance()
            turns = [turn for turn in turns if not turn.done]
    return job.commit


def _visit(participants: Participants, client: str) -> Steps[None]:
    assignment: Any = yield StartJob()
    if assignment.state == "train" and (participant := participants(client)):
        yield from participant.turn(assignment)


def _refine(worker: Train) -> Steps[None]:
    aggregate: Any = yield PullWeights()
    if aggregate.state == "train":
        yield from refinement(worker, aggregate)
