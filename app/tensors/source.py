"""Tensors that are read a piece at a time, wherever their values come from."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

from .model import Array, Model, specs_of
from .spec import TensorSpec
from .wire import encode


class TensorSource(Mapping[str, Array]):
    """A model whose values need not exist all at once.

    A subclass passes its specs to `__init__` and implements `read`. It is then also a mapping of
    names to whole tensors.
    """

    def __init__(self, specs: Iterable[TensorSpec]) -> None:
        self._specs = {spec.name: spec for spec in specs}

    @property
    def specs(self) -> Sequence[TensorSpec]:
        return list(self._specs.values())

    @abstractmethod
    def read(self, name: str, span: slice) -> Array:
        """Returns a span of the flattened tensor. Several threads may call it at once."""

    def __getitem__(self, name: str) -> Array:
        shape = self._specs[name].shape
        return self.read(name, slice(None)).reshape(shape)

    def __contains__(self, name: object) -> bool:
        return name in self._specs

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)


class Published(Mapping[str, Array]):
    """A model in memory that many clients will download, so it is encoded only once."""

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


def specs_in(model: Model) -> Sequence[TensorSpec]:
    """Describes a model's tensors, without reading them if it is a source."""
    return model.specs if isinstance(model, TensorSource) else specs_of(model)


def encoded(model: Model) -> list[memoryview]:
    """Returns a model as the pieces of a safetensors file, without encoding a published one again."""
    return model.encoded if isinstance(model, Published) else encode(model)
