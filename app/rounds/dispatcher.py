"""The one way in to the round kernels, for a simulation and for HTTP alike."""

from collections.abc import Callable
from typing import Any, TypeVar

from ..cost.ledger import Costs, add_costs
from ..cost.measurements import CostContext
from ..errors import Refusal, TensorError, suggest
from ..messages.requests import Reply, Request
from .job import Job
from .kernels import RoundKernel

T = TypeVar("T")


class Dispatcher:
    """Builds the active round kernels, and measures every call to them."""

    def __init__(self, job: Job, round_kernels: Callable[[str], RoundKernel]) -> None:
        self.job = job
        names = [*job.protocol.kernels, *(choice.kind for choice in job.settings.rounds.extra)]
        names += ["pull_rows", "push_rows"] if job.tables else []
        names += ["get_package"] if job.stages.stages else []
        self.kernels = {name: round_kernels(name) for name in names}
        self._names = {kernel.request: name for name, kernel in reversed(self.kernels.items())}

    def call(self, client: str, request: Request, name: str = "", costs: Costs | None = None) -> Reply:
        """Answer a request or raise a `Refusal`. Either way its costs are charged, and added to `costs`.

        It goes to the kernel called `name`, or else to the one that takes its type.
        """
        context = CostContext(name or self._names.get(type(request), type(request).__name__), client)
        return self._in_turn(context.kernel, self._measured, request, context, costs)

    def admit(self, client: str, request: Request, name: str) -> None:
        """Raise the `Refusal` that a request would get whatever its tensors."""
        self._in_turn(name, lambda kernel: kernel.admit(self.job, client, request))

    def _in_turn(self, name: str, work: Callable[..., T], *args: Any) -> T:
        """The job advances outside the request's meter, since a commit's cost is shared."""
        if (kernel := self.kernels.get(name)) is None:
            raise Refusal("unknown", f"no active round kernel takes {name}. {suggest(name, self.kernels)}")
        if not kernel.exclusive:
            return work(kernel, *args)
        with self.job.lock:
            self.job.advance()
            result = work(kernel, *args)
            self.job.advance()
            return result

    def _measured(
        self, kernel: RoundKernel, request: Request, context: CostContext, costs: Costs | None
    ) -> Reply:
        meter = self.job.ledger.meter(context)
        try:
            context.bytes += _size(request)
            kernel.admit(self.job, context.client, request)
            reply = kernel.handle(self.job, context.client, request)
            context.bytes += _size(reply)
            return reply
        except TensorError as error:
            raise Refusal("bad_update", str(error)) from None
        finally:
            self.job.ledger.charge(context, totals := meter.totals())
            if costs is not None:
                add_costs(costs, totals)


def _size(message: Request | Reply) -> int:
    tensors = message.__dict__.get("tensors") or {}
    return len(message.model_dump_json()) + sum(getattr(array, "nbytes", 0) for array in tensors.values())
