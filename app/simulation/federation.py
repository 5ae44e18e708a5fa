"""Clients and a job in one process, on a clock that waits for nobody."""

import logging
from collections.abc import Callable
from typing import Any

from ..client.participant import Participant, Steps, refinement
from ..errors import CommitError, Refusal, TensorError
from ..messages.requests import PullWeights, Reply, Request, StartJob, UpdateModel
from ..messages.training import Train, Training, Update
from ..rounds.attempt import Attempt
from ..rounds.dispatcher import Dispatcher
from ..rounds.hooks import FakeClock
from ..rounds.kernels import UpdateModelKernel
from ..state.commit import Commit
from .executors.executor import Executor

logger = logging.getLogger("kernelyard")

Participants = Callable[[str], Participant | None]
"""The participant behind a selected client, or None if it drops out of this attempt."""


class Turn:
    """A client's steps, taken as far as the job allows. It holds its update back until `ready`."""

    def __init__(self, dispatcher: Dispatcher, client: str, steps: Steps[None], ready: float = 0.0) -> None:
        self._dispatcher, self._client, self._steps = dispatcher, client, steps
        self._step: Request | Training | None = None
        self.ready, self.done = ready, False
        self.trained: Callable[[], Update] | None = None
        """Waits for the update, once the training has been started."""

    @property
    def training(self) -> Training | None:
        """The training that it waits to have started, if it does."""
        return self._step if isinstance(self._step, Training) and not self.trained else None

    def proceed(self) -> bool:
        """Go on until the turn ends or has to wait. False if it got nowhere."""
        moved = self._step is None
        try:
            self._step = self._step or next(self._steps)
            while True:
                try:
                    reply = self._answer(self._step)
                except Refusal as refusal:
                    self._step, moved = self._steps.throw(refusal), True
                    continue
                if reply is None:
                    return moved
                self._step, moved = self._steps.send(reply), True
        except StopIteration:
            pass
        except (Refusal, TensorError) as refusal:
            logger.warning("%s was refused: %s", self._client, refusal)
        self._step, self.done = None, True
        return True

    def _answer(self, step: Request | Training) -> Reply | Update | None:
        if isinstance(step, Training):
            trained, self.trained = self.trained, None
            return trained() if trained else None
        if isinstance(step, UpdateModel) and self._dispatcher.job.clock() < self.ready:
            return None
        reply = self._dispatcher.call(self._client, step)
        return None if reply.pending and not isinstance(step, StartJob) else reply


class Cohort:
    """Drives the selected clients. One that is slow carries its turn into later attempts."""

    def __init__(self, dispatcher: Dispatcher, clock: FakeClock, executor: Executor | None = None) -> None:
        self._dispatcher, self._clock, self._executor = dispatcher, clock, executor or Executor()
        self.turns: dict[str, Turn] = {}

    def iterate(
        self,
        participants: Participants,
        worker: Train | None,
        seconds: Callable[[str], float] = lambda client: 0,
    ) -> Commit:
        """Try the next iteration until it commits. Too many failures in a row raise a `CommitError`."""
        job, turns = self._dispatcher.job, self.turns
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
                moved = sum(turn.proceed() for turn in turns.values() if job.attempt is attempt)
                for client in [client for client, turn in turns.items() if turn.done]:
                    del turns[client]
                if job.attempt is attempt and not (self._train(attempt) or moved):
                    waits = (turn.ready - self._clock() for turn in turns.values())
                    self._clock.advance(min([attempt.seconds_left, *(w for w in waits if w > 0)]) + 1e-6)
                    job.advance()
        return job.commit

    def _train(self, attempt: Attempt) -> bool:
        """Start all who wait to train at once, so that they can train side by side. False if none does."""
        if waiting := {turn: training for turn in self.turns.values() if (training := turn.training)}:
            punctual = all(turn.ready <= self._clock() for turn in self.turns.values())
            plain = type(self._dispatcher.kernels.get("update_model")) is UpdateModelKernel
            results = self._executor.start(list(waiting.values()), punctual and plain and attempt.takes_sums)
            for turn, result in zip(waiting, results, strict=True):
                turn.trained = result
        return bool(waiting)


def _visit(participants: Participants, client: str) -> Steps[None]:
    assignment: Any = yield StartJob()
    if assignment.state == "train" and (participant := participants(client)):
        yield from participant.turn(assignment)


def _refine(worker: Train) -> Steps[None]:
    aggregate: Any = yield PullWeights()
    if aggregate.state == "train":
        yield from refinement(worker, aggregate)
