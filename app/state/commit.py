"""A committed version of the model."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

from pydantic import BaseModel

from ..tensors.model import Array, Model
from ..tensors.wire import encode


class Published(Mapping[str, Array]):
    """A model that many will read, and so is encoded once."""

    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def encoded(self) -> list[memoryview]:
        return encode(self._model)

    def __getitem__(self, name: str) -> Array:
        return self._model[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._model)

    def __len__(self) -> int:
        return len(self._model)


class Record(BaseModel, frozen=True):
    """How a commit came about: its line in the history."""

    iteration: int
    time: float
    """Seconds since 1970."""
    attempts: int = 0
    selected: int = 0
    clients: list[str] = []
    """Those whose updates it holds."""
    weight: float = 0.0
    metrics: dict[str, float] = {}
    """Their training metrics, combined by weight."""
    privacy: dict[str, float | None] = {}
    """Under differential privacy, the `epsilon` spent so far (None without noise) and its `delta`."""

    @property
    def spent(self) -> dict[str, float]:
        return {} if (epsilon := self.privacy.get("epsilon")) is None else {"epsilon": epsilon}


@dataclass(frozen=True)
class Commit:
    """Iteration 0 is the first model."""

    model: Published
    record: Record

    @property
    def iteration(self) -> int:
        return self.record.iteration
