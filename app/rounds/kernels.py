"""Round kernels: the handlers of the protocol's steps."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ...config.options import Configurable
from ..errors import Refusal
from .messages import (
    Accepted,
    Assignment,
    CommittedModel,
    GetModel,
    PushMetrics,
    Reply,
    Request,
    StartJob,
    UpdateModel,
)

if TYPE_CHECKING:
    from .job import Job

Role = Literal["client", "worker", "admin"]


class RoundKernel(Configurable, ABC):
    """Answers one kind of request. It does no I/O, and all that it remembers is in the job."""

    request: ClassVar[type[Request]]
    roles: ClassVar[tuple[Role, ...]] = ("client",)
    """Who may call it."""
    exclusive: ClassVar[bool] = True
    """If True, it is called with the job's lock held, and the job moves on afterwards if it can."""

    def admit(self, job: "Job", client: str, request: Any) -> None:
        """Raise a `Refusal` for what is plain without the tensors, so that they needn't be received."""

    @abstractmethod
    def handle(self, job: "Job", client: str, request: Any) -> Reply:
        """Answer an admitted request, or raise a `Refusal` and change nothing."""


class StartJobKernel(RoundKernel):
    """Checks a client in, and tells it whether it is selected."""

    request = StartJob

    def handle(self, job: "Job", client: str, request: StartJob) -> Assignment:
        about: dict[str, Any] = {"job": job.id, "protocol": job.settings.protocol.kind}
        if job.state == "finished":
            return Assignment(state="finished", iteration=job.commit.iteration, **about)
        attempt = job.check_in(client)
        if attempt is None or not attempt.awaits(client):
            return Assignment(state="wait", iteration=job.commit.iteration + 1, **about)
        return Assignment(
            state="train",
            iteration=attempt.iteration,
            plan=attempt.plan,
            gradients=job.protocol.gradients,
            seconds_left=attempt.seconds_left,
            **about,
        )


class GetModelKernel(RoundKernel):
    """Returns the last commit."""

    request = GetModel
    roles = ("client", "worker", "admin")
    exclusive = False

    def handle(self, job: "Job", client: str, request: GetModel) -> CommittedModel:
        commit = job.commit
        return CommittedModel(iteration=commit.iteration, tensors=commit.model)


class UpdateModelKernel(RoundKernel):
    """Takes a selected client's update."""

    request = UpdateModel

    def admit(self, job: "Job", client: str, request: UpdateModel) -> None:
        job.check_weight(request.weight)
        job.attempt_for(client).admit(client, request.iteration)

    def handle(self, job: "Job", client: str, request: UpdateModel) -> Accepted:
        job.attempt_for(client).accept(client, request)
        return Accepted(iteration=request.iteration)


class PushMetricsKernel(RoundKernel):
    """Takes a client's evaluation of the last commit."""

    request = PushMetrics
    roles = ("client", "worker")

    def admit(self, job: "Job", client: str, request: PushMetrics) -> None:
        job.check_weight(request.weight)
        if request.iteration != job.commit.iteration:
            raise Refusal(
                "late", f"the model is at iteration {job.commit.iteration}, not {request.iteration}", 0
            )
        if client in job.evaluation.clients:
            raise Refusal("repeated", f"{client} has already evaluated iteration {request.iteration}")

    def handle(self, job: "Job", client: str, request: PushMetrics) -> Accepted:
        job.evaluation.add(client, request.metrics, request.weight)
        return Accepted(iteration=request.iteration)
