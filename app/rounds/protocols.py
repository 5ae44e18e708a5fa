"""Protocols: which round kernels are active, and how an iteration runs."""

from typing import ClassVar

from ...config.options import Configurable
from .attempt import Attempt


class Protocol(Configurable):
    """Clients train the model, and their updates are aggregated."""

    kernels: ClassVar[tuple[str, ...]] = ("start_job", "get_model", "update_model", "push_metrics")
    attempt: ClassVar[type[Attempt]] = Attempt
    gradients: ClassVar[bool] = False
    """True if an update is a gradient, and not a model."""
