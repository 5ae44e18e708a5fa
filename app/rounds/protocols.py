"""Protocols: which round kernels are active, and how an iteration runs."""

from collections.abc import Iterator
from typing import ClassVar

from ...config.options import Configurable
from ...config.settings import Settings
from ..errors import Problem
from .attempt import Attempt


class Protocol(Configurable):
    """Clients train the model, and their updates are aggregated."""

    kernels: ClassVar[tuple[str, ...]] = ("start_job", "get_model", "update_model", "push_metrics")
    attempt: ClassVar[type[Attempt]] = Attempt
    gradients: ClassVar[bool] = False
    """True if an update is a gradient, and not a model."""

    def holds_place(self, client: str) -> bool:
        """Whether a client keeps its place from one attempt to the next."""
        return False

    def quorum(self, settings: Settings) -> int:
        """The fewest updates that it commits."""
        return settings.rounds.quorum

    def problems(self, settings: Settings) -> Iterator[Problem]:
        """What in the other settings it can't work with."""
        if self.gradients and settings.optimizer is None:
            yield Problem(
                ("protocol",), f"{settings.protocol.kind} needs an optimizer to apply the gradients"
            )


class ParameterServer(Protocol):
    """Workers push gradients, which are averaged and applied by the optimizer."""

    gradients = True
