"""Which kernels each tensor of a model gets."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...config.choices import Choice
from ...config.settings import Settings
from ..tensors.spec import TensorSpec, role_of

Lookup = Callable[..., Any]
"""A family of kernels: called with a kind, a spec and options."""


@dataclass(frozen=True)
class Assignment:
    """A frozen tensor has no aggregation, and keeps its first value."""

    spec: TensorSpec
    aggregation: Choice | None
    optimizer: Choice | None


def assign(specs: Sequence[TensorSpec], settings: Settings, buffers: Iterable[str] = ()) -> list[Assignment]:
    """Apply the settings to each tensor. `buffers` holds the globs that a task declares."""
    buffers = tuple(buffers)
    return [
        Assignment(
            replace(spec, role=role_of(spec.name, buffers), device=settings.device),
            settings.aggregation,
            settings.optimizer,
        )
        for spec in specs
    ]
