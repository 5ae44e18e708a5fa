"""What the user's training and evaluation functions are given, and what they return."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import TaskError, suggest
from ..tensors.model import Array, Model


class Plan(dict[str, Any]):
    """The iteration and the job's `plan`. Keys can also be read as attributes."""

    iteration: int
    gradients: bool = False
    """True if the job wants a gradient in place of a trained model."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"job.plan has no {name!r}. {suggest(name, self)}")
        return self[name]


@dataclass(frozen=True)
class Update:
    """New values for every tensor. The weight is usually the number of examples."""

    model: Model
    weight: float = 1.0
    metrics: Mapping[str, float] = field(default_factory=dict)
    step_size: float | None = None
    """For SCAFFOLD: the sum of the learning rates of the local steps."""
    change: Array | None = field(default=None, repr=False)
    """Set by a stage: the change to the float tensors, before it was rounded to their dtypes."""


@dataclass(frozen=True)
class Evaluation:
    """How a model does on a client's data. The weight is usually the number of examples."""

    metrics: Mapping[str, float]
    weight: float = 1.0


Train = Callable[[dict[str, Array], Plan], Update]
Evaluate = Callable[[dict[str, Array], Plan], Evaluation | Mapping[str, float]]


@dataclass(frozen=True)
class Training:
    """A call of a training function, for whoever drives a turn to make where it likes."""

    train: Train
    model: Model
    plan: Plan

    def run(self) -> Update:
        """Writable arrays are ours to give away, as when they came over the network. Others are copied."""
        model = {name: array if array.flags.writeable else array.copy() for name, array in self.model.items()}
        if not isinstance(result := self.train(model, self.plan), Update):
            raise TaskError(
                f"train should return kernelyard.Update(model, weight), not {type(result).__name__}"
            )
        return result
