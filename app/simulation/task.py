"""The interface that users implement to have their own model trained."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from traceback import extract_tb

import numpy as np

from ...config.options import Configurable
from ..client.training import Plan, Train, Update
from ..errors import KernelyardError, TaskError, cause
from ..tensors.model import Array, Model


@dataclass(frozen=True)
class Share:
    """Client `index` of `count`. Split data by `seed`, which all share, and shuffle by `rng`."""

    index: int
    count: int
    seed: int
    iteration: int

    @cached_property
    def rng(self) -> np.random.Generator:
        """The same for this client and iteration in every run, and different for all others."""
        return np.random.default_rng(
            np.random.SeedSequence(self.seed, spawn_key=(self.index, self.iteration))
        )


class Task(Configurable, ABC):
    """A model, its data and its training. A job resumes exactly if the task keeps no state."""

    buffers: Sequence[str] = ()
    """Globs for float tensors that the optimizer must leave alone, besides running statistics."""

    @abstractmethod
    def first_model(self, rng: np.random.Generator) -> Model:
        """The model before any training."""

    @abstractmethod
    def train(self, model: dict[str, Array], plan: Plan, share: Share) -> Update:
        """Train on one client's share of the data. The model is a copy, free to be changed."""

    def evaluate(self, model: dict[str, Array]) -> Mapping[str, float]:
        """Metrics on held-out data."""
        return {}

    def gradient(self, model: dict[str, Array], plan: Plan, share: Share) -> Update:
        """Under `protocol: parameter_server`, in place of `train`. Buffers still hold their new values."""
        raise TaskError(f"this protocol wants gradients, and {type(self).__name__} has no `gradient` method")

    def refine(self, model: dict[str, Array], plan: Plan, share: Share) -> Update:
        """Under `protocol: hybrid`, the worker's training on the aggregate."""
        return self.train(model, plan, share)


def trainer(task: Task, index: int, count: int, seed: int, refine: bool = False) -> Train:
    """The training function of one client, or of a worker."""

    def train(model: dict[str, Array], plan: Plan) -> Update:
        method = task.refine if refine else task.gradient if plan.gradients else task.train
        with blamed(f"{type(task).__name__}.{method.__name__}"):
            return method(model, plan, Share(index, count, seed, plan.iteration))

    return train


def evaluator(task: Task) -> Callable[[dict[str, Array], Plan], Mapping[str, float]]:
    def evaluate(model: dict[str, Array], plan: Plan) -> Mapping[str, float]:
        with blamed(f"{type(task).__name__}.evaluate"):
            return task.evaluate(model)

    return evaluate


@contextmanager
def blamed(culprit: str) -> Iterator[None]:
    """Turn an exception in the user's code into a `TaskError` that points at the line."""
    try:
        yield
    except KernelyardError:
        raise
    except Exception as error:
        frames = extract_tb(error.__traceback__)[2:]
        places = "".join(f"\n  {frame.filename}:{frame.lineno} in {frame.name}" for frame in frames[:8])
        raise TaskError(f"{culprit} raised {cause(error)}{places}") from error
