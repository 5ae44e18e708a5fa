"""The hybrid protocol: a trusted worker trains on each aggregate before it is committed."""

import uuid
from typing import TYPE_CHECKING

from ..errors import CommitError, Refusal
from ..messages.requests import Accepted, Aggregate, PullWeights, PushWeights
from ..state.commit import Published
from ..tensors.model import Model, writable_copy
from .attempt import Attempt
from .kernels import RoundKernel, about
from .protocols import Protocol

if TYPE_CHECKING:
    from .job import Job


class HybridAttempt(Attempt):
    """Once the clients are done, the worker gets a deadline of its own."""

    name = ""
    aggregate: Published | None = None
    refined: Model | None = None
    _failure: CommitError | None = None

    @property
    def collecting(self) -> bool:
        return self.aggregate is None

    def is_over(self) -> bool:
        if self.collecting and super().is_over():
            try:
                super().settle()
                self.aggregate = Published(self.job.aggregator.aggregate(self.order))
            except CommitError as failure:
                self._failure = failure
                return True
            self.name = uuid.uuid4().hex
            self.start_clock()
            self.job.notify()
        return self.refined is not None or not self.seconds_left

    def settle(self) -> None:
        if self.refined is None:
            raise self._failure or CommitError("no worker pushed its weights by the deadline")

    def commit(self) -> None:
        assert self.refined is not None
        self.commit_aggregate(self.refined)


class Hybrid(Protocol):
    """A trusted worker pulls each aggregate, trains on it and pushes it back before the commit."""

    kernels = (*Protocol.kernels, "pull_weights", "push_weights")
    attempt = HybridAttempt


def _refining(job: "Job") -> HybridAttempt | None:
    attempt = job.attempt
    if isinstance(attempt, HybridAttempt) and not attempt.collecting and attempt.refined is None:
        return attempt
    return None


class PullWeightsKernel(RoundKernel):
    """Gives a worker the aggregate, once there is one."""

    request = PullWeights
    roles = ("worker",)

    def handle(self, job: "Job", client: str, request: PullWeights) -> Aggregate:
        attempt = _refining(job) if job.state == "running" else None
        return Aggregate(
            **about(job, attempt),
            attempt=attempt.name if attempt else "",
            tensors=attempt and attempt.aggregate,
        )


class PushWeightsKernel(RoundKernel):
    """Takes a worker's weights in place of the aggregate."""

    request = PushWeights
    roles = ("worker",)

    def admit(self, job: "Job", client: str, request: PushWeights) -> None:
        if (attempt := _refining(job)) is None or attempt.name != request.attempt:
            raise Refusal("late", "that aggregate is no longer waiting for a worker", 0)

    def handle(self, job: "Job", client: str, request: PushWeights) -> Accepted:
        assert isinstance(job.attempt, HybridAttempt)
        job.attempt.refined = writable_copy(job.aggregator.checked(request.tensors))
        return Accepted(iteration=job.attempt.iteration)
