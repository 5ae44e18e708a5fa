"""Round kernels: the handlers of the protocol's steps."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, Literal, get_args

from ...config.options import Configurable
from ..errors import Refusal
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
from ..tensors.wire import size_limit

if TYPE_CHECKING:
    from .attempt import Attempt
    from .job import Job

Role = Literal["client", "worker", "admin"]


class RoundKernel(Configurable, ABC):
    """Answers one kind of request. It does no I/O, and all that it remembers is in the job."""

    request: ClassVar[type[Request]]
    roles: ClassVar[tuple[Role, ...]] = ("client", "worker")
    """Who may call it."""
    exclusive: ClassVar[bool] = True
    """If True, it is called with the job's lock held, and the job moves on afterwards if it can."""

    def max_bytes(self, job: "Job") -> int:
        """The limit on a request's tensors, once encoded."""
        model = job.aggregator.model
        # Masks take eight bytes a value, and control variates four more.
        widened = job.protocol.attempt.masked or job.stages.stages
        return size_limit(model) + (8 * sum(array.size for array in model.values()) if widened else 0)

    def admit(self, job: "Job", client: str, request: Any) -> None:
        """Raise a `Refusal` for what is plain without the tensors, so that they needn't be received."""

    @abstractmethod
    def handle(self, job: "Job", client: str, request: Any) -> Reply:
        """Answer an admitted request, or raise a `Refusal` and change nothing."""


class StartJobKernel(RoundKernel):
    """Checks a client in, and tells it whether it is selected."""

    request = StartJob

    def handle(self, job: "Job", client: str, request: StartJob) -> Assignment:
        attempt = job.check_in(client)
        if attempt is None or not attempt.awaits(client):
            return Assignment(**about(job, None))
        attempt.assign(client)
        return Assignment(**about(job, attempt), counted=job.counted.get(client))


def about(job: "Job", attempt: "Attempt | None") -> dict[str, Any]:
    """The fields of an assignment to `attempt`, or of one to wait."""
    common = {"job": job.id, "protocol": job.settings.protocol.kind, "gradients": job.protocol.gradients}
    if attempt:
        timing = {"iteration": attempt.iteration, "seconds_left": attempt.seconds_left}
        return {"state": "train", "plan": attempt.plan, "terms": attempt.terms(), **timing, **common}
    if job.state == "finished":
        last = job.commit.iteration
        return {
            "state": "finished",
            "iteration": last,
            "plan": job.plan(last),
            "terms": job.stages.terms(),
            **common,
        }
    return {"state": "wait", "iteration": job.commit.iteration + 1, **common}


class GetModelKernel(RoundKernel):
    """Returns the last commit."""

    request = GetModel
    roles = get_args(Role)
    exclusive = False

    def handle(self, job: "Job", client: str, request: GetModel) -> CommittedModel:
        commit = job.commit
        return CommittedModel(iteration=commit.iteration, tensors=commit.model)


class GetPackageKernel(RoundKernel):
    """Returns the last commit as the job's stages prepare it for training."""

    request = GetPackage

    def handle(self, job: "Job", client: str, request: GetPackage) -> CommittedModel:
        return CommittedModel(iteration=job.commit.iteration, tensors=job.stages.package(job.commit))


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

    def admit(self, job: "Job", client: str, request: PushMetrics) -> None:
        job.check_weight(request.weight)
        if request.iteration != job.commit.iteration:
            raise Refusal(
                "late", f"the model is at iteration {job.commit.iteration}, not {request.iteration}", 0
            )
        if client in job.evaluations.current.clients:
            raise Refusal("repeated", f"{client} has already evaluated iteration {request.iteration}")

    def handle(self, job: "Job", client: str, request: PushMetrics) -> Accepted:
        if job.may_publish(client):
            job.evaluations.current.add(client, request.metrics, request.weight)
        return Accepted(iteration=request.iteration)
