"""Round kernels, which handle the steps of a protocol."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from ...config.options import Configurable
from ..errors import Refusal
from ..messages.events import Reported
from ..messages.identity import ROLES, Role
from ..messages.requests import (
    Accepted,
    Assignment,
    CommittedModel,
    GetModel,
    GetPackage,
    PushMetrics,
    Reply,
    Request,
    StartJob,
    UpdateModel,
)
from .job import Job
from .round import Round


class RoundKernel(Configurable, ABC):
    """Answers one kind of request. It does no I/O, and all that it remembers is in the job."""

    request: ClassVar[type[Request]]
    roles: ClassVar[tuple[Role, ...]] = ("client", "worker")
    """The roles that may call it."""
    exclusive: ClassVar[bool] = True
    """If True, it is called with the job's lock held, and the job moves on afterwards if it can."""
    max_bytes: ClassVar[int | None] = None
    """The limit on a request's tensors. By default it is the size of an update."""

    def admit(self, job: Job, client: str, request: Any) -> None:
        """Raises a `Refusal` for what is plain without the tensors, so that they needn't be received."""

    @abstractmethod
    def handle(self, job: Job, client: str, request: Any) -> Reply:
        """Answers an admitted request, or raises a `Refusal` and changes nothing."""


class StartJobKernel(RoundKernel):
    """Checks a client in, and tells it whether it is selected."""

    request = StartJob

    def handle(self, job: Job, client: str, request: StartJob) -> Assignment:
        round = job.check_in(client)
        if round is None:
            return Assignment(**assignment_to(None, job))
        round.assign(client, job.clock())
        return Assignment(**assignment_to(round, job), counted=round.context.counted.get(client))


def assignment_to(round: Round | None, job: Job) -> dict[str, Any]:
    """Returns the fields of an assignment to a round. With none, it says to wait or that all is over."""
    common = {"job": job.id, "protocol": job.settings.protocol.kind, "gradients": job.protocol.gradients}
    last = job.commit.iteration
    if round:
        timing = {"iteration": round.iteration, "seconds_left": round.seconds_left(job.clock())}
        work = {"plan": round.plan, "terms": round.terms(), "packaged": round.stages.changes_downloads}
        return {"state": "train", **work, **timing, **common}
    if job.state == "finished":
        return {
            "state": "finished",
            "iteration": last,
            "plan": job.last_plan,
            "terms": job.stages.terms,
            **common,
        }
    return {"state": "wait", "iteration": last + 1, **common}


class GetModelKernel(RoundKernel):
    """Returns the last commit."""

    request = GetModel
    roles = ROLES
    exclusive = False

    def handle(self, job: Job, client: str, request: GetModel) -> CommittedModel:
        commit = job.commit
        return CommittedModel(iteration=commit.iteration, tensors=commit.model)


class GetPackageKernel(RoundKernel):
    """Returns the last commit as the job's stages prepare it for training."""

    request = GetPackage

    def handle(self, job: Job, client: str, request: GetPackage) -> CommittedModel:
        tensors = job.stages.package if job.stages.steps else job.commit.model
        return CommittedModel(iteration=job.commit.iteration, tensors=tensors)


class UpdateModelKernel(RoundKernel):
    """Takes a selected client's update."""

    request = UpdateModel

    def admit(self, job: Job, client: str, request: UpdateModel) -> None:
        _check_weight(job, request.weight)
        job.round_for(client).admit(client, request.iteration, job.clock())

    def handle(self, job: Job, client: str, request: UpdateModel) -> Accepted:
        round = job.round_for(client)
        weight, metrics = round.accept(client, request)
        job.emit(Reported(client, round.iteration, weight, metrics))
        return Accepted(iteration=request.iteration)


class PushMetricsKernel(RoundKernel):
    """Takes a client's evaluation of the last commit."""

    request = PushMetrics

    def admit(self, job: Job, client: str, request: PushMetrics) -> None:
        _check_weight(job, request.weight)
        last = job.commit.iteration
        if request.iteration != last:
            raise Refusal("late", f"the model is at iteration {last}, not {request.iteration}", 0)
        if client in job.evaluations.current.clients:
            raise Refusal("repeated", f"{client} has already evaluated iteration {request.iteration}")

    def handle(self, job: Job, client: str, request: PushMetrics) -> Accepted:
        if not job.stages.withholds:
            job.add_evaluation(client, request.metrics, request.weight)
        return Accepted(iteration=request.iteration)


def _check_weight(job: Job, weight: float) -> None:
    max_weight = job.settings.rounds.max_weight
    if weight > max_weight:
        raise Refusal("bad_update", f"the weight {weight:g} is above rounds.max_weight, {max_weight:g}")
